"""Reads safetensors files one tensor at a time."""

import functools
import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from qspec_llm.checkpoint.open_file import OpenFile
from qspec_llm.checkpoint.unfinished import Extent, check_finished, check_rows
from qspec_llm.core.errors import ModelError
from qspec_llm.core.matrix import bfloat16

FLOATS = ("F16", "BF16", "F32")
KINDS = (*FLOATS, "U8", "U32", "I8", "I16", "I32", "I64")
LENGTH_BYTES = 8
"""A safetensors file starts with the length of its header, which is a multiple of this too."""
MAPPED_BYTES = 32 << 20
"""A smaller tensor is read into reused memory, which is as fast. A larger one needs new pages."""


@functools.cache
def numpy_type(kind: str) -> np.dtype[Any]:
    return bfloat16() if kind == "BF16" else np.dtype(f"<{kind[0].lower()}{int(kind[1:]) // 8}")


@dataclass(frozen=True)
class Entry:
    file: OpenFile
    dtype: str
    shape: tuple[int, ...]
    offset: int

    @property
    def path(self) -> Path:
        return self.file.path


@dataclass(frozen=True)
class Strided(Entry):
    """Every `step`-th row, from `first` on, of a tensor that has so many times its rows."""

    first: int
    step: int
    transposed: bool
    """The file has that tensor's columns as its rows."""
    adjacent: bool = False
    """Its rows are part `first` of `step` equal parts instead."""


class TensorFiles:
    """The library checks each header. No bytes stay resident once their array is gone."""

    _checksummed = False

    def __init__(self, paths: Iterable[Path], *, checksummed: bool = False) -> None:
        """`checksummed` is for QSpec's own files, whose reader checks every tensor.

        Those are only ever replaced whole, so they are safe to map.
        """
        self.paths, self._checksummed = list(paths), checksummed
        self.entries: dict[str, Entry] = {}
        self.metadata: dict[str, str] = {}
        for path in self.paths:
            entries, metadata = _header(OpenFile(path), checksummed)
            self.entries.update(entries)
            self.metadata.update(metadata)

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def entry(self, name: str, shape: tuple[int, ...] | None = None) -> Entry:
        if name not in self.entries:
            where = self.paths[0] if len(self.paths) == 1 else self.paths[0].parent
            raise ModelError(f"{where} has no tensor {name}")
        entry = self.entries[name]
        if shape is not None and entry.shape != shape:
            raise ModelError(
                f"{name} in {entry.path} has shape {entry.shape}, but the config implies {shape}"
            )
        return entry

    def typed(self, name: str, shape: tuple[int, ...], *dtypes: str) -> Entry:
        entry = self.entry(name, shape)
        if entry.dtype not in dtypes:
            raise ModelError(
                f"{name} in {entry.path} has type {entry.dtype}, not {' or '.join(dtypes)}"
            )
        return entry

    def read(
        self, name: str, shape: tuple[int, ...] | None = None, rows: range | None = None
    ) -> NDArray[Any]:
        entry = self.entry(name, shape)
        if entry.dtype not in KINDS:
            raise ModelError(f"{name} in {entry.path} has the unsupported type {entry.dtype}")
        if not isinstance(entry, Strided):
            return self._read(name, entry, rows)
        whole = (entry.shape[0] * entry.step, *entry.shape[1:])
        values = self._read(name, replace(entry, shape=whole[:: -1 if entry.transposed else 1]))
        values, first, step = values.T if entry.transposed else values, entry.first, entry.step
        own = np.split(values, step)[first] if entry.adjacent else values[first::step]
        return np.ascontiguousarray(own if rows is None else own[rows.start : rows.stop])

    def _read(self, name: str, entry: Entry, rows: range | None = None) -> NDArray[Any]:
        dtype, shape, offset = numpy_type(entry.dtype), entry.shape, entry.offset
        if rows is not None:
            shape = (len(rows), *shape[1:])
            offset += rows.start * math.prod(shape[1:]) * dtype.itemsize
        size = math.prod(shape) * dtype.itemsize
        fetch = entry.file.map if self._checksummed and size >= MAPPED_BYTES else entry.file.read
        data = fetch(offset, size)
        if size and len(shape) > 1 and not self._checksummed:
            check_rows(entry.file, offset, data, shape[-1] * dtype.itemsize)
        try:
            return data.view(dtype).reshape(shape)
        except ValueError:  # Too many dimensions, or a huge one beside a zero.
            raise ModelError(f"{name} in {entry.path} has a shape that no array can have") from None


def _header(file: OpenFile, checksummed: bool) -> tuple[dict[str, Entry], dict[str, str]]:
    path = file.path
    try:
        with safe_open(path, "np"):
            file.check_still_at_path()  # The library has checked the file that is read below.
    except SafetensorError as error:
        raise ModelError(f"{path} is cut short or is not a safetensors file ({error})") from None
    size = int.from_bytes(file.read(0, LENGTH_BYTES).tobytes(), "little")
    header = json.loads(file.read(LENGTH_BYTES, size).tobytes())
    metadata = header.pop("__metadata__", None) or {}
    if not all(isinstance(item, dict) and type(item["dtype"]) is str for item in header.values()):
        raise ModelError(f"{path} is not a safetensors file (its header has another form)")
    entries, extents = {}, []
    for name, item in header.items():
        start, end = (LENGTH_BYTES + size + offset for offset in item["data_offsets"])
        entries[name] = Entry(file, item["dtype"], tuple(item["shape"]), start)
        extents.append(Extent(start, end - start, name, len(item["shape"]) > 1))
    if not checksummed:
        check_finished(file, extents)
    return entries, metadata
