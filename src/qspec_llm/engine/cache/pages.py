"""A pool of numbered pages with reference counts, and the prefix cache among them."""

import hashlib
from array import array
from collections import OrderedDict
from typing import TYPE_CHECKING

from qspec_llm.core.rows import PAGE_TOKENS, pages_for

if TYPE_CHECKING:
    from qspec_llm.engine.cache.disk_writer import PendingWrite


def page_key(parent: bytes, tokens: list[int]) -> bytes:
    """Stands for a page's tokens and all before them. A collision would change an answer."""
    return hashlib.blake2b(parent + array("i", tokens).tobytes(), digest_size=16).digest()


def salt_key(salt: str) -> bytes:
    """Returns the parent of a first page. It is hashed apart, so that no salt spells a prefix."""
    text = salt.encode(errors="surrogatepass")
    return hashlib.blake2b(text, digest_size=16, person=b"cache_salt").digest()


class PagePool:
    def __init__(self, size: int, most_idle: int | None = None) -> None:
        self.size, self._most_idle = size, most_idle or size
        self._users: dict[int, int] = {}
        self._free: list[int] = []
        self._untouched = 0
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # Cached and unused, oldest first.
        self.pending: dict[int, PendingWrite] = {}
        """These pages have been handed to the disk cache's thread, which may yet read them."""

    @property
    def in_use(self) -> int:
        return len(self._users)

    @property
    def available(self) -> int:
        return self.size - len(self._users)

    def take(self) -> int:
        # Pages that were used before come first, since untouched ones cost no memory yet.
        if self._free:
            page = self._free.pop()
        elif self._untouched < self.size:
            page = self._untouched
            self._untouched += 1
        else:
            self.withdraw(self._keys[next(iter(self._idle))])
            page = self._free.pop()
        if page in self.pending:
            self.pending.pop(page).detach()
        self._users[page] = 1
        return page

    def extend(self, pages: list[int], length: int) -> bool:
        """Takes pages until the list has `length`, or none if there are too few."""
        missing = length - len(pages)
        if missing > self.available:
            return False
        for _ in range(missing):
            pages.append(self.take())
        return True

    def lend(self, pages: list[int], known: int, wanted: int) -> int:
        """Takes pages for up to `wanted` tokens after `known` ones, and returns how many fit."""
        room = max(min(wanted, (len(pages) + self.available) * PAGE_TOKENS - known), 0)
        self.extend(pages, pages_for(known + room))
        return room

    def shorten(self, pages: list[int], length: int) -> None:
        if len(pages) > length:
            self.release(pages[length:])
            del pages[length:]

    def release(self, pages: list[int]) -> None:
        # Last page first, so that a prefix is evicted from its end.
        for page in reversed(pages):
            self._users[page] -= 1
            if self._users[page]:
                continue
            del self._users[page]
            if page in self._keys:
                self._idle[page] = None
            else:
                self._free.append(page)
        while len(self._idle) > self._most_idle:
            self.withdraw(self._keys[next(iter(self._idle))])

    def withdraw(self, key: bytes) -> None:
        """Takes a page out of the prefix cache, if it is there."""
        if (page := self._by_key.pop(key, None)) is None:
            return
        del self._keys[page]
        if page in self._idle:
            del self._idle[page]
            self._free.append(page)

    def reset_prefix_cache(self) -> None:
        self._free += sorted(self._idle, reverse=True)
        for table in (self._idle, self._keys, self._by_key):
            table.clear()

    def find(self, key: bytes) -> int | None:
        return self._by_key.get(key)

    def cached(self, key: bytes) -> int:
        """Returns a page that must be in the prefix cache."""
        return self._by_key[key]

    def touch(self, page: int) -> None:
        """Makes a cached page the last to be evicted."""
        if page in self._idle:
            self._idle.move_to_end(page)

    def users(self, page: int) -> int:
        return self._users.get(page, 0)

    def is_idle(self, page: int) -> bool:
        return page in self._idle

    def share(self, page: int) -> None:
        self._idle.pop(page, None)
        self._users[page] = self._users.get(page, 0) + 1

    def publish(self, page: int, key: bytes) -> None:
        """Offers a full page to later prompts."""
        if key not in self._by_key:
            self._by_key[key], self._keys[page] = page, key
