"""The thread that writes pages and states to disk. The engine's thread never waits for it."""

import functools
import logging
import os
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from weakref import WeakSet

from qspec_llm.backends.cpu.entries import CacheEntries
from qspec_llm.checkpoint.store.prefixes import EntryBuffer, PrefixFolder

log = logging.getLogger(__name__)

MAX_COPIED_BYTES = 256 << 20
"""Each pool keeps this much of what was evicted before it was written. More is not written."""
STALL_SECONDS = 10
"""A stop gives up on a disk, or on another process's lock, after this long with no progress."""


@dataclass(eq=False)
class PendingWrite:
    """Its entry is read where it lies, with no lock, since a cached entry never changes."""

    source: CacheEntries
    entry: int
    name: bytes
    used: int
    copied: "WeakSet[PendingWrite]"
    """These writes of its pool hold a copy."""
    done: bool = False
    _detached: bool = False
    _copy: EntryBuffer | None = None

    def detach(self) -> None:
        """Is called on the engine's thread, before the entry is given other contents."""
        if not self.done and len(self.copied) * self.source.size < MAX_COPIED_BYTES:
            with suppress(OSError):  # With no memory for a copy, the entry is left out.
                self._copy = EntryBuffer(self.source.size)
                self.source.copy_out(self.entry, self._copy.data)
                self.copied.add(self)
        self._detached = True

    def contents(self, buffer: EntryBuffer) -> EntryBuffer | None:
        self.source.copy_out(self.entry, buffer.data)
        # If it is still attached now, the entry did not change while it was read.
        return self._copy if self._detached else buffer


Order = PendingWrite | threading.Event | None
"""An event is set when its turn comes, and None ends the thread."""


class DiskWriter:
    def __init__(self, folder: PrefixFolder, limit: int) -> None:
        self.folder, self._limit = folder, limit
        self._queue = queue.SimpleQueue[Order]()
        self._thread: threading.Thread | None = None
        self._closed = self._warned = False
        self._finished, self._process = 0, 0

    def submit(self, write: PendingWrite) -> None:
        if self._closed:
            return
        if self._process != os.getpid():  # A forked child leaves the old queue to its parent.
            self._queue = queue.SimpleQueue()
            self._thread = threading.Thread(target=self._run, name="disk cache", daemon=True)
            self._thread.start()
            self._process = os.getpid()
        self._queue.put(write)

    def flush(self) -> None:
        """Returns once all that has been submitted is written, or cannot be."""
        # The garbage collector may close an engine on any thread, even this one.
        if self._process != os.getpid() or threading.current_thread() is self._thread:
            return
        self._queue.put(reached := threading.Event())
        finished = self._finished
        while not reached.wait(STALL_SECONDS):
            if finished == self._finished:
                log.warning("Not waiting for the disk cache in %s: it is stuck", self.folder.path)
                return
            finished = self._finished

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self.flush()
            self._process = 0
            self._queue.put(None)

    def _run(self) -> None:
        buffers = functools.cache(EntryBuffer)  # New memory would cost more than the writing.
        while self._serve(self._queue.get(), buffers):
            self._finished += 1

    def _serve(self, order: Order, buffers: Callable[[int], EntryBuffer]) -> bool:
        if isinstance(order, threading.Event):
            order.set()
        elif order is not None:
            self._write(order, buffers)
        return order is not None

    def _write(self, write: PendingWrite, buffers: Callable[[int], EntryBuffer]) -> None:
        try:
            is_there = self.folder.touch(write.name, write.source.size, write.used)
            if not is_there and (entry := write.contents(buffers(write.source.size))):
                self.folder.write(write.name, entry, write.used, self._limit)
        except (OSError, MemoryError) as error:
            if not self._warned:
                message = "The disk cache in %s is leaving entries out, which changes no answer: %s"
                log.warning(message, self.folder.path, error)
            self._warned = True
        finally:
            write.done = True
