"""Oversized prompts and answers, and the model's own sampling settings."""

import json
import shutil
import signal

import openai
import pytest
from helpers import tiny as tiny_models
from helpers.server import serve, wait_until
from helpers.support import PARIS
from transformers import AutoTokenizer

from qspec_llm import LLM, InputError, SamplingParams
from qspec_llm.api.loading import load_model
from qspec_llm.chat.turns import Chat
from qspec_llm.core.options import EngineOptions
from qspec_llm.core.results import Logprob, Piece
from qspec_llm.quantize.pipeline import builtin_text
from qspec_llm.server import engine_host
from qspec_llm.server.errors import ApiError
from qspec_llm.server.host import Update
from qspec_llm.server.openai.bodies import ChatBody
from qspec_llm.server.openai.chat import ChatWriter
from qspec_llm.server.served import ServedModel
from qspec_llm.text import tokenizer as tokenizer_module
from qspec_llm.text.tokenizer import WINDOW, PromptTooLong, Tokenizer

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
LONG = (builtin_text() * 200)[:1_000_000]
ASKED = [{"role": "user", "content": LONG}]
TOOLS = [{"type": "function", "function": {"name": "f", "description": LONG}}]


@pytest.fixture(scope="module")
def text(tiny_model):
    return load_model(str(tiny_model)).text


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        (TEXT, {"prompt": LONG}, "prompt"),
        (TEXT, {"prompt": ["a", LONG[:999], LONG]}, "prompt"),
        (CHAT, {"messages": ASKED}, "messages"),
        (CHAT, {"messages": PARIS, "tools": TOOLS, "tool_choice": "none"}, "tools"),
        ("/tokenize", {"prompt": LONG}, "prompt"),
        ("/tokenize", {"messages": ASKED}, "messages"),
    ],
    ids=["prompt", "prompts", "messages", "tools", "count prompt", "count messages"],
)
def test_a_long_prompt_names_the_field_and_the_limit(tiny, path, body, field):
    status, error = tiny.send(path, body)
    assert (status, error.code, error.param) == (400, "context_length_exceeded", field)
    assert "64 tokens" in error.message


COUNTS_REQUESTS = """
import gc, os, signal
from qspec_llm.cli import main
from qspec_llm.server.uploads import LimitedRequest

def count(*_):
    alive = sum(type(each) is LimitedRequest for each in gc.get_objects())
    os.write(2, f" {alive} requests are alive".encode())

signal.signal(signal.SIGUSR1, count)
gc.disable()
main()
"""


def test_a_refused_request_is_freed_without_the_collector(tiny_model):
    refused = [
        (TEXT, {"prompt": LONG}),
        (CHAT, {"messages": ASKED}),
        (CHAT, {"messages": ASKED, "temperature": "warm"}),
    ]
    with serve(tiny_model, launcher=("-c", COUNTS_REQUESTS)) as server:
        for path, body in refused:
            assert server.send(path, body)[0] == 400

        def none_alive():
            server.process.send_signal(signal.SIGUSR1)
            return " 0 requests are alive" in server.log()

        wait_until(none_alive, seconds=10)


@pytest.mark.parametrize(
    "ask",
    [
        lambda tokenizer: tokenizer.encode_prompt(LONG),
        lambda tokenizer: tokenizer.encode_prompt("日" * 1_000_000),
        lambda tokenizer: Chat(tokenizer).encode(ASKED),
        lambda tokenizer: Chat(tokenizer).encode([{"role": "user", "content": "</s>" * 250_000}]),
        lambda tokenizer: Chat(tokenizer).encode([{"role": "assistant", "content": LONG}, *PARIS]),
        lambda tokenizer: Chat(tokenizer).encode(PARIS, tools=TOOLS),
    ],
)
def test_little_of_a_long_prompt_is_tokenized(text, monkeypatch, ask):
    read, ids = [], tokenizer_module._ids

    def watched(inner, part, special):
        read.append(len(part))
        return ids(inner, part, special)

    monkeypatch.setattr(tokenizer_module, "_ids", watched)
    with pytest.raises(PromptTooLong, match="max_model_len is 8192"):
        ask(Tokenizer(text, 8192))
    assert max(read) <= WINDOW and sum(read) < len(LONG) / 10


def test_a_long_prompt_that_just_fits_has_transformers_ids(text, tiny_model):
    prompt = LONG[: 5 * WINDOW]
    expected = AutoTokenizer.from_pretrained(tiny_model).encode(prompt)
    assert Tokenizer(text, len(expected)).encode_prompt(prompt) == expected


def test_an_ordinary_prompt_is_tokenized_once_and_a_dense_one_still_refused(text, monkeypatch):
    read, ids, prompt = [], tokenizer_module._ids, LONG[: 2 * WINDOW]
    monkeypatch.setattr(tokenizer_module, "_ids", lambda *a: read.append(a[1]) or ids(*a))
    Chat(Tokenizer(text, len(prompt))).encode([{"role": "user", "content": prompt}])
    assert sum(map(len, read)) < 1.1 * len(prompt)
    with pytest.raises(PromptTooLong, match=f"max_model_len is {WINDOW}"):
        Tokenizer(text, WINDOW).encode_prompt("7" * 2 * WINDOW)


def test_a_prompt_that_does_not_fit_can_still_be_counted(tiny):
    status, answer = tiny.send("/tokenize", {"prompt": LONG[:8000]})
    assert status == 200 and answer["count"] > 10 * answer["max_model_len"]


def test_only_brackets_outside_strings_count(tiny):
    fields = {"prompt": "a", "max_tokens": 1}
    assert tiny.send(TEXT, fields | {"user": '\\"{[' * 200_000})[0] == 200
    status, error = tiny.send(TEXT, fields | {"metadata": [{}] * 300_000})
    assert status == 400 and "262144 arrays and objects" in error.message


def test_the_size_of_an_answer_is_bounded(text):
    model = ServedModel("m", Tokenizer(text, 2**17), 403, 2**17, EngineOptions())

    def most(**fields):
        return ChatWriter(model, ChatBody(messages=PARIS, **fields)).job.params.max_tokens

    scored = {"n": 128, "logprobs": True, "top_logprobs": 20}
    assert most() is None and most(n=16) is None and most(logprobs=True) is None
    assert most(max_tokens=2**30) == 2**30 and most(max_tokens=-1) is None
    assert most(**scored) == most(max_tokens=390, **scored) == 2**20 // (128 * 21)
    assert most(n=128) == 2**22 // 128
    for field, fields, limit in [
        ("max_tokens", scored | {"max_tokens": 2000}, 2**20),
        ("max_tokens", scored | {"max_tokens": 391, "stream": True}, 2**20),
        ("min_tokens", scored | {"min_tokens": 2000}, 2**20),
        ("max_tokens", {"n": 128, "max_tokens": 100_000}, 2**22),
    ]:
        with pytest.raises(ApiError, match=f"the limit is {limit}") as caught:
            most(**fields)
        assert caught.value.param == field


def test_a_backlog_is_joined_without_loss(monkeypatch):
    monkeypatch.setattr(engine_host, "MAX_BACKLOG", 5)
    backlog = engine_host.Backlog()
    for token in range(100):
        end, word = "length" if token >= 98 else None, f"{token} "
        delta = Piece(0, 0, word, [token], ["draft"], [{token: Logprob(0)}], end, [word])
        backlog.put(Update(token % 2, delta, 0, token, None, 0, None))
    updates = backlog.take()
    assert len(updates) == 7 and not backlog.take()
    for index in (0, 1):
        deltas = [update.delta for update in updates if update.index == index]
        ids = list(range(index, 100, 2))
        assert [token for delta in deltas for token in delta.token_ids] == ids
        assert [token for delta in deltas for (token,) in delta.logprobs] == ids
        assert "".join(delta.text for delta in deltas).split() == list(map(str, ids))
        assert all(delta.text == "".join(delta.token_texts) for delta in deltas)
        assert deltas[-1].finish_reason == "length"


def test_the_schema_and_the_errors_show_the_ranges_of_sampling_params(tiny):
    fields = tiny.send("/openapi.json")[1]["components"]["schemas"]["ChatBody"]["properties"]
    for name in ("temperature", "min_p", "top_k", "presence_penalty", "repetition_penalty"):
        shown = fields[name]["anyOf"][0]
        kind = int if shown["type"] == "integer" else float
        for end, step in ((kind(shown["minimum"]), -1), (kind(shown["maximum"]), 1)):
            assert getattr(SamplingParams(**{name: end}), name) == end
            with pytest.raises(InputError, match=name):
                SamplingParams(**{name: end + step})
            status, error = tiny.send(TEXT, {"prompt": "a", name: end + step})
            assert (status, error.param) == (400, name)


@pytest.fixture(scope="module")
def opinionated(tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("defaults") / "model")
    settings = {"do_sample": True, "top_k": 1, "max_new_tokens": 9}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


def test_python_takes_the_models_settings_unless_given_its_own(opinionated):
    llm = LLM(opinionated)
    assert llm.get_default_sampling_params() == SamplingParams(top_k=1, max_tokens=9)
    greedy = SamplingParams(temperature=0, max_tokens=9)
    for call, prompt in ((llm.generate, "The sea"), (llm.chat, PARIS)):
        expected = call(prompt, greedy)[0].outputs[0].token_ids
        assert call(prompt)[0].outputs[0].token_ids == expected
        assert [token for delta in llm.stream(prompt) for token in delta.token_ids] == expected
        assert call(prompt, SamplingParams(seed=1))[0].outputs[0].token_ids[:9] != expected
    neutral = LLM(opinionated, generation_config="vllm")
    assert neutral.get_default_sampling_params() == SamplingParams()
    with pytest.raises(InputError, match="generation_config must be one of auto, vllm"):
        LLM(opinionated, generation_config="none")


@pytest.mark.slow
@pytest.mark.parametrize("config", ["auto", "vllm"])
def test_a_request_takes_the_models_settings_for_what_it_leaves_out(opinionated, config):
    with serve(opinionated, "--generation-config", config, "--max-model-len", 64) as server:
        for path, body in ((TEXT, {"prompt": "The sea"}), (CHAT, {"messages": PARIS})):

            def ids(path=path, body=body, **fields):
                answer = server.send(path, body | fields | {"return_token_ids": True})[1]
                return answer["choices"][0]["token_ids"]

            greedy = ids(temperature=0, max_tokens=9)
            assert [ids(seed=seed) == greedy for seed in (1, 2)] == [config == "auto"] * 2
            assert ids(seed=1, top_k=0, max_tokens=9) != greedy
            assert len(ids(min_tokens=12, max_tokens=12)) == 12


def test_a_prompt_that_fits_the_context_but_not_the_cache_is_too_long_too(text):
    model = ServedModel("m", Tokenizer(text, 4096), 403, 4096, EngineOptions(kv_cache_tokens=64))
    with pytest.raises(ApiError, match="--kv-cache-tokens") as caught:
        ChatWriter(model, ChatBody(messages=PARIS * 9))
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.slow
def test_a_model_with_only_windows_is_served_past_the_size_of_its_cache(tmp_path):
    tiny_models.save_model(tmp_path, "mistral", sliding_window=21, eos_token_id=None)
    with serve(tmp_path, "--kv-cache-tokens", 128, "--max-model-len", 300) as server:
        assert server.complete([5] * 200, max_tokens=1).usage.prompt_tokens == 200
        answer = server.respond("a", max_output_tokens=1000, extra_body={"ignore_eos": True})
        assert answer.usage.total_tokens == 300


@pytest.mark.slow
def test_an_answer_that_outgrows_the_cache_says_so(tmp_path):
    tiny_models.save_model(tmp_path, eos_token_id=None)
    with serve(tmp_path, "--kv-cache-tokens", 64) as server:
        for limit in (1000, None):
            with pytest.raises(openai.BadRequestError, match="kv_cache_tokens") as caught:
                server.respond("a", max_output_tokens=limit, temperature=0)
            assert caught.value.code == "context_length_exceeded"
