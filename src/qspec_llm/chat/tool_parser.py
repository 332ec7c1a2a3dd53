"""Reads tool calls out of a reply, wherever the stream is cut, in linear time."""

import json
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from qspec_llm.chat.tags import TagFinder
from qspec_llm.chat.tools import ToolFormat

SLICE = 256
"""A long text is read this much at a time, so that each call in it copies only a short rest."""


class Call(NamedTuple):
    name: str
    arguments: str
    """A JSON object."""


class ToolParser:
    """Lets text through as it comes, and gives each call once it is whole.

    What looks like a call and is not one stays text. Whitespace next to a call is dropped.
    """

    def __init__(self, form: ToolFormat, names: Collection[str]) -> None:
        self._form, self._names = form, names
        self._opening = TagFinder(form.opening)
        self._open: _OpenCall | None = None
        self._after_call = self._spoke = False
        # For a format with no tags:
        self._held: list[str] = []
        self._head = ""
        """The first characters after any whitespace."""
        self._plain = False

    def push(self, text: str, *, last: bool = False) -> tuple[str, list[Call]]:
        if self._form.bare:
            return self._whole_reply(text, last)
        content, calls = list[str](), list[Call]()
        for start in range(0, len(text), SLICE):
            self._tagged(text[start : start + SLICE], content, calls)
        if last and self._open:
            self._close(content, calls)
        elif last:
            content.append(self._say(self._opening.push("", True)[0]))
        return "".join(content), calls

    def _whole_reply(self, text: str, last: bool) -> tuple[str, list[Call]]:
        if self._plain:
            return text, []
        opening = self._form.opening
        self._held.append(text)
        self._head = (self._head + text).lstrip()[: len(opening)]
        self._plain = not (self._head.startswith("{") or opening.startswith(self._head))
        if not (self._plain or last):
            return "", []
        text = "".join(self._held)
        calls = [] if self._plain else self._read(text.lstrip().removeprefix(opening))
        # With no tag to go by, only the name tells a call from an answer in JSON.
        known = calls and all(call.name in self._names for call in calls)
        return ("", calls) if known else (text, [])

    def _tagged(self, text: str, content: list[str], calls: list[Call]) -> None:
        while text:
            if self._open is None:
                before, found = self._opening.push(text, False)
                content.append(self._say(before))
                if found is None:
                    return
                self._open, text = _OpenCall(found.spaces, self._form.closing), found.rest
            text = self._open.take(text)
            if self._open.closed:
                self._close(content, calls)

    def _close(self, content: list[str], calls: list[Call]) -> None:
        call, self._open = self._open, None
        assert call is not None
        body = "".join(call.parts)
        found = self._read(body.removesuffix(self._form.closing) if call.closed else body)
        if not found:
            content.append(self._say(call.spaces + self._form.opening + body))
        calls += found
        self._after_call = bool(found)

    def _say(self, text: str) -> str:
        if self._after_call and not text.strip():
            return ""
        # Between two stretches of text, the whitespace keeps the words apart.
        text = text.lstrip() if self._after_call and not self._spoke else text
        self._after_call, self._spoke = False, self._spoke or bool(text)
        return text

    def _read(self, text: str) -> list[Call]:
        """The calls that make up all of `text`, or none."""
        gap = re.compile(rf"(?:[\s;,]|{re.escape(self._form.opening)})*")
        named = re.compile(r"([\w.-]+)(?:\[CALL_ID\]\w+)?(?:\[ARGS\])?\s*(?=\{)")
        found: list[Any] = []
        at = 0
        try:
            while (at := gap.match(text, at).end()) < len(text):  # type: ignore[union-attr]
                name = named.match(text, at) if self._form.separator else None
                value, at = json.JSONDecoder().raw_decode(text, name.end() if name else at)
                value = {"name": name[1], "arguments": value} if name else value
                found += value if isinstance(value, list) else [value]
            return [_call(value, self._form.bare) for value in found]
        except (ValueError, RecursionError):
            return []


class _OpenCall:
    """Gathers text up to the first closing tag that is not inside a JSON string."""

    def __init__(self, spaces: str, closing: str) -> None:
        self.spaces, self._closing = spaces, closing
        self.parts: list[str] = []
        self.closed = False
        self._quoted = self._escaped = False
        self._tail = ""
        """The last characters since a string."""

    def take(self, text: str) -> str:
        """Returns what follows the closing tag."""
        end = len(text)
        for at, character in enumerate(text if self._closing else ""):
            if self._quoted:
                # No string goes past its line, so a stray quote cannot hide the tag.
                self._quoted = character != "\n" and (self._escaped or character != '"')
                self._escaped = character == "\\" and not self._escaped
            elif character == '"':
                self._quoted, self._tail = True, ""
            else:
                self._tail = (self._tail + character)[-len(self._closing) :]
                if self._tail == self._closing:
                    self.closed, end = True, at + 1
                    break
        self.parts.append(text[:end])
        return text[end:]


def _call(value: object, needs_arguments: bool) -> Call:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError
    arguments = value.get("arguments", value.get("parameters", None if needs_arguments else {}))
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        raise ValueError
    call = Call(value["name"], json.dumps(arguments, ensure_ascii=False, allow_nan=False))
    "".join(call).encode()  # An escape may have spelled half of a surrogate pair.
    return call
