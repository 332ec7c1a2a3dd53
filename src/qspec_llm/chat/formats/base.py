"""What every tool format provides: it writes a past call, reads a new one, and has a grammar."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from qspec_llm.chat.conversation import CUSTOM_INPUT, Json
from qspec_llm.chat.formats.cursor import Malformed, Waiting
from qspec_llm.chat.formats.sink import CallSink
from qspec_llm.chat.functions import Function
from qspec_llm.text.grammar.embedded import inside_json_string
from qspec_llm.text.grammar.json_values import JsonWriter
from qspec_llm.text.grammar.lark import literal
from qspec_llm.text.grammar.matcher import Grammars
from qspec_llm.text.grammar.schema import Schema, json_text

WrittenCall = tuple[str, Mapping[str, Any]]
"""A call is written from its name and its arguments."""


@dataclass(frozen=True)
class ToolFormat(ABC):
    """Calls stand in blocks, each of which is an opening tag, a body and maybe a closing tag."""

    opening: ClassVar[str]
    closing: ClassVar[str] = ""
    inner_tags: ClassVar[tuple[str, ...]] = ()
    other_openings: ClassVar[tuple[str, ...]] = ()
    """The model is known to write these in place of its opening tag."""
    call_start: ClassVar[str] = ""
    """Each call begins with this text."""
    call_start_opens: ClassVar[bool] = False
    """`call_start` is so distinct that it opens a call even where the block's tag is missing."""
    tag_is: ClassVar[Literal["needed", "usual", "rare"]] = "needed"
    """Unless the tag is needed, a reply may also start with a call that has none."""
    results_token: ClassVar[str] = ""
    """The model asks for the results with this token, in place of ending its turn."""
    gap: ClassVar[str] = ""
    """The model writes this whitespace on either side of a tag."""
    one_block: ClassVar[bool] = False
    """All the calls of a reply share one block."""
    takes_list: ClassVar[bool] = False
    """A block may hold several calls with a separator between them, in brackets or not."""
    needs_brackets: ClassVar[bool] = False
    """Under a grammar the list is always in brackets."""
    separator: ClassVar[str] = ", "

    @property
    def openings(self) -> tuple[str, ...]:
        """Lists the texts that open a block."""
        return (self.opening, *self.other_openings)

    @property
    def tags(self) -> list[str]:
        """Lists the tags that a tokenizer may have as special tokens."""
        return list(filter(None, (self.opening, self.closing, *self.inner_tags)))

    @property
    def start_pattern(self) -> str:
        """This regular expression finds the start of a call, and not a mere mention of a tag."""
        tags = "|".join(map(re.escape, self.openings))
        brackets = r"\[" if self.needs_brackets else r"(\[\s*)?" if self.takes_list else ""
        return ("" if self.call_start_opens else rf"({tags})\s*{brackets}") + re.escape(
            self.call_start
        )

    def is_shown_in(self, prompts: str) -> bool:
        """Says whether a template that rendered these prompts uses this format."""
        return self.opening in prompts

    def fit_tool(self, tool: Json) -> Json:
        """Respells whatever in a tool the templates of this format fail on."""
        return tool

    def write(self, calls: Sequence[WrittenCall]) -> str:
        """Writes a message's calls as the model would."""
        bodies, gap = [self.write_call(*call) for call in calls], self.gap
        if self.one_block:
            bodies = [f"[{self.separator.join(bodies)}]"]
        return gap.join(f"{self.opening}{gap}{body}{gap}{self.closing}" for body in bodies)

    def write_preamble(self, content: str) -> str:
        """Writes the content that comes with calls, as it stands before the first opening tag."""
        return content

    @abstractmethod
    def write_call(self, name: str, arguments: Mapping[str, Any]) -> str: ...

    @abstractmethod
    def read_call(self, sink: CallSink) -> Waiting[None]:
        """Reads one call inside a block, from `sink.cursor`, or raises `Malformed`."""

    def read_untagged_call(self, sink: CallSink) -> Waiting[None]:
        """Reads a call that stands in no block. It must name a tool that was offered."""
        raise Malformed

    @abstractmethod
    def call_rules(self, grammars: Grammars, name: str, arguments: str) -> tuple[str, str]:
        """Returns Lark from after `call_start` to the end of the name, and for the rest."""

    def arguments_writer(self, grammars: Grammars) -> Callable[[Schema], JsonWriter]:
        """Returns what turns the schema of a tool's parameters into Lark."""
        return JsonWriter

    def input_rule(self, grammars: Grammars, lark: str) -> str:
        """Returns Lark for the arguments of a custom tool whose input has this grammar."""
        key, quote = literal(json_text(CUSTOM_INPUT)), literal('"')
        return f'"{{" PAD? {key} ":" PAD? {quote} {inside_json_string(lark)} {quote} PAD? "}}"'


@dataclass(frozen=True)
class ToolCalling:
    """The calls that a reply may make."""

    form: ToolFormat
    functions: Sequence[Function]
    required: bool = False
    parallel: bool = True
    narrowed: bool = False
    """The prompt lists more tools than these."""
    guided: bool = False
    """The model was never taught the format, so a grammar is to help it where it can."""

    @property
    def enforced(self) -> bool:
        return self.required or self.narrowed or any(f.strict for f in self.functions)

    @property
    def may_interrupt_reasoning(self) -> bool:
        """Says whether a call counts when it opens before the reasoning is closed.

        A model that was told its format in words is apt to mention the tag as it reasons, so a
        grammar must not take that for a call. No call there could then be enforced.
        """
        return not (self.guided and self.enforced)
