"""Ollama's routes, through the ollama package."""

import jsonschema
import ollama
import pytest
import tokenizers
from helpers.scripted import CITY, CONTEXT, scripted_server, written_call
from helpers.support import PARIS
from helpers.templates import assistant, byte_level, system, user

from qspec_llm.server import answer
from qspec_llm.server.errors import ApiError

REPLY = "<think>I will look.</think>One moment." + written_call('{"city": "Köln"}') * 2


def weather(city: str) -> str:
    """Tells the weather.

    Args:
        city: Where.
    """
    return "Rain"


@pytest.mark.parametrize("step", [1, 7, 1000])
def test_a_chat_with_tools_and_thinking_whole_or_streamed(scripted, step):
    scripted.script(REPLY, step=step)
    options = {"model": "m:latest", "tools": [weather], "think": True, "logprobs": True}
    whole = scripted.ollama.chat(messages=PARIS, **options)
    message = whole.message
    assert (whole.model, message.thinking, message.content) == (
        "m:latest",
        "I will look.",
        "One moment.",
    )
    assert [call.function.arguments for call in message.tool_calls] == [{"city": "Köln"}] * 2
    assert "".join(entry.token for entry in whole.logprobs) == message.content
    assert (whole.prompt_eval_count, whole.eval_count) == tuple(
        map(scripted.count, (scripted.prompt, REPLY))
    )
    assert whole.total_duration >= whole.prompt_eval_duration > 0 and whole.eval_duration > 0

    lines = list(scripted.ollama.chat(messages=PARIS, stream=True, **options))
    assert [line.done for line in lines] == [False] * (len(lines) - 1) + [True]
    assert (lines[-1].done_reason, lines[-1].eval_count) == ("stop", whole.eval_count)
    for field in ("content", "thinking"):
        assert "".join(line.message.get(field) or "" for line in lines) == message[field]
    assert [call for line in lines for call in line.message.tool_calls or ()] == message.tool_calls
    assert [entry for line in lines for entry in line.logprobs or ()] == whole.logprobs

    results = [
        {"role": "tool", "tool_name": "weather", "content": word} for word in ("Rain", "Hail")
    ]
    scripted.ollama.chat(messages=[*PARIS, message, *results], **options)
    places = [scripted.prompt.index(words) for words in ("Where.", "Köln", "Rain", "Hail")]
    assert places == sorted(places)


def test_a_request_is_the_job_of_the_same_chat_completion(scripted):
    options = {"temperature": 0.5, "seed": 3, "stop": ["x"], "num_ctx": 8192}
    options |= {"num_predict": 9, "top_k": 40.0, "repeat_penalty": 1.2}
    ours = {
        "temperature": 0.5,
        "seed": 3,
        "stop": ["x"],
        "max_tokens": 9,
        "reasoning_effort": "none",
    }
    ours["extra_body"] = {"top_k": 40, "repetition_penalty": 1.2}
    closed = CITY | {"additionalProperties": False}
    schema = {"type": "json_schema", "json_schema": {"name": "city", "schema": closed}}
    for theirs, form in ((None, None), ("json", {"type": "json_object"}), (CITY, schema)):
        scripted.chat([system("Be brief."), *PARIS], response_format=form, **ours)
        expected, shared = scripted.host.job, {"options": options, "format": theirs, "think": False}
        scripted.ollama.chat("m", [system("Be brief."), *PARIS], keep_alive="5m", **shared)
        assert scripted.host.job == expected
        scripted.ollama.generate("m", PARIS[0]["content"], system="Be brief.", **shared)
        assert scripted.host.job == expected


@pytest.mark.parametrize(
    ("schema", "value", "allowed"),
    [
        ({"$defs": {"c": CITY}, "items": {"$ref": "#/$defs/c"}}, [{"city": "a"}], True),
        ({"$defs": {"c": CITY}, "items": {"$ref": "#/$defs/c"}}, [{"city": "a", "b": 1}], False),
        ({"properties": {"allOf": {"anyOf": [CITY]}}}, {"allOf": {"city": "a", "b": 1}}, False),
        (CITY | {"additionalProperties": True}, {"city": "a", "b": 1}, True),
        (CITY | {"required": ["city", "b"]}, {"city": "a", "b": 1}, True),
        (CITY | {"anyOf": [{"properties": {"b": {}}}]}, {"city": "a", "b": 1}, True),
        ({"type": "object"}, {"b": 1}, True),
    ],
)
def test_an_object_gets_only_its_listed_keys_unless_it_needs_more(scripted, schema, value, allowed):
    scripted.ollama.chat("m", PARIS, format=schema, think=False)
    jsonschema.validate(value, schema)
    enforced = jsonschema.Draft202012Validator(scripted.host.job.params.structured_outputs.json)
    assert enforced.is_valid(value) == allowed


def test_generate_goes_on_from_its_context_or_takes_a_raw_prompt(scripted):
    scripted.script("<think>Hm.</think>Grüß dich")
    *lines, last = scripted.ollama.generate("m", "One", stream=True)
    assert "".join(line.response for line in lines) == "Grüß dich"
    assert last.context == scripted.ollama.generate("m", "One").context
    scripted.chat([user("One"), assistant("Grüß dich"), user("Two")])
    expected = scripted.prompt
    assert scripted.ollama.generate("m", "Two", context=last.context).thinking == "Hm."
    assert scripted.prompt == expected
    assert scripted.ollama.generate("m", "One", raw=True).response == "<think>Hm.</think>Grüß dich"
    assert scripted.prompt == "One"
    scripted.ollama.chat("m", [*PARIS, assistant("It is")])
    assert scripted.prompt.endswith("assistant\nIt is")


def test_a_model_with_no_template_continues_a_prompt_or_fills_it_in():
    inner = tokenizers.Tokenizer.from_str(byte_level())
    inner.add_special_tokens(["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"])
    with scripted_server(None, inner.to_str()) as server:
        assert server.ollama.show("m").capabilities == ["completion", "insert"]
        assert server.ollama.generate("m", "def f(", think=True).response == "Hello"
        assert server.prompt == "def f("
        server.ollama.generate("m", "def f(", suffix="):")
        assert server.prompt == "<|fim_prefix|>def f(<|fim_suffix|>):<|fim_middle|>"


def test_a_stream_is_the_default_and_is_never_silent(scripted, monkeypatch):
    monkeypatch.setattr(answer, "KEEP_ALIVE_SECONDS", 0.002)
    scripted.script("Hello", delay=0.05)
    lines = list(scripted.ollama.chat("m", PARIS, stream=True))
    assert (lines[0].message.content, "".join(line.message.content for line in lines)) == (
        "",
        "Hello",
    )
    assert scripted.send("/api/chat", {"messages": PARIS})[1].count("\n") > 1


def test_an_empty_request_only_loads_the_model(scripted):
    assert scripted.ollama.chat("m").done_reason == "load"
    assert [line.done_reason for line in scripted.ollama.generate("m", stream=True)] == ["load"]


@pytest.mark.parametrize(
    ("call", "status", "words"),
    [
        (lambda client: client.chat("other", PARIS), 404, "ask for 'm'"),
        (lambda client: client.show("other"), 404, "ask for 'm'"),
        (lambda client: client.chat("m", PARIS, options={"mirostat": 2}), 400, "mirostat"),
        (lambda client: client.chat("m", [user("a " * CONTEXT)]), 400, "maximum context length"),
        (lambda client: client.chat("m", [user("a") | {"images": [b"x"]}]), 400, "only text"),
        (lambda client: client.generate("m", "a", images=[b"x"]), 400, "images"),
        (
            lambda client: client.generate("m", "a", template="{{ .Prompt }}"),
            400,
            "--chat-template",
        ),
        (lambda client: client.generate("m", "a", context=[9906, 1917]), 400, "context is not"),
        (lambda client: client.generate("m", "a", context=[91]), 400, "context is not"),
        (lambda client: client.generate("m", "a", system="b", raw=True), 400, "raw"),
        (lambda client: client.embed("m", "a"), 400, "--embedding-model"),
        (lambda client: client.pull("m"), 400, "qspec pull"),
        (lambda client: client.push("m"), 400, "qspec quantize"),
        (lambda client: client.create("m", from_="n"), 400, "qspec quantize"),
        (lambda client: client.delete("m"), 400, "qspec rm"),
    ],
)
def test_a_refusal_has_ollamas_shape(scripted, call, status, words):
    with pytest.raises(ollama.ResponseError) as caught:
        call(scripted.ollama)
    assert caught.value.status_code == status and words in caught.value.error


def test_the_key_and_a_failure_in_mid_stream(scripted):
    with pytest.raises(ollama.ResponseError, match="API key"):
        ollama.Client(scripted.url, trust_env=False).list()
    scripted.script("Hello there", error=ApiError(503, "the engine has died"))
    with pytest.raises(ollama.ResponseError, match="engine has died"):
        list(scripted.ollama.chat("m", PARIS, stream=True))


def test_a_real_model_is_described_and_answers_as_in_a_chat_completion(tiny):
    (listed,), (running,) = tiny.ollama.list().models, tiny.ollama.ps().models
    assert (listed.model, listed.details.family, running.context_length) == (
        "org/tiny",
        "llama",
        64,
    )
    assert listed.size == running.size > 0 and listed.digest == running.digest
    shown = tiny.ollama.show("org/tiny:latest")
    assert shown.modelinfo["llama.context_length"] == 64 and shown.details == listed.details
    assert shown.capabilities == ["completion", "tools"]
    assert tiny.send("/api/version")[1]["qspec_version"] == tiny.send("/version")[1]["version"]
    reply = tiny.ollama.chat("org/tiny", PARIS, options={"temperature": 0, "num_predict": 8})
    assert reply.message.content == tiny.chat(max_tokens=8).choices[0].message.content
