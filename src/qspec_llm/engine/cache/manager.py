"""The KV cache manager: one model's pools, and the one place that decides a prefix hit.

A draft model has a manager of its own. It catches up by itself from its own hit, so it never
shortens the verifier's, takes its pages or causes a preemption.
"""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, NamedTuple

from qspec_llm.backends import Backend
from qspec_llm.core.options import EngineOptions
from qspec_llm.core.rows import PAGE_TOKENS
from qspec_llm.engine.cache.full import FullPages
from qspec_llm.engine.cache.pages import PagePool
from qspec_llm.engine.cache.pool import CachePool, Claim, PrefixHit, longest_prefix
from qspec_llm.engine.cache.size import CacheSize
from qspec_llm.engine.cache.states import StateSlots
from qspec_llm.engine.cache.windows import WindowPages
from qspec_llm.engine.sequence import Sequence

if TYPE_CHECKING:
    from qspec_llm.engine.cache.disk import DiskPrefixes


class Admission(NamedTuple):
    """What it takes to start a sequence. It holds until the pools next change."""

    hit: PrefixHit
    claims: list[Claim]


class KVCacheManager:
    def __init__(self, backend: Backend, size: CacheSize, options: EngineOptions) -> None:
        backend.allocate_cache(size.pages, size.window_pages, size.states or 1)
        self.size, self._prefix_caching = size, options.enable_prefix_caching
        self.pools: list[CachePool] = [FullPages(size.pages)]
        self.disk: DiskPrefixes | None = None
        self._counted = self.pools[0].entries
        if size.window_pages:
            windows = WindowPages(size.window_pages, size.window, options.max_num_batched_tokens)
            self.pools.append(windows)
            # Where every layer has a window, the full pages hold nothing but their keys.
            if backend.program.window_bytes_per_token == backend.program.kv_bytes_per_token:
                self._counted = windows.entries
        if size.states:
            self.pools.append(StateSlots(size.states, self._prefix_caching))

    @property
    def tokens(self) -> int:
        return self._counted.size * PAGE_TOKENS

    @property
    def tokens_in_use(self) -> int:
        return self._counted.in_use * PAGE_TOKENS

    def find_prefix(self, sequence: Sequence) -> PrefixHit:
        """Finds the longest prefix that every pool can serve from memory."""

        def has(pool: CachePool, page: int) -> bool:
            return pool.entries.find(sequence.page_key(page)) is not None

        limit = sequence.max_cached_pages if self._prefix_caching else 0
        return longest_prefix(self.pools, has, limit)

    def admission(self, sequence: Sequence, running: Collection[Sequence] = ()) -> Admission | None:
        """Returns None if a running sequence is computing its prefix, since waiting is cheaper."""
        hit = self.find_prefix(sequence)
        if self._prefix_caching and any(p.awaits(sequence, hit, running) for p in self.pools):
            return None
        return Admission(hit, [pool.claim(sequence, hit.pages) for pool in self.pools])

    def preemptions_for(self, admission: Admission, candidates: Collection[Sequence] = ()) -> int:
        """Counts the candidates, in order, that must be preempted. One more means too few."""
        return max(
            _holders_to_free(pool.entries, claim, map(pool.held, candidates))
            for pool, claim in zip(self.pools, admission.claims, strict=True)
        )

    def reserve(self, admission: Admission) -> None:
        """Keeps the hits from eviction, which preempting others could otherwise bring about."""
        for pool, claim in zip(self.pools, admission.claims, strict=True):
            for entry in claim.hits:
                pool.entries.share(entry)

    def start(self, sequence: Sequence, admission: Admission) -> bool:
        """Starts a sequence whose admission is reserved and has room, from disk if that has more.

        Returns False, with nothing reserved, if a damaged entry has cost it its room.
        """
        if self.disk:
            if (longer := self._with_disk(self.disk, sequence, admission)) is None:
                return False
            self.disk.start(sequence, (admission := longer).hit.pages)
        sequence.published = admission.hit.pages
        sequence.num_computed_tokens = admission.hit.pages * PAGE_TOKENS
        for pool, claim in zip(self.pools, admission.claims, strict=True):
            pool.start(sequence, claim, admission.hit)
        self.grow(sequence)
        return True

    def grow(self, sequence: Sequence) -> bool:
        return all(pool.grow(sequence) for pool in self.pools)

    def max_rows(self, sequence: Sequence) -> int:
        return min(pool.max_rows(sequence) for pool in self.pools)

    def prepare(self, sequence: Sequence, count: int) -> None:
        for pool in self.pools:
            pool.prepare(sequence, count)

    def room_for_drafts(self, sequence: Sequence, wanted: int) -> int:
        """Lends pages for as many drafts as fit. No sequence is preempted for a draft."""
        for pool in self.pools:
            wanted = pool.room_for_drafts(sequence, wanted)
        return wanted

    def advance(self, sequence: Sequence, num_computed_tokens: int) -> None:
        """Publishes the pages that are now full, and takes back those that held only drafts."""
        sequence.num_computed_tokens = num_computed_tokens
        full = num_computed_tokens // PAGE_TOKENS if self._prefix_caching else 0
        filled = range(sequence.published, full)
        sequence.published += len(filled)
        for pool in self.pools:
            pool.advance(sequence, filled)
        if self.disk and filled:
            self.disk.advance(sequence, filled)

    def can_rewind(self, sequence: Sequence, position: int) -> bool:
        """Tells whether `advance` may go back to this position, after a pass that ran beyond it.

        Published pages are shared, a window frees the pages behind it, and a state cannot go back.
        """
        if self.size.states or sequence.published * PAGE_TOKENS > position:
            return False
        return not self.size.window_pages or sequence.num_computed_tokens <= position

    def release(self, sequence: Sequence) -> None:
        if self.disk:
            self.disk.release(sequence)
        for pool in self.pools:
            pool.release(sequence)
        sequence.num_computed_tokens = sequence.published = 0

    def reset_prefix_cache(self) -> None:
        for pool in self.pools:
            pool.entries.reset_prefix_cache()

    def _with_disk(
        self, disk: "DiskPrefixes", sequence: Sequence, admission: Admission
    ) -> Admission | None:
        """Trades a reserved admission for one that also has what the disk holds.

        This waits for the start, since a sequence with no room asks for admission in every round.
        """
        found = disk.find_prefix(sequence)
        if found.pages > admission.hit.pages:
            for pool, claim in zip(self.pools, admission.claims, strict=True):
                pool.entries.release(claim.hits)
            disk.load(sequence, found.pages)
            if (longer := self.admission(sequence)) is None or self.preemptions_for(longer):
                return None
            self.reserve(admission := longer)
        # A state is worth saving where the prompt parts from one that only the disk remembers.
        return admission._replace(hit=PrefixHit(admission.hit.pages, found.matched))


def _holders_to_free(entries: PagePool, claim: Claim, holdings: Iterable[list[int]]) -> int:
    missing = claim.new + sum(map(entries.is_idle, claim.hits)) - entries.available
    count, wanted, released = 0, set(claim.hits), Counter[int]()
    for held in holdings:
        if missing <= 0:
            break
        count += 1
        for entry in held:
            released[entry] += 1
            if released[entry] == entries.users(entry) and entry not in wanted:
                missing -= 1
    return count if missing <= 0 else count + 1
