"""Reads safetensors files one tensor at a time."""

import functools
import json
import math
import mmap
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from qspec_llm.core.errors import ModelError
from qspec_llm.core.matrix import bfloat16

FLOATS = ("F16", "BF16", "F32")
KINDS = (*FLOATS, "U8", "U32", "I8", "I16", "I32", "I64")
MAPPED_BYTES = 32 << 20
"""A smaller tensor is read into reused memory, which is as fast. A larger one needs new pages."""


@functools.cache
def numpy_type(kind: str) -> np.dtype[Any]:
    return bfloat16() if kind == "BF16" else np.dtype(f"<{kind[0].lower()}{int(kind[1:]) // 8}")


@dataclass(frozen=True)
class Entry:
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int


class TensorFiles:
    """The library checks each header. No bytes stay resident once their array is gone."""

    _may_map = False

    def __init__(self, paths: Iterable[Path], *, may_map: bool = False) -> None:
        """`may_map` is for files that are only ever replaced whole, never written in place."""
        self.paths, self._may_map = list(paths), may_map
        self.entries: dict[str, Entry] = {}
        self.metadata: dict[str, str] = {}
        for path in self.paths:
            entries, metadata = _header(path)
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
        dtype, shape, offset = numpy_type(entry.dtype), entry.shape, entry.offset
        if rows is not None:
            shape = (len(rows), *shape[1:])
            offset += rows.start * math.prod(shape[1:]) * dtype.itemsize
        size = math.prod(shape) * dtype.itemsize
        fetch = _map_bytes if self._may_map and size >= MAPPED_BYTES else read_bytes
        data = fetch(entry.path, offset, size)
        try:
            return data.view(dtype).reshape(shape)
        except ValueError:  # Too many dimensions, or a huge one beside a zero.
            raise ModelError(f"{name} in {entry.path} has a shape that no array can have") from None


def read_bytes(path: Path, offset: int, size: int) -> NDArray[np.uint8]:
    data = np.empty(size, np.uint8)
    with path.open("rb") as file:
        file.seek(offset)
        if file.readinto(data.data) < size:
            raise ModelError(f"{path} was cut short while it was being read")
    return data


def _map_bytes(path: Path, offset: int, size: int) -> NDArray[np.uint8]:
    """Writing to the array leaves the file as it is."""
    before = offset % mmap.ALLOCATIONGRANULARITY
    try:
        with path.open("rb") as file:
            pages = mmap.mmap(
                file.fileno(), before + size, access=mmap.ACCESS_COPY, offset=offset - before
            )
    except (OSError, ValueError):  # Some file systems cannot map. Reading reports a short file.
        return read_bytes(path, offset, size)
    return np.frombuffer(pages, np.uint8, size, before)


def _header(path: Path) -> tuple[dict[str, Entry], dict[str, str]]:
    if not path.is_file():
        raise ModelError(f"{path} is missing")
    try:
        with safe_open(path, "np"):
            pass
    except SafetensorError as error:
        raise ModelError(f"{path} is cut short or is not a safetensors file ({error})") from None
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
    metadata = header.pop("__metadata__", None) or {}
    if not all(isinstance(item, dict) and type(item["dtype"]) is str for item in header.values()):
        raise ModelError(f"{path} is not a safetensors file (its header has another form)")
    entries = {
        name: Entry(path, item["dtype"], tuple(item["shape"]), 8 + size + item["data_offsets"][0])
        for name, item in header.items()
    }
    return entries, metadata
