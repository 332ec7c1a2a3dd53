"""Calls in Python's syntax, against Python's own parser."""

import ast
import json

import pytest
from helpers.templates import LIST_TOOLS, PLAIN, chat_and_tokenizer, tool, user
from helpers.tool_formats import LFM
from hypothesis import given
from hypothesis import strategies as st

from qspec_llm.chat.conversation import Conversation
from qspec_llm.chat.formats.base import ToolCalling
from qspec_llm.chat.reply.reader import ReplyReader


def read(body):
    """Reads a block whole and a character at a time, which must agree."""
    text, found = f"{LFM.opening}{body}{LFM.closing}", []
    for deltas in ([text], list(text)):
        reader = ReplyReader(None, ToolCalling(LFM, []))
        parts = [*(reader.push(delta, last=False) for delta in deltas), reader.push("", last=True)]
        calls = [call.function for part in parts for call in part.calls]
        found.append(
            ("".join(p.content for p in parts), [(f.name, json.loads(f.arguments)) for f in calls])
        )
    assert found[0] == found[1]
    return found[0]


TEXTS = st.text("ab'\"\\\n\t,=()[] é", max_size=8)
VALUES = st.recursive(
    TEXTS | st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXTS, inner, max_size=2),
    max_leaves=4,
)


@given(st.dictionaries(st.sampled_from(["a", "b_1"]), VALUES))
def test_what_python_prints_is_read_as_python_reads_it(arguments):
    body = f"[m.f({', '.join(f'{key}={value!r}' for key, value in arguments.items())}), g()]"
    first, _ = ast.parse(body, mode="eval").body.elts
    expected = {word.arg: ast.literal_eval(word.value) for word in first.keywords}
    assert read(body) == ("", [("m.f", expected), ("g", {})])


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        ("[f(a='it's (Ann's), yes', b='')]", {"a": "it's (Ann's), yes", "b": ""}),
        ('[f(a="print("x")")]', {"a": 'print("x")'}),
        ("[f(a='x\ny', user-id=true,),]", {"a": "x\ny", "user-id": True}),
        (' f(\n  a = "b"\n) ', {"a": "b"}),
        ('[{"name": "f", "arguments": {"a": 1}}]', {"a": 1}),
    ],
)
def test_slips_are_read_as_they_were_meant(body, arguments):
    assert read(body) == ("", [("f", arguments)])


@pytest.mark.parametrize("body", ["[f(1)]", "[f(a=b)]", "[f]", "[]"])
def test_what_is_no_call_stays_text(body):
    assert read(body) == (f"{LFM.opening}{body}{LFM.closing}", [])


@pytest.mark.parametrize("listing", ["List of tools: [", "List of tools: <|tool_list_start|>["])
def test_a_template_that_writes_no_call_is_known_by_its_list(listing):
    chat, _ = chat_and_tokenizer(listing + LIST_TOOLS + PLAIN)
    assert chat.turn(Conversation([user("a")], [tool("f")])).calling.form == LFM
