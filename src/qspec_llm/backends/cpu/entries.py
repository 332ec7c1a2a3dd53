"""A model's cached pages and saved states as bytes, whichever layers it has."""

from enum import IntFlag

import numpy as np

from qspec_llm.backends.cpu.backend import CpuBackend


class EntryKind(IntFlag):
    """These are the values of `EntryKind` in csrc/model.h."""

    FULL_PAGE = 1
    WINDOW_PAGE = 2
    STATE = 4


class CacheEntries:
    """All that one page or slot number holds of the given kinds. Any thread may use it."""

    def __init__(self, backend: CpuBackend, kinds: EntryKind) -> None:
        self._model, self._kinds = backend.model, int(kinds)
        self.size = self._model.entry_bytes(self._kinds)
        # Pages are laid out alike by all kernel sets, but a state follows the vector's width.
        self.layout = f"{self._kinds} {self.size} {backend.isa if EntryKind.STATE in kinds else ''}"

    def copy_out(self, entry: int, buffer: memoryview) -> None:
        self._model.export_entry(self._kinds, entry, np.asarray(buffer))

    def copy_in(self, entry: int, end: int, buffer: memoryview) -> None:
        """`end` is the position after the entry's last token. No pass may be running."""
        self._model.import_entry(self._kinds, entry, end, np.asarray(buffer))
