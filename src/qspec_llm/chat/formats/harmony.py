"""The harmony format of gpt-oss, in which a reply is several messages, each with a header.

<|channel|>analysis<|message|>Reasoning.<|end|><|start|>assistant<|channel|>final<|message|>Answer.
<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": "b"}<|call|>

The published template shows a tool's result as a JSON string, where OpenAI's `harmony` library
leaves it unquoted. QSpec follows the template.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from qspec_llm.chat.conversation import Json, function_of
from qspec_llm.chat.formats.arguments import NAME
from qspec_llm.chat.formats.base import ToolFormat, WrittenCall
from qspec_llm.chat.formats.cursor import SPACES, Cursor, Malformed, Waiting
from qspec_llm.chat.formats.sink import CallSink
from qspec_llm.text.grammar.lark import literal
from qspec_llm.text.grammar.matcher import Grammars
from qspec_llm.text.grammar.schema import json_text

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"
"""These end a message that another follows, a call, and an answer."""
ROLE, RECIPIENT, FUNCTIONS = "assistant", "to=", "functions."
ANALYSIS, COMMENTARY, FINAL = "analysis", "commentary", "final"
NEXT_MESSAGE = f"{END}{START}{ROLE}"
CONTENT_TYPES = ("json", "code")
EFFORTS = ("low", "medium", "high")
"""The template takes any word as a level, and the model knows these."""


def header_of(channel: str) -> str:
    return f"{CHANNEL}{channel}{MESSAGE}"


class Header(NamedTuple):
    channel: str = FINAL
    recipient: str = ""

    @property
    def function(self) -> str:
        """A tool outside the namespace of functions, such as browser.search, keeps its prefix."""
        return "" if self.recipient == ROLE else self.recipient.removeprefix(FUNCTIONS)


def read_header(cursor: Cursor) -> Waiting[Header]:
    """Reads the parts after the role, in any order, up to the body or to what is no part."""
    header, part = Header(), ""
    while True:
        yield from cursor.run(SPACES)
        types = CONTENT_TYPES if part else ()
        part = yield from cursor.take(MESSAGE, CHANNEL, CONSTRAIN, RECIPIENT, *types)
        if part in ("", MESSAGE):
            return header
        word = yield from cursor.run(NAME)
        if part == CHANNEL:
            header = header._replace(channel=word)
        elif part == RECIPIENT:
            header = header._replace(recipient=word)


class HarmonyFormat(ToolFormat):
    """`reply/channels.py` reads the messages of a reply. A call is one of them, and the last."""

    opening = f" {RECIPIENT}{FUNCTIONS}"

    @property
    def tags(self) -> list[str]:
        return [START, CHANNEL, CONSTRAIN, MESSAGE, END]

    @property
    def start_pattern(self) -> str:
        """Reasoning may name a recipient, and only a new header begins a call."""
        return re.escape(MESSAGE)

    def is_shown_in(self, prompts: str) -> bool:
        return f"{START}{ROLE}{header_of(FINAL)}" in prompts

    def fit_tool(self, tool: Json) -> Json:
        """The template joins a description, and the default of an enum or a union, to text."""
        function = dict(function_of(tool))
        function["description"] = function.get("description") or ""
        schema = function.get("parameters")
        if isinstance(schema, dict) and isinstance(listed := schema.get("properties"), dict):
            spelled = {name: _with_default_as_text(each) for name, each in listed.items()}
            function["parameters"] = schema | {"properties": spelled}
        return {"type": "function", "function": function}

    def write(self, calls: Sequence[WrittenCall]) -> str:
        return f"{CALL}{START}{ROLE}".join(self.write_call(*call) for call in calls)

    def write_call(self, name: str, arguments: Mapping[str, Any]) -> str:
        return f"{self.opening}{name}{header_of(f'{COMMENTARY} json')}{json_text(arguments)}"

    def write_preamble(self, content: str) -> str:
        return f"{header_of(COMMENTARY)}{content}{NEXT_MESSAGE}"

    def read_call(self, sink: CallSink) -> Waiting[None]:
        """Harmony has no blocks of calls."""
        raise Malformed

    def call_rules(self, grammars: Grammars, name: str, arguments: str) -> tuple[str, str]:
        """The recipient may stand before the channel or after it, so the head holds both."""
        channel = f"{grammars.marker(CHANNEL)} {literal(COMMENTARY)}"
        named = literal(f"{self.opening}{name}")
        kind = f'(" " {grammars.marker(CONSTRAIN)}? "json")?'
        tail = f"{kind} {grammars.marker(MESSAGE)} {arguments}"
        return f"({named} {channel} | {channel} {named})", tail


def _with_default_as_text(schema: object) -> object:
    if not isinstance(schema, dict) or not (schema.get("enum") or schema.get("oneOf")):
        return schema
    default = schema.get("default", "")
    return schema if isinstance(default, str) else schema | {"default": json_text(default)}
