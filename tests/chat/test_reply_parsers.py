"""Tool calls and reasoning are read the same wherever the stream is cut."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qspec_llm.chat.reasoning import ReasoningParser, Thinking
from qspec_llm.chat.tool_parser import ToolParser
from qspec_llm.chat.tools import HERMES, LLAMA, MISTRAL, MISTRAL_NAMED

CALL = '{"name": "add", "arguments": {"a": 1}}'
BARE = '{"name": "add", "parameters": {"a": 1}}'
TAGGED = f"<tool_call>\n{CALL}\n</tool_call>"
ADD = ("add", {"a": 1})
THINK, OPENED = Thinking("<think>", "</think>", False), Thinking("<think>", "</think>", True)


def feed(parser, pieces):
    results = [parser.push(piece) for piece in pieces] + [parser.push("", last=True)]
    first, second = zip(*results, strict=True)
    return "".join(first), list(itertools.chain(*second))


def read(new_parser, text):
    """Checks every single cut, and a character at a time."""
    whole = new_parser().push(text, last=True)
    for pieces in [list(text), *([text[:at], text[at:]] for at in range(len(text) + 1))]:
        assert feed(new_parser(), pieces) == (whole[0], list(whole[1])), pieces
    return whole


@pytest.mark.parametrize(
    ("form", "text", "content", "calls"),
    [
        (HERMES, TAGGED, "", [ADD]),
        (HERMES, f"Adding.\n\n{TAGGED}\n{TAGGED}\n", "Adding.", [ADD, ADD]),
        (HERMES, f"Before {TAGGED} after", "Before after", [ADD]),
        (HERMES, f"{TAGGED}\nDone. ", "Done. ", [ADD]),
        (HERMES, f"<tool_call>[{CALL}, {CALL}]</tool_call>", "", [ADD, ADD]),
        (HERMES, f"<tool_call>{CALL}", "", [ADD]),
        (HERMES, '<tool_call>{"name": "now"}</tool_call>', "", [("now", {})]),
        (HERMES, '<tool_call>{"name":"add","arguments":"{\\"a\\":1}"}</tool_call>', "", [ADD]),
        (LLAMA, BARE, "", [ADD]),
        (LLAMA, f" <|python_tag|>{BARE}; {BARE}", "", [ADD, ADD]),
        (MISTRAL, f"Adding. [TOOL_CALLS] [{CALL}, {CALL}]", "Adding.", [ADD, ADD]),
        (MISTRAL_NAMED, '[TOOL_CALLS]add[ARGS]{"a": 1}' * 2, "", [ADD, ADD]),
        (MISTRAL_NAMED, '[TOOL_CALLS]add[CALL_ID]a1b2c3d4e[ARGS]{"a": 1}', "", [ADD]),
    ],
)
def test_calls(form, text, content, calls):
    said, found = read(lambda: ToolParser(form, {"add"}), text)
    assert (said, [(name, json.loads(arguments)) for name, arguments in found]) == (content, calls)


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (HERMES, " a < b and <tool_ca \n"),
        (HERMES, "See <tool_call>this</tool_call> tag."),
        (HERMES, '<tool_call>\n{"name": "add", "argum'),
        (HERMES, '<tool_call>{"name": "add", "arguments": [1]}</tool_call>'),
        (HERMES, '<tool_call>{"name": "add", "arguments": {"a": NaN}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "add", "arguments": {"a": "\\ud83d"}}</tool_call>'),
        (LLAMA, '{"name": "Ada", "parameters": {}}'),
        (LLAMA, '{"name": "add"}'),
        (LLAMA, f"Write {BARE}"),
        (LLAMA, " "),
        (MISTRAL, "[TOOL_CALLS] []"),
    ],
)
def test_what_is_not_a_call_stays_text(form, text):
    assert read(lambda: ToolParser(form, {"add"}), text) == (text, [])


def test_text_is_not_held_back():
    for form in (HERMES, LLAMA, MISTRAL):
        assert ToolParser(form, {"add"}).push("Hello there") == ("Hello there", [])
    assert len(ToolParser(HERMES, {"add"}).push(TAGGED)[1]) == 1
    assert ReasoningParser(THINK).push("<think>So far</th") == ("So far", "")


@pytest.mark.parametrize(
    ("thinking", "text", "expected"),
    [
        (THINK, "<think>\nOne, two.\n</think>\n\nThree. ", ("One, two.", "Three. ")),
        (THINK, "\n<think>\n\n</think>\n\nYes", ("", "Yes")),
        (THINK, " Use <think>a</think>.", ("", " Use <think>a</think>.")),
        (THINK, "<think>cut off </thi", ("cut off </thi", "")),
        (THINK, "<thi", ("", "<thi")),
        (OPENED, "a < b</think>b</think>", ("a < b", "b</think>")),
        (OPENED, "<think>again</think>b", ("again", "b")),
    ],
)
def test_reasoning(thinking, text, expected):
    assert read(lambda: ReasoningParser(thinking), text) == expected


FRAGMENTS = [*' \n<{}["\\;a', CALL, BARE, TAGGED, "<tool_call>", "</tool_call>", "<|python_tag|>"]
FRAGMENTS += ["[TOOL_CALLS]", "add[ARGS]", "<think>", "</think>"]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join))
def test_any_reply_is_read_the_same_however_it_is_cut(text):
    for form in (HERMES, LLAMA, MISTRAL, MISTRAL_NAMED):
        content, calls = read(lambda form=form: ToolParser(form, {"add"}), text)
        assert calls or content == text
    for thinking in (THINK, OPENED):
        read(lambda thinking=thinking: ReasoningParser(thinking), text)


@given(st.dictionaries(st.text(), st.text() | st.sampled_from(FRAGMENTS), max_size=3))
def test_arguments_survive_whatever_they_hold(arguments):
    call = json.dumps({"name": "add", "arguments": arguments})
    for form in (HERMES, LLAMA, MISTRAL):
        content, (found,) = feed(ToolParser(form, {"add"}), form.opening + call + form.closing)
        assert (content, json.loads(found.arguments)) == ("", arguments)
