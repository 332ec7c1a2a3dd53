"""A fitted head and a published drafter reach a server's engine and its replicas."""

import signal
from pathlib import Path

import pytest
from helpers import drafters
from helpers.server import joined, serve
from helpers.support import greedy

from qspec_llm import LLM

GOLDEN = Path(__file__).parents[1] / "checkpoints"
MODEL = GOLDEN / "v1-gptq"
PROMPT = "Why is the sky blue? " * 4
BIAS = {50: 30, 60: 30}
"""With this bias even a random drafter is often right."""


def drafter_for_the_model(kind, folder):
    if kind == "fitted":
        return GOLDEN / "v1-head"
    own = drafters.cases()["dflash authors"]["config"]["dflash_config"] | {"target_layer_ids": [0]}
    changes = {"vocab_size": 403, "num_target_layers": 1, "dflash_config": own}
    return drafters.save(folder, "dflash authors", changes, {"fc.weight": [64, 64]})


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["fitted", "published"])
@pytest.mark.parametrize(
    "cluster",
    [pytest.param([], id="local"), pytest.param(["--replicas", 1], marks=pytest.mark.networked)],
)
def test_it_drafts_and_changes_nothing(kind, cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("QSPEC_CACHE", str(tmp_path / "cache"))
    flags = ["--draft-model", drafter_for_the_model(kind, tmp_path / "drafter"), "--draft", "model"]
    asked = {"max_tokens": 30, "logit_bias": BIAS, "logprobs": 0}
    with serve(MODEL, *flags, "--threads", 1, "--disk-cache-gb", 1, *cluster) as server:
        whole = server.complete(PROMPT, **asked)
        streamed = joined(server.complete(PROMPT, stream=True, **asked), "text")
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
    assert whole.usage.completion_tokens_details.accepted_prediction_tokens
    with LLM(MODEL, draft="off") as plain, LLM(MODEL, disk_cache_gb=1) as later:
        (expected,) = plain.generate(PROMPT, greedy(**asked))[0].outputs
        assert whole.system_fingerprint == plain.fingerprint
        assert later.generate(PROMPT, greedy(1))[0].num_cached_tokens
    assert whole.choices[0].text == streamed == expected.text
    scores = zip(expected.token_ids, expected.logprobs, strict=True)
    assert whole.choices[0].logprobs.token_logprobs == [row[token].logprob for token, row in scores]
