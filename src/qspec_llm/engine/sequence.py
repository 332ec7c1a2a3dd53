"""The state of one choice of one request."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from qspec_llm.core.rows import GREEDY, PAGE_TOKENS, PRECEDING_TOKENS, Constraint, Sampling, Segment
from qspec_llm.engine.cache.pages import page_key


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: list[int]
    """The prompt comes first, then the output."""
    prompt_length: int
    max_length: int
    sampling: Sampling = GREEDY
    end_tokens: frozenset[int] = frozenset()
    constraint: Constraint | None = None
    may_draft: bool = True
    group: Hashable = 0
    """The sequences of one group take one share of the engine between them."""
    cache_salt: bytes = b""
    """Is hashed into its first page's key, so that it shares pages only under the same salt."""
    continues_turn: bool = False
    """Is true for a prompt that ends in a tool's result."""
    unscored: int | None = None
    """This is the first position whose logits are still needed to score the prompt."""
    cached_tokens: int | None = None
    """The prefix cache held this many of its tokens when it first ran."""
    page_keys: list[bytes] = field(default_factory=list)

    num_computed_tokens: int = 0
    """The cache is right for this many positions. Drafts write beyond them, so need no rollback."""
    published: int = 0
    """This many leading pages have been offered to the prefix cache."""
    pages: list[int] = field(default_factory=list)
    window_pages: list[int] = field(default_factory=list)
    state: int = 0
    restore: int = -1
    saves: list[tuple[int, int]] = field(default_factory=list)
    """The last five fields are as in `Segment`."""

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.num_computed_tokens

    @property
    def max_cached_pages(self) -> int:
        """Cached pages hold no logits, so a hit stops before the first position that needs them."""
        return (len(self.tokens) - 1 if self.unscored is None else self.unscored) // PAGE_TOKENS

    def page_key(self, page: int) -> bytes:
        keys = self.page_keys
        for index in range(len(keys), page + 1):
            tokens = self.tokens[index * PAGE_TOKENS : (index + 1) * PAGE_TOKENS]
            keys.append(page_key(keys[-1] if keys else self.cache_salt, tokens))
        return keys[page]

    def mirror(self) -> "Sequence":
        """Returns the same text and settings with no pages, for another model's cache."""
        mirror = Sequence(self.tokens, self.prompt_length, self.max_length, self.sampling)
        mirror.constraint, mirror.continues_turn = self.constraint, self.continues_turn
        mirror.cache_salt, mirror.page_keys = self.cache_salt, self.page_keys
        return mirror

    def committing(self, segment: Segment, count: int) -> Segment:
        """Has a segment commit its first `count` rows to a recurrent state, and save it if due."""
        segment.committed, segment.saves = self.num_computed_tokens + count, self.saves
        return segment

    def segment(self, count: int, drafts: list[int], skip: int = 0) -> Segment:
        """Returns the next `count` known tokens and then `drafts`, less the first `skip` rows.

        The last known token and each draft get logits. None of these is committed to a
        recurrent state.
        """
        start, end = self.num_computed_tokens, self.num_computed_tokens + count
        before = min(start, PRECEDING_TOKENS)
        text = self.tokens[start - before : end] + drafts
        tokens = text[before + skip :]
        segment = Segment(tokens, start + skip, self.pages, 0, self.sampling)
        segment.preceding = text[: before + skip]
        segment.window_pages, segment.state = self.window_pages, self.state
        segment.committed = min(segment.start, end - 1)
        if not skip:
            segment.restore = self.restore
        if end == len(self.tokens):
            segment.outputs = min(1 + len(drafts), len(tokens))
            if self.sampling.has_penalties:
                segment.history = self.tokens + drafts
            if self.constraint is not None:
                segment.masks = self.constraint.masks(drafts)[-segment.outputs :]
        if self.unscored is not None:
            segment.targets = self.tokens[self.unscored + 1 : end + 1]
            segment.outputs += len(segment.targets)
        return segment
