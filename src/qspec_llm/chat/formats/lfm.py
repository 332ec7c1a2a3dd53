"""The format of LFM2 and LFM2.5, in which calls are a list in Python's syntax.

<|tool_call_start|>[f(a="b"), g(c=True)]<|tool_call_end|>
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from qspec_llm.chat.conversation import CUSTOM_INPUT
from qspec_llm.chat.formats.arguments import key_text
from qspec_llm.chat.formats.base import ToolFormat
from qspec_llm.chat.formats.cursor import SPACES, Malformed, Waiting
from qspec_llm.chat.formats.json_calls import read_json_call
from qspec_llm.chat.formats.sink import CallSink
from qspec_llm.text.grammar.embedded import inside_json_string
from qspec_llm.text.grammar.json_values import QUOTE, JsonWriter
from qspec_llm.text.grammar.keywords import KeywordWriter, keyword
from qspec_llm.text.grammar.lark import literal
from qspec_llm.text.grammar.matcher import Grammars
from qspec_llm.text.grammar.schema import Schema, json_text

FUNCTION_NAME = re.compile(r"[^()\[\]{}<>\n]*")
TOOL_LIST = re.compile(r"List of tools: (<\|tool_list_start\|>)?\[")
"""Some of these templates never write a call, and are known only by how they list the tools."""


class LfmFormat(ToolFormat):
    opening, closing = "<|tool_call_start|>", "<|tool_call_end|>"
    one_block = takes_list = needs_brackets = True

    def is_shown_in(self, prompts: str) -> bool:
        return self.opening in prompts or TOOL_LIST.search(prompts) is not None

    def write_call(self, name: str, arguments: Mapping[str, Any]) -> str:
        written = (f"{keyword(key)}={_written(value)}" for key, value in arguments.items())
        return f"{name}({', '.join(written)})"

    def read_call(self, sink: CallSink) -> Waiting[None]:
        """Reads the whole list, since only a comma tells the next name from words."""
        cursor = sink.cursor
        yield from cursor.run(SPACES)
        if not (yield from cursor.take("[")) and sink.exact:
            raise Malformed
        while True:
            yield from cursor.run(SPACES)
            # These models write JSON if the system message asks for it.
            in_json = not sink.exact and (yield from cursor.sees("{"))
            yield from read_json_call(sink) if in_json else _read_keyword_call(sink)
            yield from cursor.run(SPACES)
            if not (yield from cursor.take(",")):
                return
            yield from cursor.run(SPACES)
            sink.pass_markup()
            if (yield from cursor.sees("]")):
                return

    def call_rules(self, grammars: Grammars, name: str, arguments: str) -> tuple[str, str]:
        return literal(f"{name}("), f'{arguments} ")"'

    def arguments_writer(self, grammars: Grammars) -> Callable[[Schema], JsonWriter]:
        return KeywordWriter

    def input_rule(self, grammars: Grammars, lark: str) -> str:
        return f"{literal(f'{CUSTOM_INPUT}=')} {QUOTE} {inside_json_string(lark)} {QUOTE}"


def _read_keyword_call(sink: CallSink) -> Waiting[None]:
    cursor, reader = sink.cursor, sink.json
    name = (yield from cursor.run(FUNCTION_NAME)).strip()
    yield from cursor.expect("(")
    call, first = sink.announce(name), True
    call.syntax("{")
    yield from cursor.run(SPACES)
    while not (yield from cursor.take(")")):
        key = yield from reader.keyword()
        if not first:
            call.syntax(", ")
        call.syntax(key_text(key))
        yield from reader.copy(call) if sink.exact else reader.copy_argument(call)
        yield from cursor.run(SPACES)
        if not (yield from cursor.sees(")")):
            yield from cursor.expect(",")
            yield from cursor.run(SPACES)
        first = False
    call.syntax("}")
    sink.close()


def _written(value: object) -> str:
    return repr(value) if isinstance(value, bool | None) else json_text(value)
