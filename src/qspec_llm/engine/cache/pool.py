"""What the KV cache manager asks of each kind of memory that a sequence needs."""

from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import NamedTuple, Protocol

from qspec_llm.engine.cache.pages import PagePool
from qspec_llm.engine.sequence import Sequence


class PrefixHit(NamedTuple):
    """How much of a sequence the prefix cache holds, in pages."""

    pages: int
    """Every pool can start the sequence after this many."""
    matched: int
    """This many match an earlier text, though some pool may lack its part of them."""


class Claim(NamedTuple):
    """What a sequence needs from one pool in order to start."""

    hits: list[int]
    """These entries of the prefix cache will be shared."""
    new: int


class CachePool(Protocol):
    """All pools publish their entries under the same keys, those of `Sequence.page_key`."""

    entries: PagePool

    def servable(self, has: Callable[[int], bool], limit: int) -> Collection[int]:
        """Returns every number of pages, up to `limit`, after which it can start a sequence.

        `has` tells whether there is an entry under the key of one of the sequence's pages.
        """

    def awaits(self, sequence: Sequence, hit: PrefixHit, running: Iterable[Sequence]) -> bool:
        """Tells whether a running sequence is about to make the hit longer."""
        return False

    def needed(self, pages: int) -> range:
        """Lists the pages whose entries a sequence needs in order to start after so many."""

    def new_entries(self, sequence: Sequence, pages: int) -> int:
        """Counts the entries that it then needs beside those."""

    def claim(self, sequence: Sequence, pages: int) -> Claim:
        hits = [self.entries.cached(sequence.page_key(page)) for page in self.needed(pages)]
        return Claim(hits, self.new_entries(sequence, pages))

    def start(self, sequence: Sequence, claim: Claim, hit: PrefixHit) -> None:
        """Is called once `num_computed_tokens` is set and the claim's hits are shared."""

    def held(self, sequence: Sequence) -> list[int]: ...

    def grow(self, sequence: Sequence) -> bool:
        """Makes room for the sequence's next rows, and tells whether there was any."""
        return True

    def max_rows(self, sequence: Sequence) -> int:
        """Returns the most known tokens that the sequence's next pass may hold."""
        return sequence.pending

    def prepare(self, sequence: Sequence, count: int) -> None:
        """Is called before a pass runs `count` known tokens."""
        return

    def room_for_drafts(self, sequence: Sequence, wanted: int) -> int: ...

    def advance(self, sequence: Sequence, filled: range) -> None:
        """Is called once `num_computed_tokens` has moved, with the pages to publish."""

    def lasting(self, sequence: Sequence, filled: range) -> Iterable[int]:
        """Lists the filled pages whose entries, if it has any, are worth writing to disk."""
        return filled

    def lasting_at_end(self, sequence: Sequence) -> Iterable[int]:
        """Lists the pages whose entries become worth that only when the sequence stops."""
        return ()

    def release(self, sequence: Sequence) -> None: ...


def longest_prefix(
    pools: list[CachePool], has: Callable[[CachePool, int], bool], limit: int
) -> PrefixHit:
    """Finds the longest prefix that every pool can serve. The full pages come first.

    A pool that can serve one length cannot serve every shorter one: a window's earlier pages
    may be gone, and states are saved only here and there. So lengths are intersected.
    """
    lengths = set(pools[0].servable(partial(has, pools[0]), limit))
    matched = max(lengths)
    for pool in pools[1:]:
        lengths.intersection_update(pool.servable(partial(has, pool), matched))
    return PrefixHit(max(lengths), matched)
