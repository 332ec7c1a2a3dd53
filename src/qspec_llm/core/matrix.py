"""The one linear format that every quantizer writes and every back end reads."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from qspec_llm.core.errors import ModelError

Floats = NDArray[np.float32]
UNIT = 32
"""Every width is a multiple of this, and so is every group but those of HALF_GROUP."""
HALF_GROUP = 16
"""Only 6-bit codes and small levels can have groups of this size."""
SMALL_LEVELS = range(-64, 64)
EXPONENT_BIAS = 128
ONLY_GROUP = {5: UNIT, 6: HALF_GROUP}
"""Codes of 5 and 6 bits exist to hold GGUF's, and have only its group sizes."""
STEPPED_COLUMNS = 256
SECOND_PLANE_STEPS = 8
"""So many steps make one of the first plane. With 16, what that clips would stay clipped."""
RUN_ARRAYS = ("codes", "scales", "zero_points", "steps", "zero_point_steps", "second")
STORED_NAMES = {"zero_points": "offsets"}
FLOAT_TYPES = ("float16", "bfloat16", "float32")
PART_WEIGHTS = 1 << 27
"""A table too large to be held twice is cut into parts of at most this many weights."""


def table_parts(name: str, shape: tuple[int, int]) -> dict[str, range]:
    """The name and the rows of each part."""
    return {f"{name}.{i}": rows for i, rows in enumerate(row_chunks(shape, PART_WEIGHTS))}


def row_chunks(shape: tuple[int, ...], weights: int) -> list[range]:
    """Cuts a matrix into ranges of rows that hold at most `weights` weights, or one row."""
    rows, step = range(shape[0]), max(weights // shape[-1], 1)
    return [rows[first : first + step] for first in rows[::step]]


def block_for(width: int) -> int:
    """The usual group, Hadamard block and activation block. More could overflow an integer sum."""
    return UNIT if width % (2 * UNIT) else 2 * UNIT


def bfloat16() -> np.dtype[Any]:
    import ml_dtypes  # It takes 0.6 s to load, and a quantized model does without it.

    kind: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return kind


def pack_nibbles(codes: NDArray[np.uint8]) -> NDArray[np.uint8]:
    return np.asarray(codes[:, 0::2] | codes[:, 1::2] << 4, np.uint8)


def unpack_nibbles(pairs: NDArray[np.uint8]) -> NDArray[np.uint8]:
    return np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(len(pairs), -1)


@dataclass(frozen=True, eq=False)
class Run:
    """Neighbouring columns in one format.

    A weight is `scale * (code - 2**(bits - 1)) + zero_point`, or a plain float.
    """

    bits: int
    """4, 5, 6 or 8; 16 stands for plain floats."""
    codes: NDArray[Any]
    """[outputs, columns]; at 4 bits two columns share a byte, the first in the low half."""
    scales: NDArray[Any] | None = None
    """[outputs, groups], float16 or float32. Levels may have uint8: `2**(scale - 128)`."""
    zero_points: NDArray[Any] | None = None
    """These are floats shaped as the scales, and are added after scaling."""
    steps: NDArray[np.int8] | None = None
    """[outputs, groups]. A group's scale is then its step times a scale of STEPPED_COLUMNS."""
    zero_point_steps: NDArray[np.int8] | None = None
    """A run with steps and zero points has steps for its zero points too."""
    second: NDArray[np.uint8] | None = None
    """A second plane of 4-bit codes, which adds `scale * (code - 8) / SECOND_PLANE_STEPS`."""
    levels: tuple[int, ...] = ()
    """The signed byte that each 4-bit code stands for, where they are not evenly spaced."""
    split: bool = False
    """Whether the halves of 8-bit codes are held as two planes, so that the high one can draft."""
    from_zero: bool = False
    """Codes count from zero, as they do with `zero_point_steps`. Only plain codes can."""

    def __post_init__(self) -> None:
        codes, scales, zero_points = self.codes, self.scales, self.zero_points
        if self.bits not in (4, 5, 6, 8, 16) or codes.ndim != 2 or not codes.size:
            raise ModelError(f"{self.bits}-bit weights of shape {codes.shape} are not a matrix")
        if self.bits == 16:
            if codes.dtype.name not in FLOAT_TYPES or len(self.arrays()) > 1:
                raise ModelError(f"plain weights must be floats with no scales, not {codes.dtype}")
        elif (
            codes.dtype != np.uint8
            or scales is None
            or not (scales.dtype in (np.float16, np.float32) or self.has_exponents)
            or not self._divides_rows(scales)
            or self.group != ONLY_GROUP.get(self.bits, self.group)
        ):
            raise ModelError(f"codes of shape {codes.shape} do not match their scales")
        elif zero_points is not None and (zero_points.shape, zero_points.dtype) != (
            scales.shape,
            scales.dtype,
        ):
            raise ModelError("zero points must have the shape and type of the scales")
        self._check_steps()
        self._check_planes()

    def _divides_rows(self, array: NDArray[Any]) -> bool:
        if array.ndim != 2 or len(array) != len(self.codes) or not array.size:
            return False
        if self.columns == HALF_GROUP * array.shape[1]:
            return self.weight_type in ("int6", "small_levels")
        return not self.columns % (UNIT * array.shape[1])

    def _check_steps(self) -> None:
        steps, others = self.steps, self.zero_point_steps
        if (others is not None) != (steps is not None and self.zero_points is not None):
            raise ModelError("zero points have steps exactly where the scales do")
        if steps is None:
            return
        assert self.scales is not None
        if (
            steps.dtype != np.int8
            or not self._divides_rows(steps)
            or self.scales.shape[1] * STEPPED_COLUMNS != self.columns
            or STEPPED_COLUMNS % self.group
            or (others is not None and (others.shape, others.dtype) != (steps.shape, steps.dtype))
        ):
            raise ModelError(f"codes of shape {self.codes.shape} do not match their steps")

    def _check_planes(self) -> None:
        second, plain = self.second, self.steps is None and not self.levels
        if self.levels and (self.bits != 4 or len(self.levels) != 16):
            raise ModelError("only 4-bit codes have levels, and they have 16")
        if self.has_exponents and not (self.levels and len(self.arrays()) == 2):
            raise ModelError("only plain levels can have exponents for scales")
        if self.counts_from_zero and (self.bits >= 8 or self.levels or second is not None):
            raise ModelError("only plain codes of fewer than 8 bits can count from zero")
        if self.split and not (self.bits == 8 and plain):
            raise ModelError("only plain 8-bit codes can be split into planes")
        if second is not None and not (
            self.bits == 4
            and plain
            and (second.shape, second.dtype) == (self.codes.shape, self.codes.dtype)
        ):
            raise ModelError("a second plane must have the shape and type of a plain first")

    @property
    def weight_type(self) -> str:
        """Its name in csrc/weight_types.h, which says how the CPU packs and multiplies it."""
        if self.has_planes:
            return "halves" if self.split else "planes"
        if self.levels:
            return "small_levels" if all(x in SMALL_LEVELS for x in self.levels) else "levels"
        return f"int{self.bits}" if self.bits < 16 else self.codes.dtype.name

    @property
    def outputs(self) -> int:
        return len(self.codes)

    @property
    def columns(self) -> int:
        return int(self.codes.shape[1]) * (2 if self.bits == 4 else 1)

    @property
    def group(self) -> int:
        by_group = self.scales if self.steps is None else self.steps
        return self.columns // (1 if by_group is None else int(by_group.shape[1]))

    @property
    def block(self) -> int:
        """Columns that share an activation scale."""
        return min(self.group, block_for(self.group))

    @property
    def counts_from_zero(self) -> bool:
        return self.from_zero or (self.zero_point_steps is not None and not self.levels)

    @property
    def has_exponents(self) -> bool:
        return self.scales is not None and self.scales.dtype == np.uint8

    @property
    def has_planes(self) -> bool:
        return self.split or self.second is not None

    @property
    def least_activation_bits(self) -> int:
        """Activations are never narrower than the weights that they meet."""
        return 4 if self.weight_type == "int4" else 8

    @property
    def layout(self) -> tuple[object, ...]:
        kinds = tuple((name, array.dtype) for name, array in self.arrays().items())
        return self.bits, self.columns, self.group, kinds, self.levels, self.split, self.from_zero

    def arrays(self) -> dict[str, NDArray[Any]]:
        found = {name: getattr(self, name) for name in RUN_ARRAYS}
        return {name: array for name, array in found.items() if array is not None}

    def stored_arrays(self) -> dict[str, NDArray[Any]]:
        """Returns its arrays under the names that files give them."""
        return {STORED_NAMES.get(name, name): array for name, array in self.arrays().items()}

    def with_arrays(self, arrays: Mapping[str, Any]) -> "Run":
        return replace(self, **arrays)

    def take_rows(self, rows: Any) -> "Run":
        return self.with_arrays({name: array[rows] for name, array in self.arrays().items()})

    def first_plane(self) -> "Run":
        """What a `w4` draft reads."""
        if not self.split:
            return replace(self, second=None)
        # A high half stands for the middle of the 16 codes that share it.
        scales = self.group_scales()
        zero_points = 8 * scales if self.zero_points is None else 8 * scales + self.zero_points
        return Run(4, pack_nibbles(self.codes >> 4), 16 * scales, zero_points)

    def signed_codes(self) -> NDArray[np.int8]:
        """What `group_scales` multiplies."""
        codes = unpack_nibbles(self.codes) if self.bits == 4 else self.codes
        if self.levels:
            return np.array(self.levels, np.int8)[codes]
        centre = 0 if self.counts_from_zero else 1 << self.bits - 1
        signed = np.asarray(codes - np.uint8(centre)).view(np.int8)
        if self.second is None:
            return signed
        return signed * SECOND_PLANE_STEPS + (unpack_nibbles(self.second).view(np.int8) - 8)

    def group_scales(self) -> Floats:
        assert self.scales is not None
        if self.has_exponents:
            return np.ldexp(np.float32(1), self.scales.astype(np.int32) - EXPONENT_BIAS)
        scales = _by_group(self.scales, self.steps)
        return scales if self.second is None else scales / np.float32(SECOND_PLANE_STEPS)

    def group_zero_points(self) -> Floats | None:
        return (
            None if self.zero_points is None else _by_group(self.zero_points, self.zero_point_steps)
        )

    def dequantize(self) -> Floats:
        if self.scales is None:
            return self.codes.astype(np.float32)
        scales = self.group_scales()
        values: Floats = self.signed_codes().reshape(*scales.shape, -1).astype(np.float32)
        values *= scales[..., None]
        if (zero_points := self.group_zero_points()) is not None:
            values += zero_points[..., None]
        return values.reshape(len(values), -1)


def _by_group(values: NDArray[Any], steps: NDArray[np.int8] | None) -> Floats:
    floats = values.astype(np.float32)
    if steps is None:
        return floats
    return np.repeat(floats, steps.shape[1] // values.shape[1], axis=1) * steps


class LazyRuns(Sequence[Run]):
    """One run in another form, which is unpacked only if it is read. The rest is as in a `Run`."""

    @property
    @abstractmethod
    def unpacked(self) -> Run: ...

    @property
    @abstractmethod
    def weight_type(self) -> str: ...

    @property
    @abstractmethod
    def outputs(self) -> int: ...

    @property
    @abstractmethod
    def columns(self) -> int: ...

    @property
    @abstractmethod
    def layout(self) -> tuple[object, ...]: ...

    @abstractmethod
    def arrays(self) -> dict[str, NDArray[Any]]: ...

    @abstractmethod
    def with_arrays(self, arrays: Mapping[str, Any]) -> "LazyRuns": ...

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: Any) -> Any:
        return (self.unpacked,)[index]


@dataclass(frozen=True, eq=False)
class Matrix:
    """y = runs @ hadamard(x[permutation] * input_scale)."""

    runs: Sequence[Run]
    permutation: NDArray[np.int32] | None = None
    input_scale: Floats | None = None
    hadamard: int = 0
    """The block size of an orthonormal Walsh-Hadamard transform, or 0 for none."""

    def __post_init__(self) -> None:
        if len({run.outputs for run in self.stored_runs}) != 1:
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
        return self.stored_runs[0].outputs, sum(run.columns for run in self.stored_runs)

    @property
    def stored_runs(self) -> Sequence[Run | LazyRuns]:
        """Its runs, with none unpacked."""
        return (self.runs,) if isinstance(self.runs, LazyRuns) else self.runs

    @property
    def transforms_input(self) -> bool:
        return bool(self.hadamard) or self.permutation is not None or self.input_scale is not None

    def stacks_with(self, other: "Matrix") -> bool:
        return (
            self.hadamard == other.hadamard
            and [r.layout for r in self.stored_runs] == [r.layout for r in other.stored_runs]
            and _same(self.permutation, other.permutation)
            and _same(self.input_scale, other.input_scale)
        )

    def take_rows(self, rows: Any) -> "Matrix":
        arrays = (run.arrays().items() for run in self.stored_runs)
        return self.with_arrays([{name: array[rows] for name, array in own} for own in arrays])

    def with_arrays(self, arrays: Sequence[Mapping[str, Any]]) -> "Matrix":
        """`arrays` has those of each of its `stored_runs`."""
        if isinstance(self.runs, LazyRuns):
            return replace(self, runs=self.runs.with_arrays(arrays[0]))
        return replace(self, runs=tuple(map(Run.with_arrays, self.runs, arrays)))

    def first_plane(self) -> "Matrix":
        if not any(run.has_planes for run in self.runs):
            return self
        return replace(self, runs=tuple(run.first_plane() for run in self.runs))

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
    arrays = [
        {
            name: np.concatenate([part.arrays()[name] for part in parts])
            for name in parts[0].arrays()
        }
        for parts in zip(*(matrix.stored_runs for matrix in matrices), strict=True)
    ]
    return matrices[0].with_arrays(arrays)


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
