"""The pages of the layers that attend to the whole context."""

from collections.abc import Callable, Iterable

from qspec_llm.core.rows import PAGE_TOKENS, pages_for
from qspec_llm.engine.cache.pages import PagePool
from qspec_llm.engine.cache.pool import CachePool, Claim, PrefixHit
from qspec_llm.engine.sequence import Sequence


class FullPages(CachePool):
    def __init__(self, pages: int) -> None:
        self.entries = PagePool(pages)

    def servable(self, has: Callable[[int], bool], limit: int) -> range:
        pages = 0
        while pages < limit and has(pages):
            pages += 1
        return range(pages + 1)

    def awaits(self, sequence: Sequence, hit: PrefixHit, running: Iterable[Sequence]) -> bool:
        page = hit.matched
        return page < sequence.max_cached_pages and any(
            other.published <= page < len(other.tokens) // PAGE_TOKENS
            and other.page_key(page) == sequence.page_key(page)
            for other in running
        )

    def needed(self, pages: int) -> range:
        return range(pages)

    def new_entries(self, sequence: Sequence, pages: int) -> int:
        return pages_for(len(sequence.tokens)) - pages

    def start(self, sequence: Sequence, claim: Claim, hit: PrefixHit) -> None:
        sequence.pages = claim.hits

    def held(self, sequence: Sequence) -> list[int]:
        return sequence.pages

    def grow(self, sequence: Sequence) -> bool:
        return self.entries.extend(sequence.pages, pages_for(len(sequence.tokens)))

    def room_for_drafts(self, sequence: Sequence, wanted: int) -> int:
        return self.entries.lend(sequence.pages, len(sequence.tokens), wanted)

    def advance(self, sequence: Sequence, filled: range) -> None:
        self.entries.shorten(sequence.pages, pages_for(len(sequence.tokens)))
        for page in filled:
            self.entries.publish(sequence.pages[page], sequence.page_key(page))

    def release(self, sequence: Sequence) -> None:
        self.entries.release(sequence.pages)
        sequence.pages = []
