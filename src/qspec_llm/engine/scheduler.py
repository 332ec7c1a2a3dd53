"""Continuous batching: first come, first served, and the youngest gives way."""

from collections import deque

from qspec_llm.core.rows import PAGE_TOKENS, pages_for
from qspec_llm.engine.pages import PagePool, page_key
from qspec_llm.engine.sequence import Sequence

MAX_SCORED_ROWS = 128
"""Each scored prompt row needs a whole row of logits, so a pass holds only so many."""


class Scheduler:
    def __init__(
        self, pool: PagePool, max_sequences: int, max_rows: int, prefix_caching: bool
    ) -> None:
        self.pool = pool
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.max_rows = max_rows
        self.preemptions = 0
        self.cached_tokens = 0
        self._max_sequences = max_sequences
        self._prefix_caching = prefix_caching

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self._release(sequence)

    def schedule(self) -> dict[Sequence, int]:
        """How many known tokens each sequence runs this round. Their pages are in place."""
        preemptions = self.preemptions
        for sequence in self.running:  # Preemption shortens the list from its end.
            while not self._grow(sequence, len(sequence.tokens)):
                if self._preempt_youngest() is sequence:
                    break
        counts: dict[Sequence, int] = {}
        rows, scored_rows = self.max_rows, MAX_SCORED_ROWS
        index = 0
        while rows and (
            index < len(self.running) or (preemptions == self.preemptions and self._admit())
        ):
            sequence = self.running[index]
            index += 1
            count = min(sequence.pending, rows)
            if sequence.unscored is not None:
                unneeded = sequence.unscored - sequence.verified
                count = min(count, unneeded + scored_rows)
                scored_rows -= max(0, count - unneeded)
            if count:
                counts[sequence] = count
                rows -= count
        return counts

    def room_for_drafts(self, sequence: Sequence, wanted: int) -> int:
        """Lends pages for as many drafts as fit. No sequence is preempted for a draft."""
        known = len(sequence.tokens)
        fitting = (len(sequence.pages) + self.pool.available) * PAGE_TOKENS - known
        room = min(wanted, fitting, sequence.max_length - known - 1)
        self._grow(sequence, known + room)
        return room

    def advance(self, sequence: Sequence, verified: int) -> None:
        """Moves the watermark, and takes back the pages that held only drafts."""
        sequence.verified = verified
        needed = pages_for(len(sequence.tokens))
        if len(sequence.pages) > needed:
            self.pool.release(sequence.pages[needed:])
            del sequence.pages[needed:]
        while self._prefix_caching and sequence.published < verified // PAGE_TOKENS:
            page = sequence.published
            self.pool.publish(sequence.pages[page], _key(sequence, page))
            sequence.published += 1

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= self._max_sequences:
            return False
        sequence, hits = self.waiting[0], list[int]()
        # Cached pages hold no logits, so a hit stops before the first position that needs them.
        limit = len(sequence.tokens) - 1 if sequence.unscored is None else sequence.unscored
        for index in range(limit // PAGE_TOKENS if self._prefix_caching else 0):
            page = self.pool.find(key := _key(sequence, index))
            if page is None:
                if any(_will_write(other, index, key) for other in self.running):
                    return False  # Waiting a round is cheaper than computing the prefix twice.
                break
            hits.append(page)
        needed = pages_for(len(sequence.tokens)) - sum(not self.pool.is_idle(p) for p in hits)
        if needed > self.pool.available:
            return False
        for page in hits:
            self.pool.share(page)
        sequence.pages, sequence.published = hits, len(hits)
        sequence.verified = len(hits) * PAGE_TOKENS
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.verified
            self.cached_tokens += sequence.verified
        self._grow(sequence, len(sequence.tokens))
        self.running.append(self.waiting.popleft())
        return True

    def _grow(self, sequence: Sequence, tokens: int) -> bool:
        missing = pages_for(tokens) - len(sequence.pages)
        if missing > self.pool.available:
            return False
        for _ in range(missing):
            sequence.pages.append(self.pool.take())
        return True

    def _preempt_youngest(self) -> Sequence:
        sequence = self.running.pop()
        self._release(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1
        return sequence

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages)
        sequence.pages, sequence.verified, sequence.published = [], 0, 0


def _key(sequence: Sequence, page: int) -> bytes:
    keys = sequence.page_keys
    for index in range(len(keys), page + 1):
        tokens = sequence.tokens[index * PAGE_TOKENS : (index + 1) * PAGE_TOKENS]
        keys.append(page_key(keys[-1] if keys else b"", tokens))
    return keys[page]


def _will_write(sequence: Sequence, page: int, key: bytes) -> bool:
    return sequence.published <= page < len(sequence.tokens) // PAGE_TOKENS and (
        _key(sequence, page) == key
    )
