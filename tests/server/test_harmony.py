"""A harmony reply comes apart in the same way through each protocol's own client."""

import json

import pytest
from helpers.harmony import ANALYSIS, FINAL, NEXT, PREAMBLE, TEMPLATE, call_to, tokenizer_of
from helpers.scripted import CITY, scripted_server
from helpers.templates import result, user

FUNCTION = {"name": "weather", "parameters": CITY}
TOOLS = [{"type": "function", "function": FUNCTION}]
OSLO = {"city": "Oslo"}
THOUGHT = f"{ANALYSIS}Hm.{NEXT}"
CALLING = f"{THOUGHT}{PREAMBLE}Wait.{NEXT}{call_to('weather', json.dumps(OSLO))}"


@pytest.fixture(scope="module")
def server():
    with scripted_server(TEMPLATE, tokenizer_of().assets.tokenizer_json) as server:
        yield server


# Each of these gives a reply's reasoning, content and arguments, and the history that follows it.
def through_chat(server, history):
    message = server.chat(history, tools=TOOLS, reasoning_effort="high").choices[0].message
    calls = message.tool_calls or []
    arguments = [json.loads(call.function.arguments) for call in calls]
    results = [result(call.id, "Rain.") for call in calls]
    return (message.reasoning, message.content, arguments), [message.to_dict(), *results]


def through_responses(server, history):
    tools = [{"type": "function", **FUNCTION}]
    answer = server.respond(history, tools=tools, reasoning={"effort": "high"})
    thought, _, *calls = answer.output
    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": "Rain."} for c in calls
    ]
    parts = thought.content[0].text, answer.output_text, [json.loads(c.arguments) for c in calls]
    return parts, [*(item.to_dict() for item in answer.output), *results]


def through_messages(server, history):
    tools = [{"name": "weather", "input_schema": CITY}]
    options = {"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}
    thought, words, *calls = blocks = server.message(history, tools=tools, **options).content
    results = [{"type": "tool_result", "tool_use_id": c.id, "content": "Rain."} for c in calls]
    said = {"role": "assistant", "content": [block.to_dict() for block in blocks]}
    return (thought.thinking, words.text, [c.input for c in calls]), [said, user(results)]


def through_ollama(server, history):
    message = server.ollama.chat("m", history, tools=TOOLS, think="high").message
    arguments = [call.function.arguments for call in message.tool_calls or ()]
    results = [{"role": "tool", "content": "Rain."} for _ in arguments]
    return (message.thinking, message.content, arguments), [message, *results]


@pytest.mark.parametrize("ask", [through_chat, through_responses, through_messages, through_ollama])
def test_a_tool_loop(server, ask):
    server.script(CALLING)
    parts, added = ask(server, [user("Rain?")])
    assert parts == ("Hm.", "Wait.", [OSLO]) and "Effort: high" in server.prompt
    asked = server.prompt

    server.script(f"{THOUGHT}{FINAL}Yes.")
    assert ask(server, [user("Rain?"), *added])[0] == ("Hm.", "Yes.", [])
    assert server.prompt.startswith(f"{asked}{THOUGHT}{PREAMBLE}Wait.{NEXT} to=functions.weather")
    assert server.prompt.endswith(f"{PREAMBLE}Rain.{NEXT}")


@pytest.mark.parametrize("step", [1, 1000])
def test_a_stream_shows_no_header(server, step):
    server.script(CALLING, step=step)
    options = {"model": "m", "messages": [user("Rain?")], "tools": TOOLS, "stream": True}
    choices = [c.to_dict()["choices"][0] for c in server.client.chat.completions.create(**options)]
    deltas = [choice["delta"] for choice in choices]
    texts = ["".join(d.get(field) or "" for d in deltas) for field in ("reasoning", "content")]
    calls = [call["function"] for delta in deltas for call in delta.get("tool_calls", ())]
    assert texts == ["Hm.", "Wait."] and choices[-1]["finish_reason"] == "tool_calls"
    assert json.loads("".join(call.get("arguments", "") for call in calls)) == OSLO
