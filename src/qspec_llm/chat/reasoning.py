"""Separates a model's reasoning from its answer, wherever the stream is cut."""

from dataclasses import dataclass
from typing import Self

from qspec_llm.text.grammar import Grammars

TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))


@dataclass(frozen=True)
class Thinking:
    """How the reply to one prompt may reason."""

    opening: str
    closing: str
    opened: bool
    """The template wrote the opening tag itself."""

    @classmethod
    def detect(cls, template: str, prompt: str) -> Self | None:
        """None if the model does not reason, or if the prompt has closed its reasoning."""
        prompt = prompt.rstrip()
        for opening, closing in TAGS:
            if (opening in template or closing in template) and not prompt.endswith(closing):
                return cls(opening, closing, prompt.endswith(opening))
        return None

    def rules(self, grammars: Grammars) -> list[str]:
        """Lark for `thinking`: what may come before a constrained answer."""
        rest = r"thought /\n{1,2}/?"
        return [
            f"thinking: {rest if self.opened else f'({grammars.marker(self.opening)} {rest})?'}",
            grammars.text_until("thought", self.closing),
        ]


def settled(text: str, tag: str) -> int:
    """How much of `text` cannot turn out to be `tag`, or the whitespace before it."""
    longest = range(min(len(tag) - 1, len(text)), 0, -1)
    begun = next((count for count in longest if text.endswith(tag[:count])), 0)
    return len(text[: len(text) - begun].rstrip())


class ReasoningParser:
    """Reasoning counts only at the start of a reply. Whitespace around the tags is dropped."""

    def __init__(self, thinking: Thinking) -> None:
        self._tags = thinking
        self._state = "start"
        self._held = ""
        self._trim = False

    def push(self, text: str, *, last: bool = False) -> tuple[str, str]:
        """The reasoning and the answer that this text settles."""
        tags, reasoning = self._tags, ""
        text, self._held = self._held + text, ""
        if self._state == "start":
            bare = text.lstrip()
            if bare.startswith(tags.opening):
                text, self._state, self._trim = bare[len(tags.opening) :], "inside", True
            elif tags.opening.startswith(bare) and not last:
                self._held = text
                return "", ""
            else:
                self._state, self._trim = "inside" if tags.opened else "answer", tags.opened
        if self._state == "inside":
            reasoning, closed, text = self._trimmed(text).partition(tags.closing)
            if not closed and not last:
                count = settled(reasoning, tags.closing)
                self._held = reasoning[count:]
                return reasoning[:count], ""
            self._state, self._trim = "answer", True
        return reasoning.rstrip(), self._trimmed(text)

    def _trimmed(self, text: str) -> str:
        if self._trim:
            text = text.lstrip()
            self._trim = not text
        return text
