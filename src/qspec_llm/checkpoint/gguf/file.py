"""Reads the container of a GGUF file, believing no count or offset until it is checked.

The `gguf` package's reader trusts them, and takes seconds over a large vocabulary.
"""

import math
import mmap
import re
import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from qspec_llm.checkpoint.open_file import OpenFile
from qspec_llm.checkpoint.unfinished import Extent, check_finished, check_rows
from qspec_llm.core.errors import ModelError

MAGIC = b"GGUF"
SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
STRING, ARRAY = 8, 9
LENGTH = struct.Struct("<Q")
MAX_HEADER_BYTES = 128 << 20
MAX_ENTRIES = 1 << 16
"""A file may have this many tensors, and as many metadata fields."""
MAX_ITEMS = 1 << 22
"""All arrays together may be this long. The largest vocabularies need a quarter of it."""
PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")


@dataclass(frozen=True)
class Tensor:
    file: OpenFile
    kind: str
    shape: tuple[int, ...]
    """The outermost axis comes first, as in NumPy."""
    offset: int
    size: int

    def read(self, rows: range | None = None) -> NDArray[np.uint8]:
        """The stored bytes, or those of some rows as [rows, bytes]."""
        if rows is not None:
            return self.part(rows.start, len(rows)).read().reshape(len(rows), -1)
        data = self.file.read(self.offset, self.size)
        if self.size:
            check_rows(self.file, self.offset, data, self.size // math.prod(self.shape[:-1]))
        return data

    def part(self, first: int, count: int) -> "Tensor":
        """Returns a slice of the outermost axis."""
        step, shape = self.size // self.shape[0], (count, *self.shape[1:])
        return replace(self, shape=shape, offset=self.offset + first * step, size=count * step)


@dataclass(frozen=True)
class GgufFile:
    path: Path
    fields: dict[str, Any]
    tensors: dict[str, Tensor]

    def field(self, name: str, kind: type, default: Any = None) -> Any:
        value = self.fields.get(name, default)
        if type(value) is not kind:
            found = "is missing" if value is None else f"is {value!r:.60}, not a {kind.__name__}"
            raise ModelError(f"in {self.path}, {name} {found}")
        return value

    def tensor(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        if name not in self.tensors:
            raise ModelError(f"{self.path} has no tensor {name}")
        if shape is not None and self.tensors[name].shape != shape:
            self.refuse_shape(name, f"implies {shape}")
        return self.tensors[name]

    def refuse_shape(self, name: str, claim: str) -> NoReturn:
        tensor = self.tensors[name]
        raise ModelError(
            f"{name} in {tensor.file.path} has shape {tensor.shape}, but the metadata {claim}"
        )


def is_gguf(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix.lower() == ".gguf" or file.read(4) == MAGIC


def open_gguf(path: Path) -> GgufFile:
    """A whole file, or all the parts of the split one that `path` is among."""
    file = _open_part(path)
    if (count := file.field("split.count", int, 0)) <= 1:
        return file
    if not PART.search(path.name):
        raise ModelError(f"{path} is one of {count} parts, whose names must end in -0000N-of-0000M")
    parts = [
        _open_part(path.with_name(PART.sub(f"-{number:05}-of-{count:05}", path.name)))
        for number in range(1, count + 1)
    ]
    return GgufFile(path, parts[0].fields, {n: t for p in parts for n, t in p.tensors.items()})


def parts_of(path: Path) -> list[Path]:
    """The files beside `path` that its name makes parts of the same model, or else itself."""
    if not PART.search(path.name):
        return [path]
    return sorted(p for p in path.parent.iterdir() if same_model(p.name, path.name))


def same_model(first: str, second: str) -> bool:
    """Whether two names differ at most in the number of their part."""
    return PART.sub(r"-of-\2", first) == PART.sub(r"-of-\2", second)


def _open_part(path: Path) -> GgufFile:
    file = OpenFile(path)
    if file.read(0, min(len(MAGIC), file.size)).tobytes() != MAGIC:
        raise ModelError(f"{path} is not a GGUF file")
    with mmap.mmap(file.descriptor, 0, access=mmap.ACCESS_READ) as data:
        return _Header(file, data).parse()


class _Header:
    def __init__(self, file: OpenFile, data: mmap.mmap) -> None:
        self._file, self._path, self._data = file, file.path, data
        self._at, self._end = len(MAGIC), min(len(data), MAX_HEADER_BYTES)
        self._items_left = MAX_ITEMS

    def parse(self) -> GgufFile:
        if (version := self._scalar("I")) not in (2, 3):
            raise ModelError(
                f"{self._path} has GGUF version {version}; QSpec reads little-endian 2 and 3"
            )
        tensor_count, field_count = self._scalar("Q"), self._scalar("Q")
        if max(tensor_count, field_count) > MAX_ENTRIES:
            self._refuse(f"it claims {tensor_count} tensors and {field_count} fields")
        fields = {self._string(): self._value(self._scalar("I")) for _ in range(field_count)}
        listed = [self._tensor() for _ in range(tensor_count)]
        alignment = fields.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
            self._refuse(f"its alignment of {alignment!r:.40} is not a power of two")

        tensors = {}
        free = start = -(-self._at // alignment) * alignment
        for offset, name, kind, shape, size in sorted(listed):
            if name in tensors or offset % alignment or start + offset < free:
                self._refuse(f"{name!r:.80} is listed twice, misaligned or overlaps another tensor")
            if (free := start + offset + size) > len(self._data):
                self._refuse(f"{name!r:.80} ends at byte {free} of {len(self._data)}")
            tensors[name] = Tensor(self._file, kind, shape, start + offset, size)
        extents = (Extent(t.offset, t.size, n, len(t.shape) > 1) for n, t in tensors.items())
        check_finished(self._file, extents)
        return GgufFile(self._path, fields, tensors)

    def _tensor(self) -> tuple[int, str, str, tuple[int, ...], int]:
        name, rank = self._string(), self._scalar("I")
        if not 1 <= rank <= 4:
            self._refuse(f"{name!r:.80} claims {rank} dimensions")
        shape = tuple(reversed([self._scalar("Q") for _ in range(rank)]))
        number, offset = self._scalar("I"), self._scalar("Q")
        library = gguf_package()
        if number not in library.GGML_QUANT_SIZES:
            raise ModelError(f"{name!r:.80} in {self._path} has the unknown tensor type {number}")
        kind = library.GGMLQuantizationType(number).name
        weights, size = library.GGML_QUANT_SIZES[number]
        if 0 in shape or shape[-1] % weights:
            self._refuse(f"{name!r:.80} has shape {shape}, which {kind} cannot hold")
        return offset, name, kind, shape, math.prod(shape) // weights * size

    def _value(self, kind: int) -> Any:
        if kind == STRING:
            return self._string()
        if kind != ARRAY:
            return self._scalar(self._format(kind))
        kind, count = self._scalar("I"), self._scalar("Q")
        self._items_left -= count
        if self._items_left < 0:
            self._refuse(f"an array claims {count} items")
        if kind == STRING:
            return self._strings(count)
        layout = f"<{count}{self._format(kind)}"
        return list(struct.unpack(layout, self._take(struct.calcsize(layout))))

    def _format(self, kind: int) -> str:
        if kind not in SCALARS:
            self._refuse(f"a field has the unknown type {kind}")
        return SCALARS[kind]

    def _scalar(self, layout: str) -> Any:
        return struct.unpack(f"<{layout}", self._take(struct.calcsize(f"<{layout}")))[0]

    def _string(self) -> str:
        return self._strings(1)[0]

    def _strings(self, count: int) -> list[str]:
        """A vocabulary and its merges are hundreds of thousands, so this calls no other method."""
        data, at, end, length_at, strings = self._data, self._at, self._end, LENGTH.unpack_from, []
        for _ in range(count):
            start = at + LENGTH.size
            if start > end or (at := start + length_at(data, at)[0]) > end:
                self._refuse_overrun()
            strings.append(data[start:at].decode("utf-8", "replace"))
        self._at = at
        return strings

    def _take(self, size: int) -> bytes:
        start, self._at = self._at, self._at + size
        if self._at > self._end:
            self._refuse_overrun()
        return self._data[start : self._at]

    def _refuse_overrun(self) -> NoReturn:
        self._refuse(f"its header runs past byte {self._end}")

    def _refuse(self, cause: str) -> NoReturn:
        raise ModelError(f"{self._path} is cut short or damaged: {cause}")


def gguf_package() -> Any:
    try:
        import gguf
    except ImportError:
        raise ModelError("GGUF files need the gguf extra: pip install gguf") from None
    return gguf
