"""The one linear format that every quantizer writes and every back end reads."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from qspec_llm.core.errors import ModelError

Floats = NDArray[np.float32]
UNIT = 32
"""Every width and group size is a multiple of this."""
FLOAT_TYPES = ("float16", "bfloat16", "float32")
PART_WEIGHTS = 1 << 27
"""The most in one part of a table that is too large to be held twice."""


def table_parts(name: str, shape: tuple[int, int]) -> dict[str, range]:
    """The name and the rows of each part."""
    rows, step = range(shape[0]), max(PART_WEIGHTS // shape[1], 1)
    return {f"{name}.{i}": rows[first : first + step] for i, first in enumerate(rows[::step])}


def bfloat16() -> np.dtype[Any]:
    import ml_dtypes  # It takes 0.6 s to load, and a quantized model does without it.

    kind: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return kind


def pack_nibbles(codes: NDArray[np.uint8]) -> NDArray[np.uint8]:
    return np.asarray(codes[:, 0::2] | codes[:, 1::2] << 4, np.uint8)


@dataclass(frozen=True, eq=False)
class Run:
    """Neighbouring columns in one format: `scale * (code - 2**(bits - 1)) + offset`, or floats."""

    bits: int
    """4 or 8; 16 stands for plain floats."""
    codes: NDArray[Any]
    """[outputs, columns]; at 4 bits two columns share a byte, the first in the low half."""
    scales: NDArray[Any] | None = None
    """[outputs, groups], float16 or float32."""
    offsets: NDArray[Any] | None = None

    def __post_init__(self) -> None:
        codes, scales, offsets = self.codes, self.scales, self.offsets
        if self.bits not in (4, 8, 16) or codes.ndim != 2 or not codes.size:
            raise ModelError(f"{self.bits}-bit weights of shape {codes.shape} are not a matrix")
        if self.bits == 16:
            if codes.dtype.name not in FLOAT_TYPES or scales is not None or offsets is not None:
                raise ModelError(f"plain weights must be floats with no scales, not {codes.dtype}")
        elif (
            codes.dtype != np.uint8
            or scales is None
            or scales.dtype not in (np.float16, np.float32)
            or scales.ndim != 2
            or len(scales) != len(codes)
            or not scales.size
            or self.columns % (UNIT * scales.shape[1])
        ):
            raise ModelError(f"codes of shape {codes.shape} do not match their scales")
        elif offsets is not None and (offsets.shape, offsets.dtype) != (scales.shape, scales.dtype):
            raise ModelError("offsets must have the shape and type of the scales")

    @property
    def columns(self) -> int:
        return int(self.codes.shape[1]) * (2 if self.bits == 4 else 1)

    @property
    def group(self) -> int:
        return self.columns // (1 if self.scales is None else int(self.scales.shape[1]))

    @property
    def block(self) -> int:
        """Columns that share an activation scale: few enough that integer sums cannot overflow."""
        return 32 if self.group % 64 else 64

    @property
    def layout(self) -> tuple[object, ...]:
        kind = self.codes.dtype if self.scales is None else self.scales.dtype
        return self.bits, self.columns, self.group, kind, self.offsets is None

    def arrays(self) -> dict[str, NDArray[Any]]:
        found = {"codes": self.codes, "scales": self.scales, "offsets": self.offsets}
        return {name: array for name, array in found.items() if array is not None}

    def take_rows(self, rows: Any) -> "Run":
        return Run(self.bits, **{name: array[rows] for name, array in self.arrays().items()})

    def signed_codes(self) -> NDArray[np.int8]:
        codes = self.codes
        if self.bits == 4:
            codes = np.stack([codes & 15, codes >> 4], axis=-1).reshape(len(codes), -1)
        return np.asarray(codes - np.uint8(1 << self.bits - 1)).view(np.int8)

    def dequantize(self) -> Floats:
        if self.scales is None:
            return self.codes.astype(np.float32)
        values: Floats = self.signed_codes().reshape(*self.scales.shape, -1).astype(np.float32)
        values *= self.scales[..., None].astype(np.float32)
        if self.offsets is not None:
            values += self.offsets[..., None].astype(np.float32)
        return values.reshape(len(values), -1)


@dataclass(frozen=True, eq=False)
class Matrix:
    """y = runs @ hadamard(x[permutation] * input_scale)."""

    runs: tuple[Run, ...]
    permutation: NDArray[np.int32] | None = None
    input_scale: Floats | None = None
    hadamard: int = 0
    """The block size of an orthonormal Walsh-Hadamard transform, or 0 for none."""

    def __post_init__(self) -> None:
        if len({len(run.codes) for run in self.runs}) != 1:
            raise ModelError("a matrix needs runs that all have the same number of rows")
        inputs, block, order = self.shape[1], self.hadamard, self.permutation
        if block and (block < UNIT or block & (block - 1) or inputs % block):
            raise ModelError(f"a Hadamard block of {block} does not suit {inputs} inputs")
        if self.input_scale is not None and self.input_scale.shape != (inputs,):
            raise ModelError(f"{inputs} inputs have scales of shape {self.input_scale.shape}")
        if order is not None and not np.array_equal(np.sort(order), np.arange(inputs)):
            raise ModelError(f"the permutation does not reorder {inputs} inputs")

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.runs[0].codes), sum(run.columns for run in self.runs)

    @property
    def transforms_input(self) -> bool:
        return bool(self.hadamard) or self.permutation is not None or self.input_scale is not None

    def stacks_with(self, other: "Matrix") -> bool:
        return (
            self.hadamard == other.hadamard
            and [run.layout for run in self.runs] == [run.layout for run in other.runs]
            and _same(self.permutation, other.permutation)
            and _same(self.input_scale, other.input_scale)
        )

    def take_rows(self, rows: Any) -> "Matrix":
        return replace(self, runs=tuple(run.take_rows(rows) for run in self.runs))

    def gain(self, norm: Floats | None) -> Floats:
        """What multiplies the permuted input: the norm's weight and the input scales."""
        gain = np.ones(self.shape[1], np.float32) if norm is None else norm
        if self.permutation is not None:
            gain = gain[self.permutation]
        return gain if self.input_scale is None else gain * self.input_scale

    def dequantize(self) -> Floats:
        """The plain matrix that acts on untransformed inputs."""
        weights = np.concatenate([run.dequantize() for run in self.runs], axis=1)
        if self.hadamard:
            weights = rotate(weights, self.hadamard)
        if self.input_scale is not None:
            weights *= self.input_scale
        return weights if self.permutation is None else weights[:, np.argsort(self.permutation)]


def _same(a: NDArray[Any] | None, b: NDArray[Any] | None) -> bool:
    return a is b if a is None or b is None else np.array_equal(a, b)


def stacked(matrices: Iterable[Matrix]) -> list[Matrix]:
    """Neighbours that share their format and their inputs become one matrix, for one product."""
    groups: list[list[Matrix]] = []
    for matrix in matrices:
        if not groups or not groups[-1][0].stacks_with(matrix):
            groups.append([])
        groups[-1].append(matrix)
    return list(map(_stack, groups))


def _stack(matrices: Sequence[Matrix]) -> Matrix:
    if len(matrices) == 1:
        return matrices[0]
    runs = []
    for parts in zip(*(matrix.runs for matrix in matrices), strict=True):
        arrays = {n: np.concatenate([p.arrays()[n] for p in parts]) for n in parts[0].arrays()}
        runs.append(Run(parts[0].bits, **arrays))
    return replace(matrices[0], runs=tuple(runs))


def butterflies(x: Floats, block: int) -> Floats:
    """The unnormalised Hadamard transform of each block, summed in the order that kernels use."""
    shape, half = x.shape, 1
    while half < block:
        a, b = np.moveaxis(x.reshape(-1, 2, half), 1, 0)
        x, half = np.stack([a + b, a - b], axis=1), 2 * half
    return x.reshape(shape)


def rotate(x: Floats, block: int) -> Floats:
    """The orthonormal transform, which is its own inverse, as a fast matrix product."""
    basis = butterflies(np.eye(block, dtype=np.float32), block) / np.float32(block**0.5)
    return (x.reshape(-1, block) @ basis).reshape(x.shape)


class Weights(Protocol):
    """A model's tensors, read when asked for. Each call returns the caller's own copy."""

    def matrix(self, name: str, shape: tuple[int, int]) -> Matrix: ...

    def vector(self, name: str, length: int) -> Floats: ...
