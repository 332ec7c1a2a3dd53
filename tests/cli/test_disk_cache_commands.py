"""The prefix cache on disk, as the commands and the server use it."""

import json
import signal

import pytest
from helpers.commands import invoke, refusal
from helpers.server import Client, completions_are_still_served, serve  # noqa: F401
from helpers.support import greedy, qspec

from qspec_llm import LLM
from qspec_llm.api.loading import cached_checkpoint, load_model

TEXT = "The word that nobody may guess is plum, and it is plum again, and then it is a pear."


@pytest.fixture
def model(tiny_model, tmp_path, monkeypatch):
    load_model(str(tiny_model))
    checkpoint = cached_checkpoint(str(tiny_model))
    monkeypatch.setenv("QSPEC_CACHE", str(tmp_path))
    return checkpoint


def cached_tokens(model):
    with LLM(model, disk_cache_gb=1) as llm:
        return llm.generate(TEXT, greedy(1))[0].num_cached_tokens


def test_a_command_leaves_its_prefix_which_list_shows_and_rm_clears(model, tmp_path):
    qspec("generate", model, "-p", TEXT, "--max-tokens", 1, "--disk-cache-gb", 0.5)
    size = sum(path.stat().st_size for path in tmp_path.glob("prefixes/*.kv"))
    (row,) = json.loads(invoke("list", "--json").stdout)
    assert (row["kind"], row["size_bytes"]) == ("disk_cache", size)
    assert "(prefix cache)" in invoke("list").stdout
    assert cached_tokens(model)
    assert "Removed" in invoke("rm", row["id"]).stderr
    assert invoke("list", "--json").stdout == "[]\n"
    assert not cached_tokens(model)


def test_refusals(model):
    for arguments in ([], [model, "--disk-cache"], ["--disk-cache", "--lora", "a"]):
        assert "either a model, or --disk-cache" in refusal("rm", *arguments)
    assert "leave out --disk-cache-gb" in refusal("bench", model, "--disk-cache-gb", 1)


@pytest.mark.slow
def test_a_server_that_is_started_again_keeps_each_keys_prefixes(model):
    def ask(server, key, salt=None):
        asker = Client(server.name, server.port, key)
        with asker.client:
            answer = asker.complete(TEXT, logprobs=1, extra_body={"cache_salt": salt})
        return answer.usage.prompt_tokens_details.cached_tokens > 0, answer.choices

    with serve(model, "--disk-cache-gb", 1, key="one") as server:
        _, expected = ask(server, "one")
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
    with serve(model, "--disk-cache-gb", 1, "--api-key", "two", "--api-key", "one") as server:
        found = [ask(server, "two"), ask(server, "one", "salt"), ask(server, "one")]
    assert found == [(False, expected), (False, expected), (True, expected)]
