"""Tool calls and reasoning are read the same wherever the stream is cut."""

import itertools
import json
import sys
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from qspec_llm.chat.reasoning import AnswerFinder, ReasoningParser, Thinking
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


NOISE = [
    *FRAGMENTS,
    '{"name": ',
    '"arguments": ',
    "null",
    "1e999",
    "9" * 5000,
    "[" * 5000,
    "\\ud800",
]


@given(st.lists(st.sampled_from(NOISE) | st.text(max_size=3), max_size=10))
def test_noise_gives_text_or_sound_calls_and_never_an_exception(pieces):
    text = "".join(pieces)
    for form in (HERMES, LLAMA, MISTRAL, MISTRAL_NAMED):
        content, calls = feed(ToolParser(form, {"add"}), [form.opening, *pieces])
        assert calls or content == form.opening + text
        assert all(isinstance(json.loads(call.arguments), dict) for call in calls)
    for thinking in (THINK, OPENED):
        finder = AnswerFinder(thinking)
        cuts = [*map(finder.push, pieces), finder.push("", last=True)]
        before, answer = map("".join, zip(*cuts, strict=True))
        assert before + answer == text
        assert answer == ReasoningParser(thinking).push(text, last=True)[1]


def test_written_calls_are_read_back():
    calls = [ADD, ("add", {"a": "</tool_call> [TOOL_CALLS] é"})]
    for form in (HERMES, LLAMA, MISTRAL, MISTRAL_NAMED):
        content, found = read(lambda form=form: ToolParser(form, {"add"}), form.write(calls))
        assert (content, [(name, json.loads(text)) for name, text in found]) == ("", calls)


def work(parser, pieces):
    """The lines that it runs, and the bytes that they allocate, which shows copying inside C."""
    lines = allocated = level = 0

    def count(*_):
        nonlocal lines, allocated, level
        now, peak = tracemalloc.get_traced_memory()
        lines, allocated, level = lines + 1, allocated + peak - level, now
        tracemalloc.reset_peak()
        return count

    before = sys.gettrace()
    tracemalloc.start()
    sys.settrace(count)
    try:
        feed(parser, pieces)
    finally:
        sys.settrace(before)
        tracemalloc.stop()
    return lines, allocated


@pytest.mark.parametrize(
    ("reading", "start", "piece"),
    [
        (HERMES, '<tool_call>{"name": "add", "arguments": {"a": "', "word "),
        (HERMES, '<tool_call>{"a": "', "</tool_call>"),
        (HERMES, "", "<tool_call>"),
        (HERMES, "", "<tool_call></tool_call>"),
        (HERMES, "Hello", "    "),
        (LLAMA, '{"a": "', "word "),
        (LLAMA, "", "    "),
        (MISTRAL, "[TOOL_CALLS]", "word "),
        (THINK, "", "    "),
        (THINK, "<think>a", "    "),
        (OPENED, "", "</thi"),
    ],
)
def test_ten_times_the_text_is_ten_times_the_work(reading, start, piece):
    def cost(pieces):
        thinking = isinstance(reading, Thinking)
        return work(AnswerFinder(reading) if thinking else ToolParser(reading, {"add"}), pieces)

    for cut in (list, lambda pieces: ["".join(pieces)]):
        short, long = (cost(cut([start, *[piece] * count])) for count in (60, 600))
        assert all(more <= 12 * less for less, more in zip(short, long, strict=True))
