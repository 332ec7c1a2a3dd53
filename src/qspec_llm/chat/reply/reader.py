"""The reply to one prompt: its reasoning, content and calls, whole or as they are written."""

import itertools
import secrets
import string
from collections.abc import Iterator
from typing import NamedTuple

from qspec_llm.chat.formats.base import ToolCalling
from qspec_llm.chat.formats.sink import WRITTEN_KINDS
from qspec_llm.chat.reply.events import CallDelta, CallEnd, CallStart, Content, Event, Reasoning
from qspec_llm.chat.reply.parser import parser_for
from qspec_llm.chat.reply.reasoning import ReasoningFormat
from qspec_llm.core.results import Fields, ToolCall

CALL_ID_LENGTH = 9
"""Mistral's templates refuse any id that is not nine letters and digits."""


class Parts(NamedTuple):
    reasoning: str
    content: str
    calls: list[ToolCall]
    spans: list[tuple[int, int]]
    """The content is these slices of the reply."""

    @property
    def whole_content(self) -> str | None:
        """As in OpenAI's API, a whole reply that has only other parts has None for its content."""
        return None if not self.content and (self.reasoning or self.calls) else self.content


class ReplyReader:
    """Reads one choice's text, by `push` or by `events`. Where the text is cut changes nothing."""

    def __init__(self, thinking: ReasoningFormat | None, calling: ToolCalling | None) -> None:
        self._parser = parser_for(thinking, calling)
        self._custom = {f.name for f in calling.functions if f.custom} if calling else set()
        self._single = calling is not None and not calling.parallel
        self.calls = 0
        """This counts the whole calls that have been given."""
        self._begun = 0
        self._open: CallStart | None = None
        # These two belong to the latest call.
        self._arguments: list[str] = []
        self._unread = Content("")
        """This is the text of the latest call, if it broke."""
        self._offset = 0

    def push(self, text: str, *, last: bool) -> Parts:
        """Gives a call once it is whole. One that is cut off or malformed comes as content."""
        reasoning, content, calls = [], [], []
        for event in self._read(text, last):
            match event:
                case Reasoning():
                    reasoning.append(event.text)
                case Content():
                    content.append(event)
                case CallEnd(whole=True):
                    calls.append(event.call)
                case CallEnd():
                    content.append(self._unread)
        spans = [(part.start, part.start + len(part.text)) for part in content]
        return Parts("".join(reasoning), "".join(part.text for part in content), calls, spans)

    def events(self, text: str, *, last: bool) -> list[Event]:
        """Gives a call's arguments as they are written, before it is known to be whole."""
        return list(self._read(text, last))

    def _read(self, delta: str, last: bool) -> Iterator[Event]:
        for kind, text, start in self._runs(delta, last):
            if kind == "reasoning":
                yield Reasoning(text, start)
            elif kind == "content":
                yield Content(text, start)
            elif kind == "name" and not (self._single and self.calls):
                self._open = CallStart(self._begun, _call_id(), text, text in self._custom)
                self._begun, self._arguments = self._begun + 1, []
                yield self._open
            elif kind == "arguments" and self._open:
                self._arguments.append(text)
                yield CallDelta(self._open.index, text)
            elif kind in ("whole", "broken") and self._open:
                self._unread = Content(text, start - len(text))
                yield self._end(self._open, kind == "whole")
            elif kind == "broken":  # It is a call too many, so it was never announced.
                yield Content(text, start - len(text))

    def _runs(self, text: str, last: bool) -> Iterator[tuple[str, str, int]]:
        """Joins neighbouring fragments of one kind, and gives each run's offset in the reply."""
        kept: list[tuple[str, str, int]] = []
        for kind, part in self._parser.push(text, last=last):
            # Markup parts two stretches of content, but not a call's arguments.
            if kind != "markup" or not kept or kept[-1][0] != "arguments":
                kept.append((kind, part, self._offset))
            self._offset += len(part) if kind in WRITTEN_KINDS else 0
        for kind, run in itertools.groupby(kept, lambda fragment: fragment[0]):
            _, texts, starts = zip(*run, strict=True)
            yield kind, "".join(texts), starts[0]

    def _end(self, start: CallStart, whole: bool) -> CallEnd:
        text, self._open = "".join(self._arguments), None
        if whole:
            self.calls += 1
        if start.custom:
            call = ToolCall(id=start.id, type="custom", custom=Fields(name=start.name, input=text))
        else:
            call = ToolCall.of(start.id, start.name, text)
        return CallEnd(start.index, call, whole)


def _call_id() -> str:
    alphabet = string.ascii_letters + string.digits
    return "".join(secrets.choice(alphabet) for _ in range(CALL_ID_LENGTH))
