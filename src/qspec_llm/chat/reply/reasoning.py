"""The tags that models write around their reasoning."""

from dataclasses import dataclass
from typing import ClassVar, Self

from qspec_llm.core.params import SamplingParams
from qspec_llm.text.grammar.lark import ANY_TEXT, literal
from qspec_llm.text.grammar.matcher import Grammars

TAGS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought", "<channel|>"),
    ("Here is my thought process:", "Here is my response:"),
)
ANSWER_TAGS = ("<response>", "</response>")
"""Granite puts these tags around the answer that follows its reasoning."""
ANSWER_ROOM = 256
"""Reasoning leaves a structured answer this many of its max_tokens, or half if that is less."""
SEAM_TOKENS = 6
"""Besides its tags, reasoning may take these to finish a character and for two line breaks."""


@dataclass(frozen=True)
class ReasoningFormat:
    """How the reply to one prompt may reason."""

    opening: str
    closing: str
    opened: bool
    """The template wrote the opening tag itself."""
    wrapper: tuple[str, str] | None = None
    """The model writes these tags around its answer."""
    may_reopen: ClassVar[bool] = False
    """Reasoning that has been closed can begin again, unless a grammar forbids it."""

    @classmethod
    def after(cls, tags: tuple[str, str], prompt: str) -> Self | None:
        """Returns the format of a reply to `prompt`, or None if that has closed its reasoning."""
        (opening, closing), prompt = tags, prompt.rstrip()
        return None if prompt.endswith(closing) else cls(opening, closing, prompt.endswith(opening))

    @classmethod
    def within(cls, tags: tuple[str, str], said: str) -> Self | None:
        """Returns the format of a reply that continues `said`, or None if its answer has begun."""
        opening, closing = tags
        reasoning = said.lstrip().startswith(opening) and closing not in said
        return cls(opening, closing, True) if reasoning else None

    @property
    def delays_answer(self) -> bool:
        """Says whether the reply's first token cannot be the answer's."""
        return self.opened

    def budget(self, asked: SamplingParams) -> int | None:
        """Returns how many tokens the reasoning may have, so that a structured answer follows."""
        answer, budget = asked.structured_outputs, asked.thinking_token_budget
        if not answer or asked.max_tokens is None or (budget is not None and not answer.choice):
            return budget
        if answer.choice:  # No text has more tokens than bytes.
            longest = max(len(text.encode()) for text in answer.choice)
            room = longest + len(self.opening) + len(self.closing) + SEAM_TOKENS
        else:
            room = min(ANSWER_ROOM, asked.max_tokens // 2)
        left = max(asked.max_tokens - room, 0)
        return left if budget is None else min(budget, left)

    def rules(self, grammars: Grammars) -> list[str]:
        """Defines `thinking`, which may come before a constrained answer."""
        rest, closing = r"thought /\n{1,2}/?", grammars.marker(self.closing)
        return [
            f"thinking: {rest if self.opened else f'({grammars.marker(self.opening)} {rest})?'}",
            f"thought{'[lazy]' if closing == literal(self.closing) else ''}: {ANY_TEXT} {closing}",
        ]
