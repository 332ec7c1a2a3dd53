"""The folder of the prefix cache on disk, which several processes may use at once.

An entry is one file: a header, the bytes of a page or a state, and padding to a whole block. Its
mtime is when it was last used. A writer holds the lock of the file `usage`, which counts the
folder's bytes, and renames each entry into place once it is whole. Readers take no lock, and trust
only the checksum, so nothing needs to be synced.

Entries bypass the page cache. Filling it takes several times the processor's time of all the rest,
which the passes would lose, and would push the models' files out of it.

`qspec list` needs the folder's size, so this module does not load NumPy.
"""

import errno
import fcntl
import mmap
import os
import re
import shutil
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash

from qspec_llm.checkpoint.store.cache import PRIVATE, ModelCache
from qspec_llm.core.machine import bypass_page_cache
from qspec_llm.core.terminal import size_text

FORMAT_VERSION = 1
"""This goes up with any change to the names, the header, or the layout of a page or a state."""
MAGIC = b"QSPECKV\0"
HEADER = struct.Struct("<8sQQ16s16s8x")
"""It holds the magic, the version, the data's size, the entry's name and the data's XXH3-128."""
BLOCK_BYTES = 4096
FOLDER, USAGE, PARTIAL = "prefixes", "usage", "partial"
OWN_FILE = re.compile(rf"[0-9a-f]{{32}}\.kv|{PARTIAL}")
COUNT = struct.Struct("<Q")
KEPT_SHARE = 0.9
"""Eviction has to list the folder, so it goes down to this share of the limit at once."""
SPARE_BYTES, SPARE_SHARE = 10**9, 0.05
"""The cache leaves the lesser of these free on its disk, where a job's results may need them."""


def file_size(data_size: int) -> int:
    return -(-(HEADER.size + data_size) // BLOCK_BYTES) * BLOCK_BYTES


class EntryBuffer:
    """Holds an entry's file in aligned memory."""

    def __init__(self, data_size: int) -> None:
        self.whole = memoryview(mmap.mmap(-1, file_size(data_size), mmap.MAP_PRIVATE))
        self.data = self.whole[HEADER.size : HEADER.size + data_size]

    def header_for(self, name: bytes) -> bytes:
        checksum = xxhash.xxh3_128()
        checksum.update(self.data)  # This lets go of the GIL.
        return HEADER.pack(MAGIC, FORMAT_VERSION, len(self.data), name, checksum.digest())


class PrefixFolder:
    def __init__(self) -> None:
        self._cache = ModelCache()
        self._cache.folder = self._cache.folder.absolute()  # The program may change directory.
        self.path = self._cache.folder / FOLDER

    def create(self) -> None:
        """Entries decide answers and reveal prompts, so the folder must be ours alone."""
        if self._cache.private_folder(FOLDER).stat().st_uid != os.geteuid():
            raise PermissionError(errno.EACCES, "the folder belongs to another user")
        self.path.chmod(PRIVATE)

    def has(self, name: bytes) -> bool:
        return os.path.lexists(self._file(name))

    def read(self, name: bytes, entry: EntryBuffer) -> bool:
        """Fills `entry`, and tells whether it was sound. One that was not is removed."""
        size = len(entry.whole)
        with suppress(OSError), open(self._file(name), "rb", 0, opener=_open_entry) as file:
            found = os.fstat(file.fileno())
            is_ours = (found.st_size, found.st_uid) == (size, os.geteuid())
            is_whole = is_ours and file.readinto(entry.whole) == size
            if is_whole and entry.whole[: HEADER.size] == entry.header_for(name):
                return True
        with suppress(OSError):
            self._file(name).unlink()
        return False

    def touch(self, name: bytes, size: int, used: int) -> bool:
        """Records a use at this time in nanoseconds, and tells whether the entry is there."""
        with suppress(FileNotFoundError):
            if (path := self._file(name)).lstat().st_size == file_size(size):
                os.utime(path, ns=(used, used))
                return True
        return False

    def write(self, name: bytes, entry: EntryBuffer, used: int, limit: int) -> None:
        """Adds an entry, and evicts others to stay within `limit` bytes. It may raise OSError."""
        entry.whole[: HEADER.size], partial = entry.header_for(name), self.path / PARTIAL
        if not self.path.is_dir():
            self.create()
        with self._locked() as usage:
            self._make_room(usage, len(entry.whole), limit)
            try:
                with open(partial, "wb", buffering=0, opener=_open_entry) as file:
                    if file.write(entry.whole) < len(entry.whole):
                        raise OSError("the disk took only part of an entry")
                os.utime(partial, ns=(used, used))
                partial.replace(self._file(name))
            except FileNotFoundError:
                return  # The folder has just been cleared.
            except OSError:
                partial.unlink(missing_ok=True)
                raise

    def size_bytes(self) -> int:
        with suppress(PermissionError):  # The folder is another user's.
            return sum(size for _, size, _ in self._listing())
        return 0

    def clear(self) -> int:
        """Removes every entry, and returns their bytes. It waits for no lock."""
        listing = list(self._listing())
        for _, _, name in listing:
            (self.path / name).unlink(missing_ok=True)
        return sum(size for _, size, _ in listing)

    def _file(self, name: bytes) -> Path:
        return self.path / f"{name.hex()}.kv"

    @contextmanager
    def _locked(self) -> Iterator[int]:
        usage = _open_private(self.path / USAGE, os.O_RDWR | os.O_CREAT)
        try:
            fcntl.flock(usage, fcntl.LOCK_EX)
            yield usage
        finally:
            with suppress(OSError):  # Closing would not do, since a forked child shares the lock.
                fcntl.flock(usage, fcntl.LOCK_UN)
            os.close(usage)

    def _make_room(self, usage: int, size: int, limit: int) -> None:
        """Counts `size` more bytes before they are written, so a kill leaves the count too high.

        So does the removal of an entry. That only brings forward the next listing, which mends it.
        """
        stored = os.pread(usage, COUNT.size, 0)
        held = COUNT.unpack(stored)[0] if len(stored) == COUNT.size else limit
        if held + size > self._allowed(held, limit):
            listing = sorted((e for e in self._listing() if e[2] != PARTIAL), reverse=True)
            held = sum(length for _, length, _ in listing)
            allowed = self._allowed(held, limit)
            wanted = size if size <= allowed else 0
            while listing and held + wanted > KEPT_SHARE * allowed:
                _, length, name = listing.pop()
                (self.path / name).unlink(missing_ok=True)
                held -= length
            if not wanted:
                os.pwrite(usage, COUNT.pack(held), 0)
                too_large = f"an entry of {size_text(size)} is larger than disk_cache_gb"
                raise OSError(too_large if size > limit else "the disk is nearly full")
        os.pwrite(usage, COUNT.pack(held + size), 0)

    def _allowed(self, held: int, limit: int) -> float:
        disk = shutil.disk_usage(self.path)
        return min(limit, held + disk.free - min(SPARE_BYTES, SPARE_SHARE * disk.total))

    def _listing(self) -> Iterator[tuple[int, int, str]]:
        """Yields the time of last use, the size and the name of each of our files."""
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(self.path) as files:
            for file in files:
                if OWN_FILE.fullmatch(file.name) and not file.is_dir(follow_symlinks=False):
                    with suppress(FileNotFoundError):
                        found = file.stat(follow_symlinks=False)
                        yield found.st_mtime_ns, found.st_size, file.name


def _open_entry(path: str, flags: int) -> int:
    bypass_page_cache(descriptor := _open_private(path, flags))
    return descriptor


def _open_private(path: str | Path, flags: int) -> int:
    """A link is not followed, and a pipe is not waited for."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
