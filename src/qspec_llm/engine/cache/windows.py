"""The pages of the layers that have a sliding window. Those that it has passed are freed."""

from collections.abc import Callable

from qspec_llm.core.rows import FREED, PAGE_TOKENS, pages_for
from qspec_llm.engine.cache.pages import PagePool
from qspec_llm.engine.cache.pool import CachePool, Claim, PrefixHit
from qspec_llm.engine.sequence import Sequence

EDGE_PAGES = 1
"""A stretch of tokens that does not start with a page touches one page more."""


def rows_beside(window: int, pages: int) -> int:
    """Returns how many new tokens fit in so many pages, however long the sequence is."""
    return (pages - EDGE_PAGES) * PAGE_TOKENS - window


class WindowPages(CachePool):
    def __init__(self, pages: int, window: int, max_rows: int) -> None:
        self.entries, self._window = PagePool(pages), window
        fitting = rows_beside(window, pages)
        # Where none fit, no sequence is let in that is longer than the pool.
        self._chunk = min(max_rows, fitting) if fitting > 0 else max_rows

    def servable(self, has: Callable[[int], bool], limit: int) -> set[int]:
        lengths, unbroken_from = {0}, 0
        for page in range(limit):
            if not has(page):
                unbroken_from = page + 1
            elif unbroken_from <= self._first_needed((page + 1) * PAGE_TOKENS):
                lengths.add(page + 1)
        return lengths

    def needed(self, pages: int) -> range:
        return range(self._first_needed(pages * PAGE_TOKENS), pages)

    def new_entries(self, sequence: Sequence, pages: int) -> int:
        return pages_for(self._reach(sequence, pages * PAGE_TOKENS)) - pages

    def start(self, sequence: Sequence, claim: Claim, hit: PrefixHit) -> None:
        sequence.window_pages = [FREED] * (hit.pages - len(claim.hits)) + claim.hits

    def held(self, sequence: Sequence) -> list[int]:
        return [page for page in sequence.window_pages if page != FREED]

    def grow(self, sequence: Sequence) -> bool:
        pages = pages_for(self._reach(sequence, sequence.num_computed_tokens))
        return self.entries.extend(sequence.window_pages, pages)

    def max_rows(self, sequence: Sequence) -> int:
        return min(sequence.pending, self._chunk)

    def room_for_drafts(self, sequence: Sequence, wanted: int) -> int:
        return self.entries.lend(sequence.window_pages, len(sequence.tokens), wanted)

    def advance(self, sequence: Sequence, filled: range) -> None:
        pages = sequence.window_pages
        self.entries.shorten(pages, pages_for(len(sequence.tokens)))
        for page in filled:
            self.entries.publish(pages[page], sequence.page_key(page))
        first = end = self._first_needed(sequence.num_computed_tokens)
        while first and pages[first - 1] != FREED:
            first -= 1
        # Those that were published stay in the prefix cache, until their room is needed.
        self.entries.release(pages[first:end][::-1])
        pages[first:end] = [FREED] * (end - first)

    def release(self, sequence: Sequence) -> None:
        self.entries.release(self.held(sequence))
        sequence.window_pages = []

    def _first_needed(self, position: int) -> int:
        """Returns the page of the oldest token that the row at this position sees."""
        return max(position - self._window + 1, 0) // PAGE_TOKENS

    def _reach(self, sequence: Sequence, start: int) -> int:
        return min(len(sequence.tokens), start + self._chunk)
