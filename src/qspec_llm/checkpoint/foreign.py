"""What the readers of other tools' files share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qspec_llm.core import machine
from qspec_llm.core.errors import ModelError
from qspec_llm.core.matrix import UNIT, Floats, Matrix, Run, Weights, block_for, rotate, row_chunks
from qspec_llm.core.ngrams import open_table
from qspec_llm.core.program import Program
from qspec_llm.core.rounding import round_to_nearest

CHUNK_WEIGHTS = 1 << 20
"""This many weights are converted at a time, so that a large head is never whole in floats."""
MAX_THREADS = 4
FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
"""Twice the value of each 4-bit float."""
LARGEST_FP4_EXPONENT = 252
"""With a larger one, the largest 4-bit float overflows 32 bits."""


class ForeignWeights(ABC):
    """Weights in a file that another tool wrote."""

    @abstractmethod
    def matrix(self, name: str, shape: tuple[int, int]) -> Matrix: ...

    @abstractmethod
    def vector(self, name: str, length: int) -> Floats: ...

    @abstractmethod
    def float_rows(self, name: str, shape: tuple[int, int], rows: range) -> NDArray[Any]:
        """Reads some rows of an unquantized matrix."""

    @abstractmethod
    def stored_type(self, name: str, shape: tuple[int, int]) -> str:
        """Checks a matrix against the headers, reading none of it, and names its type."""

    def check(self, program: Program) -> dict[str, str]:
        """Refuses files that do not hold the program's tensors. Returns each matrix's type."""
        types = {name: self.stored_type(name, shape) for name, shape in program.matrices().items()}
        for name, length in program.vectors().items():
            finite(name, self.vector(name, length))
        for table in program.ngram_tables:
            open_table(self, table.name, table.shape)
        return types


def read_chunks(
    weights: Weights, name: str, shape: tuple[int, int], chunks: Iterable[range]
) -> Iterator[NDArray[Any]]:
    """Rows of a table of floats. From a file, only they are read: a table can take gigabytes."""
    if isinstance(weights, ForeignWeights):
        return (weights.float_rows(name, shape, rows) for rows in chunks)
    table = weights.matrix(name, shape)
    return (table.take_rows(rows).dequantize() for rows in chunks)


def finite(name: str, values: NDArray[Any]) -> NDArray[Any]:
    with np.errstate(invalid="ignore"):
        # Unlike a test of each value, this needs no second array as large as the first.
        if not (np.isfinite(values.min()) and np.isfinite(values.max())):
            raise ModelError(f"{name} holds values that are not finite")
    return values


def exact_run(
    name: str,
    bits: int,
    codes: NDArray[np.uint8],
    scales: Floats,
    zero_points: Floats | None = None,
    levels: tuple[int, ...] = (),
) -> Run:
    """A run with the given values, in as few bytes as hold them all."""
    arrays = [scales] if zero_points is None or not zero_points.any() else [scales, zero_points]
    with np.errstate(over="ignore"):
        narrow = [finite(name, array).astype(np.float16) for array in arrays]
    first, *rest = narrow if all(map(np.array_equal, arrays, narrow)) else arrays
    return Run(bits, codes, first, rest[0] if rest else None, levels=levels)


def affine_run(
    name: str, bits: int, codes: NDArray[np.uint8], scales: NDArray[Any], biases: NDArray[Any]
) -> Run:
    """Makes a run whose weights are `scale * code + bias`."""
    scales, biases = scales.astype(np.float32), biases.astype(np.float32)
    if bits < 8:
        return replace(exact_run(name, bits, codes, scales, biases), from_zero=True)
    with np.errstate(all="ignore"):  # Kernels take 8-bit codes as signed.
        return exact_run(name, bits, codes, scales, 128 * scales + biases)


def fp4_run(name: str, codes: NDArray[np.uint8], exponents: NDArray[np.uint8]) -> Run:
    """MXFP4: each group of 4-bit floats is scaled by `2 ** (exponent - 127)`."""
    return Run(4, codes, finite_exponents(name, exponents), levels=FP4_LEVELS)


def finite_exponents(name: str, exponents: NDArray[np.uint8]) -> NDArray[np.uint8]:
    if exponents.max() > LARGEST_FP4_EXPONENT:
        raise ModelError(f"{name} holds values that are not finite")
    return exponents


def rounded_run(
    name: str, weights: NDArray[Any], bits: int = 8, group: int | None = None, hadamard: int = 0
) -> Run:
    width = weights.shape[1]
    if width % UNIT:
        raise ModelError(f"{name} has a width of {width}, which is no multiple of {UNIT}")
    values = finite(name, weights.astype(np.float32, copy=False))
    values = rotate(values, hadamard) if hadamard else values
    return round_to_nearest(values, bits, group or block_for(width))


def rounded_matrix(
    weights: Weights, name: str, shape: tuple[int, int], group: int | None = None
) -> Matrix:
    """Rounds floats to 8 bits, a few rows at a time."""

    def convert(rows: range) -> Run:
        (values,) = read_chunks(weights, name, shape, [rows])
        return rounded_run(name, values, 8, group)

    return Matrix((in_chunks(shape, convert),))


def in_chunks(shape: tuple[int, int], convert: Callable[[range], Run]) -> Run:
    """One run from chunks of a few rows each. Their scales may differ in type."""
    spans = row_chunks(shape, CHUNK_WEIGHTS)
    first = convert(spans[0])
    if len(spans) == 1:
        return first
    codes = np.empty((shape[0], first.codes.shape[1]), first.codes.dtype)

    def place(rows: range) -> dict[str, NDArray[Any]]:
        arrays = (convert(rows) if rows.start else first).arrays()
        codes[rows.start : rows.stop] = arrays.pop("codes")
        return arrays

    with ThreadPoolExecutor(min(machine.usable_cores(), MAX_THREADS)) as pool:
        chunks = list(pool.map(place, spans))
    # A chunk leaves out zero points that are all zero.
    if any("zero_points" in chunk for chunk in chunks):
        chunks = [{"zero_points": np.zeros_like(chunk["scales"])} | chunk for chunk in chunks]
    joined = {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}
    return first.with_arrays(joined | {"codes": codes})
