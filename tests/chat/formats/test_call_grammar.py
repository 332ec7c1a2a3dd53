"""What a grammar lets a model write is read back as calls that jsonschema accepts."""

import dataclasses
import functools
import json
import random
import re

import jsonschema
import numpy as np
import pytest
from helpers.chat_families import FORMS, chat_of, tokenizer_of
from helpers.templates import user
from helpers.tool_formats import APRIEL, FIREFUNCTION, FUNCTIONARY, MISTRAL_NAMED

from qspec_llm import InputError, SamplingParams
from qspec_llm.chat.conversation import Conversation
from qspec_llm.chat.formats.base import ToolCalling
from qspec_llm.chat.functions import Function
from qspec_llm.chat.reply.grammar import reply_grammar
from qspec_llm.text.grammar.matcher import Grammars

VOCAB = 320
SCHEMA = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^[a-c1]+$", "maxLength": 3},
        "day": {"type": "string", "format": "date"},
        "count": {"type": "integer", "minimum": 1, "maximum": 20},
        "note": {"anyOf": [{"type": "string", "maxLength": 6}, {"type": "null"}]},
        "sure": {"type": "boolean"},
        "sizes": {"type": "array", "items": {"$ref": "#/$defs/size"}, "uniqueItems": True},
        "a place": {"const": {"x": ""}},
    },
    "required": ["code", "count"],
    "$defs": {"size": {"enum": ["1", "big", 2]}},
}
GOOD = {"count": 3, "code": "1", "day": "2024-02-29", "note": 'a "b"', "sizes": ["1", 2]}
GOOD |= {"sure": True, "a place": {"x": ""}}
BAD = [{"count": 0}, {"code": "d"}, {"day": "2023-02-30"}, {"sizes": [2, 2]}, {"other": 1}]


def function(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


TOOLS = [function("book", SCHEMA, strict=True), function("book_all")]


@functools.cache
def grammars_of(tags):
    return Grammars(tokenizer_of(tags), VOCAB)


class Reply:
    def __init__(self, family, tags="special", tools=TOOLS, reasons=True, **options):
        self.turn = chat_of(family, tags).turn(Conversation([user("a")], tools, **options))
        self.turn = self.turn if reasons else dataclasses.replace(self.turn, thinking=None)
        self.tokenizer, grammars = tokenizer_of(tags), grammars_of(tags)
        self.start = grammars.constraint(
            self.turn.params(SamplingParams(), grammars).structured_outputs
        )
        self.write = FORMS[family].write

    def allows(self, text):
        ids = self.tokenizer.encode(text + "</s>")
        return self.start().allowed(ids) == len(ids)

    def wander(self, seed):
        state, draw, tokens = self.start(), random.Random(seed), []
        (end,) = self.tokenizer.eos_token_ids
        while len(tokens) < 1000:
            bits = np.unpackbits(state.masks([]).view(np.uint8), bitorder="little")
            if bits[end]:
                return self.tokenizer.decode(tokens, skip_special_tokens=False)
            tokens.append(int(draw.choice(np.flatnonzero(bits))))
            state.advance(tokens[-1])
        return None


@pytest.mark.parametrize("tags", ["special", "added", "text"])
@pytest.mark.parametrize("family", FORMS)
def test_calls_are_held_to_their_schemas(family, tags):
    good = {k: v for k, v in GOOD.items() if family != "gemma4" or " " not in k}
    for choice in ("auto", "required"):
        reply = Reply(family, tags, tool_choice=choice)
        assert reply.allows(reply.write([("book", good), ("book_all", {})]))
        for change in BAD:
            assert not reply.allows(reply.write([("book", good | change)])), change
        assert not reply.allows(reply.write([("book", {"code": "a"})]))
        for text in ("Hello", " Hello\n", "", '{"name": "Ada"}', "[1]"):
            assert reply.allows(text) == (choice == "auto"), text


@pytest.mark.parametrize("tags", ["special", "text"])
@pytest.mark.parametrize("family", FORMS)
def test_whatever_is_allowed_is_read_as_a_valid_call(family, tags):
    reply = Reply(family, tags, TOOLS[:1], reasons=False, tool_choice="required")
    for seed in range(4):
        _, content, calls, _ = reply.turn.reader().push(text := reply.wander(seed), last=True)
        assert calls and not content, text
        for call in calls:
            # llguidance's own dates have a leap day in every year.
            arguments = json.loads(call.function.arguments.replace("-02-29", "-02-28"))
            jsonschema.validate(arguments, SCHEMA, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("family", ["granite", "phi4", "llama", "smollm2"])
def test_a_call_without_its_tag_is_held_too(family):
    reply, key = Reply(family), FORMS[family].arguments_key
    for around in ("%s", " [%s]"):
        for count, fits in ((1, True), (0, False)):
            call = json.dumps({"name": "book", key: {"code": "a", "count": count}})
            assert reply.allows(around % call) == fits


@pytest.mark.parametrize("tags", ["special", "added"])
@pytest.mark.parametrize(
    ("family", "thought"),
    [("smollm3", "<think>So {}.</think>\n"), ("gemma4", "<|channel>thought\nSo.<channel|>")],
)
def test_reasoning_and_words_may_come_first(family, thought, tags):
    reply = Reply(family, tags)
    # Only a tag that is text can be mentioned.
    thought = thought.format("<tool_call>" if tags == "added" else "")
    for before in (thought, "Looking. ", thought + "Looking.\n"):
        assert reply.allows(before) and reply.allows(before + reply.write([("book_all", {})]))
        assert not reply.allows(before + reply.write([("book", {})]))


@pytest.mark.parametrize("tags", ["special", "text"])
@pytest.mark.parametrize("family", ["qwen3.5", "gemma4"])
def test_a_raw_string_with_a_limit_can_be_ended(family, tags):
    for limit in ({"maxLength": 99}, {"maxLength": 100_000}, {"pattern": "(?s)^.{1,999}$"}):
        tools = [function("f", {"properties": {"a": {"type": "string", **limit}}}, strict=True)]
        reply = Reply(family, tags, tools)
        state = reply.start()
        for token in reply.tokenizer.encode(reply.write([("f", {"a": "<b>"})])):
            state.advance(token)  # Which raises if llguidance gives up.
        assert state.allowed(list(reply.tokenizer.eos_token_ids)) == 1


def test_allowed_tools_narrow_the_calls_and_leave_the_prompt():
    tools = [function("a"), function("b"), {"type": "custom", "name": "c"}]
    listed = [{"type": "function", "function": {"name": "b"}}, {"type": "custom", "name": "c"}]
    for mode in ("auto", "required"):
        choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": listed}}
        reply = Reply("smollm3", tools=tools, tool_choice=choice)
        assert reply.turn.prompt == chat_of("smollm3").encode([user("a")], tools=tools)
        assert reply.allows(reply.write([("b", {}), ("c", {"input": "x"})]))
        assert not reply.allows(reply.write([("a", {})]))
        assert reply.allows("Hello") == (mode == "auto")


@pytest.mark.parametrize("family", ["smollm3", "qwen3.5", "gemma4", "lfm2"])
def test_a_custom_tools_regex_is_enforced(family):
    form = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "a|[0-9]+"}}
    reply = Reply(family, tools=[{"type": "custom", "custom": {"name": "c", "format": form}}])
    for text, fits in (("12", True), ("a", True), ("a1", False)):
        assert reply.allows(reply.write([("c", {"input": text})])) == fits


def test_a_grammar_is_used_only_where_it_is_needed():
    def form(family, tools, **settings):
        turn = chat_of(family).turn(Conversation([user("a")], tools))
        return turn.params(SamplingParams(**settings), grammars_of("special")).structured_outputs

    assert form("smollm2", TOOLS[1:]) and form("smollm3", TOOLS)
    assert not form("smollm3", TOOLS[1:]) and not form("smollm2", TOOLS[1:], ignore_eos=True)


def test_a_schema_that_cannot_be_read_fails_only_a_tool_that_depends_on_it():
    odd = {"properties": {"a": {"$ref": "other.json"}}}
    reply = Reply("smollm2", tools=[function("f", odd)])
    assert reply.allows(reply.write([("f", {"a": 1})]))
    with pytest.raises(InputError, match=r"in the tool 'f', .*other\.json"):
        Reply("smollm2", tools=[function("f", odd, strict=True)])


def test_gemma_stops_where_it_waits_for_results():
    turn = chat_of("gemma4").turn(Conversation([user("a")], TOOLS[1:]))
    params = turn.params(SamplingParams(stop_token_ids=[5]), grammars_of("special"))
    assert params.stop_token_ids == (5, tokenizer_of("special").added_tokens["<|tool_response>"])
    assert not params.skip_special_tokens


@pytest.mark.parametrize("tags", ["special", "added", "text"])
@pytest.mark.parametrize("family", ["smollm3", "qwen3.5", "gemma4", "granite"])
def test_a_call_that_opens_inside_the_reasoning_is_held_too(family, tags):
    reply = Reply(family, tags, thinking=True)
    thinking = reply.turn.thinking
    before = f"{'' if thinking.opened else thinking.opening}So.\n"
    good = reply.write([("book", {"code": "a", "count": 1})])
    for after in ("", thinking.closing):
        assert reply.allows(before + good + after)
        assert not reply.allows(before + reply.write([("book", {})]) + after)
        assert len(reply.turn.reader().push(before + good + after, last=True).calls) == 1


@pytest.mark.parametrize("tags", ["special", "text"])
def test_a_function_tag_with_no_block_is_held_too(tags):
    reply = Reply("qwen3.5", tags, reasons=False)
    for count, fits in ((1, True), (0, False)):
        call = FORMS["qwen3.5"].write_call("book", {"code": "a", "count": count})
        assert reply.allows(f"So.\n{call}") == reply.allows(f"{call}\n</tool_call>") == fits


def test_what_a_grammar_allowed_is_never_taken_for_a_slip():
    tools = [function("f", {"properties": {"a": {"type": "string"}, "b": {}}}, strict=True)]
    reply, arguments = Reply("qwen3.5", tools=tools, reasons=False), {"a": "x\n<parameter=b>\ny"}
    text = reply.write([("f", arguments)])
    assert reply.allows(text)
    (call,) = reply.turn.reader().push(text, last=True).calls
    assert json.loads(call.function.arguments) == arguments


@pytest.mark.parametrize("form", [APRIEL, FIREFUNCTION, FUNCTIONARY, MISTRAL_NAMED])
def test_the_formats_that_have_no_template_here(form):
    calling = ToolCalling(form, [Function("book", SCHEMA, strict=True)])
    reply, grammars = Reply("smollm2", "text"), grammars_of("text")
    reply.start = grammars.constraint(reply_grammar(grammars, None, calling, None))
    assert reply.allows("So. " + form.write([("book", GOOD), ("book", GOOD)]))
    assert not reply.allows(form.write([("book", GOOD | BAD[0])]))


EDITS = r"""
start: "edit " name LF line+ "end" LF?  // A "comment", with a / in it.
name: /[a-z]+/ ("." "a".."c")?
line: ("+" | "-") /(.*)/ LF -> changed
%import common.LF
"""
SUMS = r"""
start: sum
?sum: term ("+" term)*
term: INT | QUOTED | "(" sum ")" | "Nil"i
QUOTED: "\"" /[a-z]*/ "\""
%import common (INT, WS)
%ignore WS
"""


def custom(definition):
    form = {"type": "grammar", "syntax": "lark", "definition": definition}
    return [{"type": "custom", "name": "c", "format": form}]


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        (EDITS, ['edit a.b\n+say "x\\y"\té\n-\nend', "edit a\n+\nend\n"], ["edit a\nend", "a"]),
        (SUMS, ['1 +\n("ab"+nIL)', '1 \n + "a"'], ["1 +", '"a', "(1"]),
        ("start: /(?s:.+)/", ['a\n"b"\n'], [""]),
        (r"start: /[^\\]\s\x22/i", ['\n\t"'], ['\\ "', "a b"]),
    ],
)
@pytest.mark.parametrize(
    ("family", "tags"),
    [("smollm3", "added"), ("qwen3.5", "added"), ("gemma4", "special"), ("gemma4", "text")],
)
def test_a_custom_tools_lark_is_enforced(family, tags, grammar, good, bad):
    reply = Reply(family, tags, custom(grammar), reasons=False)
    for text in good:
        assert reply.allows(written := reply.write([("c", {"input": text})])), text
        assert reply.turn.reader().push(written, last=True).calls[0].custom.input == text
    assert not any(reply.allows(reply.write([("c", {"input": text})])) for text in bad)


@pytest.mark.parametrize("family", ["smollm3", "qwen3.5", "gemma4", "lfm2"])
def test_whatever_a_custom_tool_may_be_sent_fits_its_grammar(family):
    tools = custom(r'start: /[a"\\\n]{1,4}/ "\t" /.{2}/')
    reply = Reply(family, tools=tools, reasons=False, tool_choice="required")
    for seed in range(6):
        (call, *_) = reply.turn.reader().push(reply.wander(seed), last=True).calls
        assert re.fullmatch(r'[a"\\\n]{1,4}\t.{2}', call.custom.input)


@pytest.mark.parametrize(
    ("grammar", "words"), [("start: missing", "missing"), ("start: %json {}", "%json")]
)
def test_a_custom_tools_grammar_that_cannot_be_enforced_is_refused(grammar, words):
    with pytest.raises(InputError, match=f"in the tool 'c', .*{words}"):
        Reply("smollm3", tools=custom(grammar))


def test_a_keyword_that_is_null_counts_as_left_out():
    schema = {"type": "object", "properties": {"a": {"type": "integer", "enum": None}}}
    reply = Reply("smollm3", tools=[function("f", schema | {"required": None}, strict=True)])
    assert reply.allows(reply.write([("f", {"a": 1})]))
    assert not reply.allows(reply.write([("f", {"b": 1})]))
