"""A draft head's KV cache, which may have gaps.

A head needs the model's hidden states to fill its cache, and a prefix hit gives none. Rather than
shorten the hit, it takes the pages of the prefix that it still has, and attends past the others.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from qspec_llm.backends import Backend
from qspec_llm.core.rows import PAGE_TOKENS, Segment, pages_for
from qspec_llm.engine.cache.pages import PagePool
from qspec_llm.engine.sequence import Sequence

if TYPE_CHECKING:
    from qspec_llm.engine.cache.disk import DiskPool

UNREAD = 0
"""A gap needs some valid page number, though attention never reads it."""
DRAFT_PAGES = 2
"""What is read from disk leaves this many pages for the drafts that follow the known tokens."""


@dataclass(slots=True)
class _PageTable:
    pages: list[int] = field(default_factory=list)
    gaps: set[int] = field(default_factory=set)
    computed: int = 0
    """The head has written or skipped this many positions."""


class HeadCache:
    def __init__(self, backend: Backend, pages: int, prefix_caching: bool) -> None:
        backend.allocate_cache(pages)
        self.entries, self._prefix_caching = PagePool(pages), prefix_caching
        self._page_lists = backend.program.page_lists
        self._tables: dict[Sequence, _PageTable] = {}
        self.disk: DiskPool | None = None

    def computed(self, sequence: Sequence) -> int:
        return self._tables[sequence].computed if sequence in self._tables else 0

    def skip_to(self, sequence: Sequence, position: int) -> None:
        """Goes on from a page's first position, with what the prefix cache has before it."""
        table = self._tables.setdefault(sequence, _PageTable())
        self.entries.shorten(table.pages, table.computed // PAGE_TOKENS)
        skipped = range(len(table.pages), position // PAGE_TOKENS)
        if self.disk:
            self._load(self.disk, sequence, skipped)
        for index in skipped:
            page = self.entries.find(sequence.page_key(index))
            if page is None:
                table.gaps.add(index)
            else:
                self.entries.share(page)
            table.pages.append(UNREAD if page is None else page)
        table.computed = position

    def place(self, sequence: Sequence, segment: Segment) -> bool:
        """Gives a segment the head's pages. Tells whether there was room for its rows."""
        table = self._tables[sequence]
        if not self.entries.extend(table.pages, pages_for(segment.end)):
            return False
        segment.pages, segment.window_pages = table.pages, ()
        if table.gaps:
            segment.tail = max(table.gaps) + 1
            held = np.array([i for i in range(segment.tail) if i not in table.gaps], np.int32)
            segment.blocks = np.tile(held, (*self._page_lists, 1)) if len(held) else None
        return True

    def advance(self, sequence: Sequence, computed: int) -> None:
        """Records that known tokens are written up to here, and publishes the full pages."""
        table = self._tables[sequence]
        full = computed // PAGE_TOKENS if self._prefix_caching else 0
        filled = range(table.computed // PAGE_TOKENS, full)
        for index in filled:
            self.entries.publish(table.pages[index], sequence.page_key(index))
        if self.disk and filled:
            self.disk.keep(sequence, filled)
        table.computed = computed

    def release(self, sequence: Sequence) -> None:
        if self.disk:
            self.disk.release(sequence)
        if (table := self._tables.pop(sequence, None)) is not None:
            self.entries.release([p for i, p in enumerate(table.pages) if i not in table.gaps])

    def _load(self, disk: "DiskPool", sequence: Sequence, pages: range) -> None:
        """Reads those of the pages that the disk has, if the rest of the sequence still fits."""
        found = [page for page in pages if disk.has(sequence, page)]
        rest = pages_for(len(sequence.tokens)) - pages.stop + DRAFT_PAGES
        if disk.room_needed(sequence, found) + rest <= self.entries.available:
            disk.load(sequence, found)
        disk.keep(sequence, found)
