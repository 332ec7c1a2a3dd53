"""The disk behind a model's pools. Entries go to it as they are published, and come back as such.

What is read from disk enters the prefix cache in memory, which then decides the hit as ever.
"""

import hashlib
import threading
import time
from collections.abc import Collection, Iterable
from weakref import WeakSet

from qspec_llm.backends.cpu.entries import CacheEntries
from qspec_llm.checkpoint.store.prefixes import FORMAT_VERSION, EntryBuffer
from qspec_llm.core.rows import PAGE_TOKENS
from qspec_llm.engine.cache.disk_writer import DiskWriter, PendingWrite
from qspec_llm.engine.cache.pages import PagePool
from qspec_llm.engine.cache.pool import CachePool, PrefixHit, longest_prefix
from qspec_llm.engine.sequence import Sequence

READERS = 4
"""Reading, hashing and copying let go of the GIL, and a disk is faster with several requests."""
PAGE_NANOSECONDS = 1000
"""Each page counts as used this much before the last, so that a prefix is evicted from its end."""


class DiskPool:
    """Pages are named by their place in a sequence, and a state by the page that it follows."""

    def __init__(
        self, writer: DiskWriter, entries: PagePool, source: CacheEntries, owner: str
    ) -> None:
        """`owner` holds the fingerprint of whatever decides the entries' bytes."""
        self._writer, self._entries, self._source = writer, entries, source
        scope = f"{FORMAT_VERSION} {source.layout} {owner}"
        self._scope = hashlib.blake2b(scope.encode(), digest_size=16).digest()
        self._copied = WeakSet[PendingWrite]()
        self._started: dict[Sequence, int] = {}

    def has(self, sequence: Sequence, page: int) -> bool:
        """Tells whether the entry is in memory or on disk. One of no bytes needs no file."""
        key = sequence.page_key(page)
        in_memory = self._entries.find(key) is not None
        return in_memory or not self._source.size or self._writer.folder.has(self._name(key))

    def room_needed(self, sequence: Sequence, pages: Iterable[int]) -> int:
        found = (self._entries.find(sequence.page_key(page)) for page in pages)
        return sum(entry is None or self._entries.is_idle(entry) for entry in found)

    def load(self, sequence: Sequence, pages: Iterable[int]) -> list[int]:
        """Brings entries into memory, which must have the room. Returns the pages that failed."""
        entries = self._entries
        held = {page: entries.find(sequence.page_key(page)) for page in pages}
        for entry in held.values():
            if entry is not None:
                entries.share(entry)
        missing = {page: entries.take() for page, entry in held.items() if entry is None}
        try:
            failed = self._read(sequence, list(missing.items())) if self._source.size else []
            for page in missing.keys() - failed:
                entries.publish(missing[page], sequence.page_key(page))
            return failed
        finally:
            entries.release([entry for entry in (held | missing).values() if entry is not None])

    def keep(self, sequence: Sequence, pages: Iterable[int]) -> None:
        """Has those of the entries that are in memory written, or marked as used if they are."""
        started, pending = self._started.setdefault(sequence, time.time_ns()), self._entries.pending
        for page in pages if self._source.size else ():
            if (entry := self._entries.find(key := sequence.page_key(page))) is None:
                continue
            used = started - page * PAGE_NANOSECONDS
            if entry in pending and not pending[entry].done:
                pending[entry].used = max(pending[entry].used, used)
            else:
                write = PendingWrite(self._source, entry, self._name(key), used, self._copied)
                pending[entry] = write
                self._writer.submit(write)

    def release(self, sequence: Sequence) -> None:
        self._started.pop(sequence, None)

    def _name(self, key: bytes) -> bytes:
        return hashlib.blake2b(self._scope + key, digest_size=16).digest()

    def _read(self, sequence: Sequence, wanted: list[tuple[int, int]]) -> list[int]:
        """Takes pages with the entries to fill, and returns the pages that failed."""
        failed = {page for page, _ in wanted}

        def read(part: list[tuple[int, int]]) -> None:
            buffer = EntryBuffer(self._source.size)
            for page, entry in part:
                if self._writer.folder.read(self._name(sequence.page_key(page)), buffer):
                    self._source.copy_in(entry, (page + 1) * PAGE_TOKENS, buffer.data)
                    failed.remove(page)

        # Neighbouring entries share memory pages, which two threads would both have to fault in.
        step = max(-(-len(wanted) // READERS), 1)
        parts = (wanted[at : at + step] for at in range(0, len(wanted), step))
        # An executor takes no work once the main thread has ended, though others may go on.
        readers = [threading.Thread(target=read, args=[part]) for part in parts]
        for reader in readers:
            reader.start()
        for reader in readers:
            reader.join()
        return sorted(failed)


class DiskPrefixes:
    """Does for all of a KV cache manager's pools what a `DiskPool` does for one."""

    def __init__(self, pools: dict[CachePool, DiskPool]) -> None:
        self._pools = pools

    def find_prefix(
        self, sequence: Sequence, failed: Collection[tuple[CachePool, int]] = ()
    ) -> PrefixHit:
        """Finds the longest prefix that memory and the disk can serve between them."""

        def has(pool: CachePool, page: int) -> bool:
            return (pool, page) not in failed and self._pools[pool].has(sequence, page)

        return longest_prefix(list(self._pools), has, sequence.max_cached_pages)

    def load(self, sequence: Sequence, pages: int) -> None:
        """Loads a prefix if the sequence could then start, or a shorter one if some is damaged."""
        failed: set[tuple[CachePool, int]] = set()
        while pages and self._fits(sequence, pages):
            lost = {
                (pool, page)
                for pool, disk in self._pools.items()
                for page in disk.load(sequence, pool.needed(pages))
            }
            failed |= lost
            pages = self.find_prefix(sequence, failed).pages if lost else 0

    def start(self, sequence: Sequence, pages: int) -> None:
        """A hit in memory is a use too, and puts back what the disk has lost since."""
        for pool, disk in self._pools.items():
            disk.keep(sequence, pool.needed(pages))

    def advance(self, sequence: Sequence, filled: range) -> None:
        for pool, disk in self._pools.items():
            disk.keep(sequence, pool.lasting(sequence, filled))

    def release(self, sequence: Sequence) -> None:
        """Is called before the pools release the sequence."""
        for pool, disk in self._pools.items():
            disk.keep(sequence, pool.lasting_at_end(sequence))
            disk.release(sequence)

    def _fits(self, sequence: Sequence, pages: int) -> bool:
        return all(
            disk.room_needed(sequence, pool.needed(pages)) + pool.new_entries(sequence, pages)
            <= pool.entries.available
            for pool, disk in self._pools.items()
        )
