"""Reads a call's arguments, however the model spells them, and writes them as JSON as they come.

Where no grammar holds the call, common slips are read as they were meant: single quotes, bare keys,
a trailing comma, Python's True, False and None, and a raw line break or a lone backslash in a
string.
"""

import json
import math
import re
from typing import Any, Protocol

from qspec_llm.chat.formats.cursor import SPACES, Cursor, Malformed, Waiting, Write
from qspec_llm.text.grammar.schema import json_text

MAX_DEPTH = 100
WORD = re.compile(r"[\w.+-]*")
NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
BARE_KEY = re.compile(r"[^:{}<\n]*")
BARE_VALUE = re.compile(r"[^,{}\[\]<\n]*")
KEYWORD = re.compile(r"[^=,()\[\]<\n]*")
NAME = re.compile(r'[^\s"<>\[\]{}]*')
_GAP, _KEY = r"\s{0,40}", r'[\w$@." -]{0,80}'  # The bounds keep the reading linear.
_CALL_END = rf"(,{_GAP})?\){_GAP}"
AFTER_ARGUMENT = re.compile(rf"{_GAP}(,{_GAP}{_KEY}=|{_CALL_END}([,\]<]|\Z))")
UNDECIDED = re.compile(rf"{_GAP}(,{_GAP}{_KEY}|{_CALL_END})?\Z")
"""More text may yet make this a match of AFTER_ARGUMENT, or undo one."""
# Templates print values as Python does, and models learn that spelling along with JSON's.
CONSTANTS = {
    **dict.fromkeys(("true", "True"), "true"),
    **dict.fromkeys(("false", "False"), "false"),
    **dict.fromkeys(("null", "None"), "null"),
}
UNESCAPED = {quote: re.compile(rf"[^{quote}\\]*") for quote in "\"'"}
ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
HIGH_SURROGATES = range(0xD800, 0xDC00)


class Sink(Protocol):
    """Receives a JSON value in the order in which it is written."""

    def syntax(self, text: str) -> None:
        """Takes a bracket, a quote, a comma, a whole number or constant, or a key and its colon."""

    def characters(self, text: str) -> None:
        """Takes part of a string value, not yet escaped."""


class _Collector:
    def __init__(self) -> None:
        self.parts: list[str] = []

    def syntax(self, text: str) -> None:
        self.parts.append(text)

    def characters(self, text: str) -> None:
        self.parts.append(escaped(text))


def escaped(text: str) -> str:
    return json_text(text)[1:-1]


class ValueReader:
    """Reads JSON. With a `quote_tag`, keys may be bare and strings raw between two such tags."""

    def __init__(self, cursor: Cursor, quote_tag: str = "") -> None:
        self._cursor, self._tag = cursor, quote_tag
        self._quotes = (*UNESCAPED, quote_tag) if quote_tag else tuple(UNESCAPED)

    def whole(self) -> Waiting[Any]:
        collector = _Collector()
        yield from self.copy(collector)
        return json.loads("".join(collector.parts))

    def copy(self, sink: Sink, depth: int = 0) -> Waiting[None]:
        cursor = self._cursor
        if depth > MAX_DEPTH:
            raise Malformed
        yield from cursor.run(SPACES)
        opening = yield from cursor.take("{", "[", *self._quotes)
        if not opening:
            word = (yield from cursor.run(BARE_VALUE if self._tag else WORD)).rstrip()
            if scalar := _scalar(word):
                sink.syntax(scalar)
            elif self._tag and word:  # The model has left out the tags around a string.
                sink.syntax('"')
                sink.characters(word)
                sink.syntax('"')
            else:
                raise Malformed
        elif opening in self._quotes:
            sink.syntax('"')
            yield from self._string(opening, sink.characters)
            sink.syntax('"')
        else:
            yield from self._members(opening, sink, depth)

    def key(self) -> Waiting[str]:
        """Reads a key and its colon."""
        return self._name(BARE_KEY if self._tag else WORD, ":")

    def keyword(self) -> Waiting[str]:
        """Reads the name of an argument in Python's syntax, and its equals sign."""
        return self._name(KEYWORD, "=")

    def copy_argument(self, sink: Sink) -> Waiting[None]:
        """Copies a keyword's value. Templates escape no quote in a string, and models learn that.

        So a quote ends the string only if the call's end follows, or the next keyword.
        """
        cursor = self._cursor
        yield from cursor.run(SPACES)
        if not (quote := (yield from cursor.take(*UNESCAPED))):
            return (yield from self.copy(sink))
        sink.syntax('"')
        while True:
            yield from self._string(quote, sink.characters)
            if (yield from cursor.foresees(AFTER_ARGUMENT, UNDECIDED)):
                return sink.syntax('"')
            sink.characters(quote)

    def _name(self, bare_name: re.Pattern[str], sign: str) -> Waiting[str]:
        cursor, parts = self._cursor, list[str]()
        yield from cursor.run(SPACES)
        if quote := (yield from cursor.take(*self._quotes)):
            yield from self._string(quote, parts.append)
        elif bare := (yield from cursor.run(bare_name)).rstrip():
            parts.append(bare)
        else:
            raise Malformed
        yield from cursor.expect(sign)
        return "".join(parts)

    def _members(self, opening: str, sink: Sink, depth: int) -> Waiting[None]:
        cursor, closing, first = self._cursor, "}" if opening == "{" else "]", True
        sink.syntax(opening)
        yield from cursor.run(SPACES)
        while not (yield from cursor.take(closing)):
            if not first:
                yield from cursor.expect(",")
                yield from cursor.run(SPACES)
                if (yield from cursor.take(closing)):  # A trailing comma does no harm.
                    break
                sink.syntax(", ")
            if opening == "{":
                sink.syntax(key_text((yield from self.key())))
            yield from self.copy(sink, depth + 1)
            yield from cursor.run(SPACES)
            first = False
        sink.syntax(closing)

    def _string(self, quote: str, write: Write) -> Waiting[None]:
        """A line break that should have been escaped is taken as meant."""
        cursor = self._cursor
        if quote == self._tag:
            if not (yield from cursor.copy_until([quote], write)):
                raise Malformed
            return
        while True:
            yield from cursor.copy(UNESCAPED[quote], write)
            if (yield from cursor.next()) == quote:
                return
            write((yield from self._escape()))

    def _escape(self) -> Waiting[str]:
        letter = yield from self._cursor.next()
        if letter in ESCAPES:
            return ESCAPES[letter]
        if letter != "u":  # The model has not doubled a backslash, as in a regular expression.
            return f"\\{letter}"
        units = yield from self._code_unit()
        if int.from_bytes(units) in HIGH_SURROGATES and (yield from self._cursor.take("\\u")):
            units += yield from self._code_unit()
        try:
            return units.decode("utf-16-be")
        except UnicodeDecodeError:
            raise Malformed from None

    def _code_unit(self) -> Waiting[bytes]:
        digits = ""
        for _ in range(4):
            digits += yield from self._cursor.next()
        if not re.fullmatch("[0-9a-fA-F]+", digits):
            raise Malformed
        return bytes.fromhex(digits)


def copy_text(text: str, sink: Sink) -> None:
    """Copies a value whose whole text is at hand."""
    cursor = Cursor()
    cursor.feed(text.strip(), last=True)

    def read() -> Waiting[None]:
        yield from ValueReader(cursor).copy(sink)
        if (yield from cursor.peek()):
            raise Malformed

    next(read(), None)


def parse_text(text: str) -> Any:
    collector = _Collector()
    copy_text(text, collector)
    return json.loads("".join(collector.parts))


def key_text(name: str) -> str:
    return f"{json_text(name)}: "


def _scalar(word: str) -> str | None:
    return word if NUMBER.fullmatch(word) and math.isfinite(float(word)) else CONSTANTS.get(word)
