"""The file of a checkpoint's second plane, which only the w8 precisions open."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from qspec_llm.checkpoint.files import file_in
from qspec_llm.checkpoint.native import format as layout
from qspec_llm.checkpoint.native.format import SECOND_PLANE, SECOND_PLANE_PARTIAL
from qspec_llm.checkpoint.native.reader import checking, read_description
from qspec_llm.checkpoint.tensors import LENGTH_BYTES, TensorFiles
from qspec_llm.core.assets import ModelAssets
from qspec_llm.core.errors import ModelError
from qspec_llm.core.matrix import Floats, Matrix
from qspec_llm.core.ngrams import RowReader, open_table

Codes = NDArray[np.uint8]
Shapes = Mapping[str, tuple[int, ...]]
FIRST_PLANE = "first_plane"
"""The key of the checkpoint's fingerprint, among the checksums in the file's metadata."""


def tensor_name(matrix: str, run: int) -> str:
    return f"{matrix}.{run}.second"


def plane_shapes(folder: Path) -> Shapes:
    """The tensors that the checkpoint's second plane has or will have: one for each 4-bit run."""
    with checking(folder, None):
        description = read_description(folder)
        first = TensorFiles((file_in(folder, n) for n in description["shards"]), checksummed=True)
        return {
            tensor_name(name, index): first.entry(f"{name}.{index}.codes").shape
            for name, entry in description["matrices"].items()
            for index, bits in enumerate(entry["bits"])
            if bits == 4
        }


class SecondPlane:
    def __init__(self, folder: Path, fingerprint: str) -> None:
        self._path = path = folder / SECOND_PLANE
        self._tensors = TensorFiles([path], checksummed=True)
        if self._tensors.metadata.get(FIRST_PLANE) != fingerprint:
            raise ModelError(f"{path} is damaged, or belongs to another checkpoint")

    def identity(self) -> str:
        """Hashes the checksums of its tensors."""
        return layout.text_checksum(json.dumps(self._tensors.metadata, sort_keys=True))

    def read(self, name: str, shape: tuple[int, ...]) -> Codes:
        codes = self._tensors.read(name, shape)
        if layout.tensor_checksum(codes) != self._tensors.metadata.get(name):
            raise ModelError(f"{self._path} is damaged: the checksum of {name} does not match")
        return codes


def find_fault(folder: Path) -> str | None:
    """What is wrong with the second plane, if anything. Reads all of it."""
    shapes = plane_shapes(folder)
    try:
        plane = SecondPlane(folder, read_description(folder)["fingerprint"])
        for name, shape in shapes.items():
            plane.read(name, shape)
    except ModelError as error:
        return str(error)
    return None


class BothPlanes:
    """A checkpoint's weights, with the second plane beside each run of 4 bits."""

    def __init__(
        self, first: ModelAssets, folder: Path, repair: Callable[[ModelError], None]
    ) -> None:
        """`repair` hears of a missing or damaged file. It supplies a whole one, or raises."""
        self._first, self._fingerprint = first.weights, first.identity()
        self._folder, self._repair = folder, repair
        try:
            self._plane = SecondPlane(folder, self._fingerprint)
        except ModelError as error:
            self._reopen(error)

    def identity(self) -> str:
        return self._plane.identity()

    def matrix(self, name: str, shape: tuple[int, int]) -> Matrix:
        matrix = self._first.matrix(name, shape)
        runs = list(matrix.runs)
        for index, run in enumerate(runs):
            if run.bits == 4:
                second = self._read(tensor_name(name, index), run.codes.shape)
                runs[index] = replace(run, second=second)
        return replace(matrix, runs=tuple(runs))

    def vector(self, name: str, length: int) -> Floats:
        return self._first.vector(name, length)

    def table(self, name: str, shape: tuple[int, int]) -> RowReader:
        return open_table(self._first, name, shape)

    def _read(self, name: str, shape: tuple[int, ...]) -> Codes:
        try:
            return self._plane.read(name, shape)
        except ModelError as error:
            self._reopen(error)
        return self._plane.read(name, shape)

    def _reopen(self, error: ModelError) -> None:
        self._repair(error)
        self._plane = SecondPlane(self._folder, self._fingerprint)


@contextmanager
def one_writer(folder: Path) -> Iterator[None]:
    """Waits for any other run that is making this checkpoint's second plane."""
    # Imported here to keep them out of the start-up of a model that is ready.
    from filelock import lock_descriptor

    from qspec_llm.checkpoint.native.staging import failure_to_write

    # Nothing is written to the description. NFS locks only a file that is open for writing.
    with failure_to_write(folder / SECOND_PLANE), (folder / layout.DESCRIPTION).open("ab") as file:
        lock_descriptor(file.fileno())
        yield


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """A path that becomes the second plane once it is safely on disk. Use it in `one_writer`."""
    from qspec_llm.checkpoint.native.staging import sync

    partial = folder / SECOND_PLANE_PARTIAL
    try:
        partial.unlink(missing_ok=True)  # A killed run may have left one.
        partial.touch((folder / layout.DESCRIPTION).stat().st_mode & 0o666, exist_ok=False)
        yield partial
        sync(partial)
        partial.replace(folder / SECOND_PLANE)
        sync(folder)
    finally:
        partial.unlink(missing_ok=True)


def write_second_plane(folder: Path, tensors: Iterable[tuple[str, Codes]]) -> None:
    """Holds one tensor at a time, which the safetensors library cannot do within one file."""
    shapes, places, end = plane_shapes(folder), {}, 0
    for name, shape in shapes.items():
        offsets = [end, end := end + math.prod(shape)]
        places[name] = {"dtype": "U8", "shape": shape, "data_offsets": offsets}
    # All checksums are equally long, so these keep room for the real ones.
    metadata = dict.fromkeys(shapes, layout.text_checksum(""))
    metadata[FIRST_PLANE] = read_description(folder)["fingerprint"]

    def header() -> bytes:
        text = json.dumps({"__metadata__": metadata, **places}).encode()
        text += b" " * (-len(text) % LENGTH_BYTES)
        return len(text).to_bytes(LENGTH_BYTES, "little") + text

    with replacing(folder) as path, path.open("wb") as file:
        file.write(header())
        for expected, (name, codes) in zip(shapes.items(), tensors, strict=True):
            assert (name, codes.shape) == expected
            metadata[name] = layout.tensor_checksum(codes)
            file.write(codes.data)
        file.seek(0)
        file.write(header())
