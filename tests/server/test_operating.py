"""What an operator sets and looks for: names, keys, default settings, timings and the log."""

import json

import openai
import pytest
from helpers.commands import invoke
from helpers.scripted import CACHED, scripted_server
from helpers.server import serve, wait_until
from helpers.support import PARIS

from qspec_llm import InputError
from qspec_llm.server import timings
from qspec_llm.server.options import API_KEY_VARIABLE, ServerOptions, api_keys

PROMPT = "The word that nobody may guess is plum, and it is plum again."


@pytest.fixture(scope="module")
def shared(tiny_model):
    flags = ["--served-model-name", "first", "--served-model-name", "second"]
    flags += ["--api-key", "key a", "--api-key", "key b"]
    flags += ["--override-generation-config", json.dumps({"top_k": 1, "max_new_tokens": 5})]
    with serve(tiny_model, *flags, key="key a") as server:
        yield server


def test_every_name_is_listed_and_answers(shared):
    assert [model.id for model in shared.client.models.list()] == ["first", "second"]
    (row,) = json.loads(invoke("ps", "--url", shared.url, "--api-key", "key b", "--json").stdout)
    assert (row["model"], row["expires_at"]) == ("first", None)
    assert shared.chat(model="second", max_tokens=1).model == "first"
    with pytest.raises(openai.NotFoundError, match="'first' or 'second'"):
        shared.chat(model="third")


def test_each_key_has_its_own_prefix_cache_and_stored_responses(shared):
    a, b, wrong = (shared.client.with_options(api_key=key) for key in ("key a", "key b", "key"))
    answers = [client.responses.create(input=PROMPT) for client in (a, b, a, b)]
    found = [answer.usage.input_tokens_details.cached_tokens > 0 for answer in answers]
    assert found == [False, False, True, True]
    assert a.responses.retrieve(answers[0].id).id == answers[0].id
    with pytest.raises(openai.NotFoundError):
        b.responses.retrieve(answers[0].id)
    with pytest.raises(openai.AuthenticationError):
        wrong.models.list()


def test_the_variable_is_one_key_and_flags_replace_it(monkeypatch):
    monkeypatch.setenv(API_KEY_VARIABLE, "two words")
    assert (api_keys(), api_keys(["a", "b"])) == (["two words"], ["a", "b"])


def test_the_override_is_for_requests_that_leave_a_setting_out(shared):
    def text(**options):
        options["extra_body"] = {"ignore_eos": True, **options.pop("extra_body", {})}
        answer = shared.complete(PROMPT, seed=1, **{"temperature": None} | options)
        return answer.choices[0].text, answer.usage.completion_tokens

    assert text() == text(temperature=0, max_tokens=5) != text(extra_body={"top_k": 0})
    assert text(max_tokens=7)[1] == 7


@pytest.mark.parametrize(
    ("given", "words"),
    [("{", "Expecting"), ("[1]", "JSON object"), ('{"heat": 1}', "top_p"), ({"top_p": 2}, "top_p")],
)
def test_a_bad_override_is_refused_at_the_start(given, words):
    with pytest.raises(InputError, match=f"override_generation_config is not valid: .*{words}"):
        ServerOptions(override_generation_config=given)


def test_the_servers_effort_is_for_requests_that_give_none():
    with scripted_server(reasoning_effort="none") as server:
        for ask, on in (
            (server.chat, {"reasoning_effort": "high"}),
            (server.respond, {"reasoning": {"effort": "high"}}),
            (server.message, {"thinking": {"type": "adaptive"}}),
        ):
            for options in ({}, on):
                ask(**options)
                assert server.prompt.endswith("<think></think>") == (not options)


def test_the_log_line_has_both_speeds(shared):
    answer = shared.complete(PROMPT, max_tokens=40, extra_body={"ignore_eos": True})
    line = wait_until(lambda: [line for line in shared.log().splitlines() if answer.id in line])[0]
    notes = dict(note.split("=") for note in line.split()[4:])
    for name, field in (("prefill", "prompt"), ("decode", "predicted")):
        assert notes[f"{name}_tokens_per_s"] == f"{answer.timings[f'{field}_per_second']:.1f}"


def test_timings_are_in_a_whole_answer_and_in_a_streams_last_chunk(scripted, monkeypatch):
    """The clock moves on by a second whenever it is read: at the start, and at each round."""

    class Clock:
        now = 0

        def perf_counter(self):
            self.now += 1
            return self.now

    monkeypatch.setattr(timings, "time", Clock())
    scripted.script("~" * 6, step=2)
    whole = scripted.chat(PARIS)
    computed = whole.usage.prompt_tokens - CACHED
    assert whole.timings == {
        "cache_n": CACHED,
        "prompt_n": computed,
        "prompt_ms": 1000,
        "prompt_per_token_ms": 1000 / computed,
        "prompt_per_second": computed,
        "predicted_n": 6,
        "predicted_ms": 2000,
        "predicted_per_token_ms": 500,
        "predicted_per_second": 2,
        "draft_n": 0,
        "draft_n_accepted": 0,
    }
    for options in ({}, {"stream_options": {"include_usage": True}}):
        *earlier, last = scripted.chat(PARIS, stream=True, **options)
        assert last.timings == whole.timings
        assert not any(hasattr(chunk, "timings") for chunk in earlier)
