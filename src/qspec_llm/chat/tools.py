"""The ways models write tool calls: how to tell them apart, read them and enforce them."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from qspec_llm.chat.reasoning import settled
from qspec_llm.text.grammar import Grammars, literal


class ToolCall(NamedTuple):
    name: str
    arguments: str
    """A JSON object."""


@dataclass(frozen=True)
class ToolFormat:
    opening: str
    closing: str = ""
    """Without one, the calls run to the end of the reply."""
    bare: bool = False
    """The opening tag is optional, so the calls must be the whole reply."""
    key: str = "arguments"
    separator: str = ""
    """Between a name and its arguments, where the two are not one JSON object."""

    def rules(self, grammars: Grammars, arguments: Mapping[str, str], parallel: bool) -> list[str]:
        """Lark for `opening`, and for `calls`, which follows it. `arguments` is Lark, by name."""
        rules = [f"arguments{i}: {rule}" for i, rule in enumerate(arguments.values())]
        if self.separator:
            separator = grammars.marker(self.separator)
            heads, tail = [f"{literal(name)} {separator}" for name in arguments], ""
        else:
            # llguidance's lexer never backs up, so one long literal would shut out a JSON answer
            # that starts as a call does.
            parts = [
                ("{", '"name"', ": ", json.dumps(name), ", ", f'"{self.key}"', ": ")
                for name in arguments
            ]
            heads = [" ".join(map(literal, head)) for head in parts]
            tail = '"}"'
        calls = " | ".join(f"{head} arguments{i} {tail}" for i, head in enumerate(heads))
        opening = grammars.marker(self.opening)
        if self.closing:
            before, after = r'"\n"', rf'"\n" {grammars.marker(self.closing)}'
            between = rf'{after} "\n" opening {before}'
        elif self.separator:
            before, between, after = "", "opening", ""
        elif self.bare:
            before, between, after, opening = "", '"; "', "", '""'
        else:
            before, between, after = '" "? "["', '", "', '"]"'
        more = f"({between} call)*" if parallel else ""
        return [
            f"opening: {opening}",
            f"calls: {before} call {more} {after}",
            f"call: {calls}",
            *rules,
        ]


HERMES = ToolFormat("<tool_call>", "</tool_call>")
LLAMA = ToolFormat("<|python_tag|>", bare=True, key="parameters")
MISTRAL = ToolFormat("[TOOL_CALLS]")
MISTRAL_NAMED = ToolFormat("[TOOL_CALLS]", separator="[ARGS]")


def detect_format(template: str) -> ToolFormat | None:
    if MISTRAL.opening in template:
        return MISTRAL_NAMED if MISTRAL_NAMED.separator in template else MISTRAL
    if HERMES.opening in template:
        # Some models write XML between the same tags.
        return None if "<function=" in template or "<arg_key>" in template else HERMES
    return LLAMA if "<|start_header_id|>" in template and "ipython" in template else None


class ToolParser:
    """Lets text through as it comes, and gives each call once it is whole.

    What looks like a call and is not one stays text. Whitespace next to a call is dropped.
    """

    def __init__(self, form: ToolFormat, names: Collection[str]) -> None:
        self._form, self._names = form, names
        self._held = ""
        self._plain = False
        self._after_call = self._spoke = False

    def push(self, text: str, *, last: bool = False) -> tuple[str, list[ToolCall]]:
        text, self._held = self._held + text, ""
        return self._whole_reply(text, last) if self._form.bare else self._tagged(text, last)

    def _whole_reply(self, text: str, last: bool) -> tuple[str, list[ToolCall]]:
        opening, bare = self._form.opening, text.lstrip()
        if self._plain or not (bare.startswith(("{", opening)) or opening.startswith(bare)):
            self._plain = True
            return text, []
        if not last:
            self._held = text
            return "", []
        calls = self._read(bare.removeprefix(opening))
        # With no tag to go by, only the name tells a call from an answer in JSON.
        known = calls and all(call.name in self._names for call in calls)
        return ("", calls) if known else (text, [])

    def _tagged(self, text: str, last: bool) -> tuple[str, list[ToolCall]]:
        form, content, calls = self._form, "", list[ToolCall]()
        while (start := text.find(form.opening)) >= 0:
            body = start + len(form.opening)
            end = self._closing_at(text, body)
            if end is None and not last:
                start = len(text[:start].rstrip())
                self._held = text[start:]
                return content + self._say(text[:start]), calls
            found = self._read(text[body:end])
            end = len(text) if end is None else end + len(form.closing)
            content += self._say(text[:start].rstrip() if found else text[:end])
            calls += found
            text, self._after_call = text[end:], bool(found)
        count = len(text) if last else settled(text, form.opening)
        self._held = text[count:]
        return content + self._say(text[:count]), calls

    def _say(self, text: str) -> str:
        if self._after_call and not text.strip():
            return ""
        # Between two stretches of text, the whitespace keeps the words apart.
        text = text.lstrip() if self._after_call and not self._spoke else text
        self._after_call, self._spoke = False, self._spoke or bool(text)
        return text

    def _closing_at(self, text: str, start: int) -> int | None:
        """The first closing tag that is not inside a JSON string."""
        closing = self._form.closing
        if not closing or text.find(closing, start) < 0:
            return None
        pattern = re.compile(rf'"(?:[^"\\\n]|\\.?)*+"?|{re.escape(closing)}')
        return next((m.start() for m in pattern.finditer(text, start) if m[0] == closing), None)

    def _read(self, text: str) -> list[ToolCall]:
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


def _call(value: object, needs_arguments: bool) -> ToolCall:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError
    arguments = value.get("arguments", value.get("parameters", None if needs_arguments else {}))
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        raise ValueError
    call = ToolCall(value["name"], json.dumps(arguments, ensure_ascii=False, allow_nan=False))
    "".join(call).encode()  # An escape may have spelled half of a surrogate pair.
    return call
