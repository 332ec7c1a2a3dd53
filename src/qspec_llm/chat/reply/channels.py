"""Reads a reply in the harmony format: analysis is reasoning, and other channels are content."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Self

from qspec_llm.chat.formats.arguments import NAME
from qspec_llm.chat.formats.base import ToolCalling
from qspec_llm.chat.formats.cursor import SPACES, Malformed, Waiting
from qspec_llm.chat.formats.harmony import (
    ANALYSIS,
    CALL,
    CHANNEL,
    END,
    FINAL,
    NEXT_MESSAGE,
    RETURN,
    START,
    Header,
    header_of,
    read_header,
)
from qspec_llm.chat.formats.sink import CallSink, Fragment, FragmentKind
from qspec_llm.chat.reply.reasoning import ReasoningFormat

ANALYSIS_TAGS = header_of(ANALYSIS), END
BODY_ENDS = (END, CALL, RETURN, START, CHANNEL)
"""The last two begin the next header, if the model has left out the end of its message."""


@dataclass(frozen=True)
class Channels(ReasoningFormat):
    """Every reply has headers to read, even if the prompt has closed its reasoning."""

    answering: bool = False
    """The prompt ends inside the final message."""
    reasoned: bool = False
    """The prompt holds the reply's analysis, so a grammar allows no other."""
    may_reopen: ClassVar[bool] = True

    @classmethod
    def of(cls, prompt: str, continued: bool = False) -> Self:
        answering = continued or prompt.endswith(header_of(FINAL))
        opened = not answering and prompt.endswith(header_of(ANALYSIS))
        reasoned = answering or prompt.endswith(header_of(ANALYSIS) + NEXT_MESSAGE)
        return cls(*ANALYSIS_TAGS, opened, answering=answering, reasoned=reasoned)

    @property
    def delays_answer(self) -> bool:
        return not self.answering

    def skipping(self, may_call: bool) -> str:
        """Returns an empty analysis, and the final header unless a call may come in its place."""
        if self.answering:
            return ""
        opening = "" if self.opened else self.opening
        return opening + NEXT_MESSAGE + ("" if may_call else header_of(FINAL))


class ChannelParser:
    """A call that no tool may answer is content, header and all, as is one that is malformed."""

    def __init__(self, channels: Channels, calling: ToolCalling | None) -> None:
        self._may_call = calling is not None
        self._sink = CallSink(calling.functions if calling else (), exact=False)
        self._cursor = self._sink.cursor
        self._reading = self._reply(channels)

    def push(self, text: str, *, last: bool = False) -> list[Fragment]:
        self._cursor.feed(text, last)
        next(self._reading, None)
        fragments = self._sink.fragments.copy()
        self._sink.fragments.clear()
        return fragments

    def _reply(self, channels: Channels) -> Waiting[None]:
        cursor = self._cursor
        if channels.answering or channels.opened:
            yield from self._body("reasoning" if channels.opened else "content")
        while (yield from cursor.peek()):
            while tag := (yield from cursor.take(END, CALL, RETURN, START)):
                if tag == START:
                    yield from cursor.run(NAME)
            self._give("markup")
            yield from self._message((yield from read_header(cursor)))

    def _message(self, header: Header) -> Waiting[None]:
        if not header.function:
            self._give("markup")
            return (yield from self._body("reasoning" if header.channel == ANALYSIS else "content"))
        if self._may_call:
            try:
                yield from self._sink.read_arguments(header.function)
                yield from self._cursor.run(SPACES)
                self._give("markup")
            except Malformed:
                self._sink.give_up()
        self._give("content")
        return (yield from self._body("content"))

    def _body(self, kind: FragmentKind) -> Waiting[None]:
        yield from self._cursor.copy_before(BODY_ENDS, partial(self._give, kind))

    def _give(self, kind: FragmentKind, _: str = "") -> None:
        """Gives all that has been read and not yet given."""
        if text := self._cursor.passed():
            self._sink.fragments.append(Fragment(kind, text))
