"""How a checkpoint stores an n-gram table: in parts, with each row whole in one place.

A row is its signed 8-bit codes, padded to whole words, then a 32-bit scale and a 32-bit checksum.
A part's own checksum cannot serve, since checking that would read the whole table.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qspec_llm.checkpoint.disk_table import DiskTable, TablePart
from qspec_llm.checkpoint.tensors import TensorFiles
from qspec_llm.core.errors import ModelError
from qspec_llm.core.matrix import Floats, row_chunks
from qspec_llm.core.ngrams import RowReader

PART_ROWS = 1 << 19
ROUNDED_TOGETHER = 1 << 18
"""So few weights stay in the processor's cache while they are rounded."""
LARGEST_CODE = 127
WORD_BYTES = 4
MIXER = 0x9E3779B1
"""Its odd multiples weigh a row's words, so that a change to any one word changes their sum."""


def stored_parts(
    name: str, shape: tuple[int, int], read: RowReader
) -> Iterator[tuple[str, NDArray[np.uint8]]]:
    for part, rows in _parts(name, shape).items():
        stored = np.zeros(len(rows), _row_type(shape[1]))
        for chunk in row_chunks((len(rows), shape[1]), ROUNDED_TOGETHER):
            numbers = rows.start + np.arange(chunk.start, chunk.stop)
            _round(read(numbers), numbers, stored[chunk.start : chunk.stop])
        yield part, stored.view(np.uint8).reshape(len(rows), -1)


def stored_table(
    tensors: TensorFiles, name: str, shape: tuple[int, int], advice: str | None
) -> DiskTable:
    kind, parts = _row_type(shape[1]), []
    for part, rows in _parts(name, shape).items():
        entry = tensors.typed(part, (len(rows), kind.itemsize), "U8")
        parts.append(TablePart(entry.file, entry.offset, len(rows)))

    def decode(data: NDArray[np.uint8], numbers: NDArray[np.int64]) -> Floats:
        rows = data.view(kind).ravel()
        if len(wrong := numbers[rows["checksum"] != _checksums(rows, numbers)]):
            raise ModelError(
                f"{parts[wrong[0] // PART_ROWS].file.path} is damaged: the checksum of row "
                f"{wrong[0]} of {name} does not match" + (f"; {advice}" if advice else "")
            )
        values: Floats = rows["codes"][:, : shape[1]] * rows["scale"][:, None]
        return values

    return DiskTable(name, parts, kind.itemsize, decode)


def stored_bytes(shape: tuple[int, int]) -> int:
    return shape[0] * _row_type(shape[1]).itemsize


def _parts(name: str, shape: tuple[int, int]) -> dict[str, range]:
    rows = range(shape[0])
    return {f"{name}.{i}.rows": rows[at : at + PART_ROWS] for i, at in enumerate(rows[::PART_ROWS])}


def _row_type(width: int) -> np.dtype[Any]:
    codes = ("codes", "i1", (width + -width % WORD_BYTES,))
    return np.dtype([codes, ("scale", "<f4"), ("checksum", "<u4")])


def _round(values: Floats, numbers: NDArray[np.int64], rows: NDArray[Any]) -> None:
    scales = np.maximum(np.abs(values).max(axis=1) / LARGEST_CODE, np.finfo(np.float32).tiny)
    rows["codes"][:, : values.shape[1]] = np.rint(values / scales[:, None])
    rows["scale"] = scales
    rows["checksum"] = _checksums(rows, numbers)


def _checksums(rows: NDArray[Any], numbers: NDArray[np.int64]) -> NDArray[np.uint32]:
    """A row's number counts too, so that neither zeros nor another row pass for it."""
    words = rows.view("<u4").reshape(len(rows), -1)[:, :-1]
    factors = np.arange(1, 2 * words.shape[1], 2, dtype=np.uint32) * np.uint32(MIXER)
    sums: NDArray[np.uint32] = (words * factors).sum(axis=1, dtype=np.uint32)
    return sums + (numbers + 1).astype(np.uint32)
