"""Reads scattered rows of a table that stays on disk."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qspec_llm.checkpoint.open_file import OpenFile
from qspec_llm.core import machine
from qspec_llm.core.errors import ModelError
from qspec_llm.core.matrix import Floats


class TablePart(NamedTuple):
    file: OpenFile
    offset: int
    rows: int


@dataclass(frozen=True)
class DiskTable:
    """It is a `RowReader`. Nothing is mapped, so what it has read is not the process's memory."""

    name: str
    parts: Sequence[TablePart]
    row_bytes: int
    decode: Callable[[NDArray[np.uint8], NDArray[np.int64]], NDArray[Any]]
    """Turns the bytes of the rows with these numbers into values."""

    def __call__(self, numbers: NDArray[np.int64]) -> Floats:
        wanted, places = np.unique(numbers, return_inverse=True)
        stretches = self._stretches(wanted)
        for file, offset, size in stretches:  # A disk serves many requests at once far sooner.
            machine.read_ahead(file.descriptor, offset, size)
        data = np.concatenate([file.read(offset, size) for file, offset, size in stretches])
        values = self.decode(data.reshape(len(wanted), -1), wanted).astype(np.float32, copy=False)
        if not np.isfinite(values).all():
            raise ModelError(f"{self.name} holds values that are not finite")
        return values[places]

    def _stretches(self, wanted: NDArray[np.int64]) -> list[tuple[OpenFile, int, int]]:
        """Returns the file, the offset and the size of each run of neighbouring rows."""
        firsts = np.cumsum([0, *(part.rows for part in self.parts)])
        owners = np.searchsorted(firsts, wanted, side="right") - 1
        # Adding the part's number breaks a run where a part ends.
        starts = np.flatnonzero(np.diff(wanted + owners, prepend=-2) != 1)
        skipped = (wanted - firsts[owners])[starts] * self.row_bytes
        sizes = np.diff(starts, append=len(wanted)) * self.row_bytes
        found = zip(owners[starts].tolist(), skipped.tolist(), sizes.tolist(), strict=True)
        return [(self.parts[i].file, self.parts[i].offset + skip, size) for i, skip, size in found]
