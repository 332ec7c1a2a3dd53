"""Splits a reply into reasoning, content and calls, wherever the stream is cut."""

import re

from qspec_llm.chat.formats.base import ToolCalling
from qspec_llm.chat.formats.cursor import SPACES, Cursor, Waiting, Write
from qspec_llm.chat.formats.sink import WRITTEN_KINDS, Fragment
from qspec_llm.chat.reply.calls import CallsInReasoning, ToolParser
from qspec_llm.chat.reply.channels import ChannelParser, Channels
from qspec_llm.chat.reply.reasoning import ReasoningFormat

EVERYTHING = re.compile(".*", re.DOTALL)


def parser_for(
    thinking: ReasoningFormat | None = None, calling: ToolCalling | None = None
) -> "ReplyParser | ChannelParser":
    if isinstance(thinking, Channels):
        return ChannelParser(thinking, calling)
    return ReplyParser(thinking, calling)


class ReplyParser:
    """Reasoning counts only at the start of a reply. Whitespace around its tags is markup."""

    def __init__(
        self, thinking: ReasoningFormat | None = None, calling: ToolCalling | None = None
    ) -> None:
        self._calling, self._cursor = calling, Cursor()
        self._tools = calling and ToolParser(calling)
        self._fragments: list[Fragment] = []
        self._early: list[Fragment] = []
        """The calls at the end of the reasoning count unless the answer has one of its own."""
        self._reading = thinking and self._reply(thinking)

    def push(self, text: str, *, last: bool = False) -> list[Fragment]:
        if self._reading:
            self._cursor.feed(text, last)
            next(self._reading, None)
        else:
            self._answer(text)
        if last:
            self._end_answer()
            self._fragments += self._early
            self._early = []
        fragments, self._fragments = self._fragments, []
        return fragments

    def _reply(self, thinking: ReasoningFormat) -> Waiting[None]:
        cursor = self._cursor
        if (yield from self._opens(thinking.opening)) or thinking.opened:
            yield from self._reasoning(thinking.closing)
        if thinking.wrapper and (yield from self._opens(thinking.wrapper[0])):
            markup = yield from self._section(thinking.wrapper[1], self._answer)
            self._end_answer()
            self._markup(markup)
        self._answer(cursor.passed())
        yield from cursor.copy(EVERYTHING, lambda _: self._answer(cursor.passed()))

    def _reasoning(self, closing: str) -> Waiting[None]:
        if not (self._calling and self._calling.may_interrupt_reasoning):
            return self._markup((yield from self._section(closing, self._reason)))
        calls = CallsInReasoning(self._calling, self._reason)
        markup = yield from self._section(closing, calls.push)
        held = calls.end()
        written = "".join(text for kind, text in held if kind in WRITTEN_KINDS)
        self._early = [fragment for fragment in held if fragment.kind not in WRITTEN_KINDS]
        # If an answer follows, the calls may have been a draft, whose text must not be lost.
        if held and (yield from self._cursor.peek()):
            self._reason(written)
            return self._markup(markup)
        return self._markup(written + markup)

    def _opens(self, tag: str) -> Waiting[str]:
        yield from self._cursor.run(SPACES)
        return (yield from self._cursor.take(tag))

    def _section(self, closing: str, write: Write) -> Waiting[str]:
        """Writes the text up to the closing tag, trimmed, and returns the markup after it."""
        cursor, spaces = self._cursor, list[str]()

        def trimmed(_: str) -> None:
            text = cursor.passed()
            if words := text.rstrip():
                write("".join(spaces) + words)
                spaces.clear()
            spaces.append(text[len(words) :])

        yield from cursor.run(SPACES)
        self._markup(cursor.passed())
        yield from cursor.copy_until([closing], trimmed)
        yield from cursor.run(SPACES)
        return "".join(spaces) + cursor.passed()

    def _reason(self, text: str) -> None:
        self._fragments.append(Fragment("reasoning", text))

    def _markup(self, text: str) -> None:
        self._fragments.append(Fragment("markup", text))

    def _answer(self, text: str) -> None:
        if text:
            self._take(self._tools.push(text) if self._tools else [Fragment("content", text)])

    def _end_answer(self) -> None:
        if self._calling and self._tools:
            self._take(self._tools.push("", last=True))
            self._tools = ToolParser(self._calling)

    def _take(self, fragments: list[Fragment]) -> None:
        self._fragments += fragments
        if self._early and any(fragment.kind == "name" for fragment in fragments):
            self._early = []
