"""Weights that stay in their file's blocks until a back end takes them.

A `BlockLayout` says which bit of a block is which bit of each number in it. That one description
serves the native code that repacks blocks for the CPU, and the NumPy code here, which defines them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qspec_llm.core import machine
from qspec_llm.core.matrix import LazyRuns, Run, pack_nibbles, row_chunks

Bytes = NDArray[np.uint8]
Positions = NDArray[np.int32]
NO_BIT = -1
"""A bit at this position is zero."""
SIGNED_COLUMNS = 8
"""A number of `BlockLayout.signs` serves this many columns."""
SIGN = 8
"""What a sign adds to a 4-bit code."""
CHUNK_WEIGHTS = 1 << 20


@dataclass(frozen=True, eq=False)
class Field:
    """Numbers that every block holds."""

    positions: Positions
    """[numbers, bits], the lowest bit first. Bit `b` of a block's byte `i` is at `8 * i + b`."""
    flips: int = 0
    """These bits of each number are inverted."""

    @property
    def count(self) -> int:
        return int(self.positions.shape[0])

    @property
    def bits(self) -> int:
        return int(self.positions.shape[1])

    def read(self, blocks: Bytes) -> NDArray[Any]:
        """Returns [blocks, numbers], as unsigned integers of one byte or two."""
        if self._whole_bytes:
            data = blocks[:, self._whole_bytes]
        else:
            parts = (
                (blocks.take(source, axis=1) >> shift & mask) * np.uint8(1 << place)
                for source, shift, mask, place in self._moves
            )
            data = reduce(np.bitwise_or, parts)
        values = data.view(np.uint8 if self.bits <= 8 else "<u2")
        return values ^ self.flips if self.flips else values

    @cached_property
    def _whole_bytes(self) -> slice | None:
        """Where the numbers lie, if they can be read as they are."""
        first, size = int(self.positions[0, 0]), self.positions.size
        is_plain = np.array_equal(self.positions.ravel(), np.arange(first, first + size))
        if is_plain and not first % 8 and not self.bits % 8:
            return slice(first // 8, (first + size) // 8)
        return None

    @cached_property
    def _moves(self) -> list[tuple[Positions, Bytes, Bytes, int]]:
        """Bits that are neighbours in every byte of the result move together."""
        padding = ((0, 0), (0, -self.bits % 8))
        wanted = np.pad(self.positions, padding, constant_values=NO_BIT).reshape(-1, 8)
        present = wanted != NO_BIT
        follows = (wanted[:, 1:] == wanted[:, :-1] + 1) & (wanted[:, 1:] % 8 > 0)
        breaks = np.flatnonzero((present[:, 1:] & ~follows).any(axis=0)) + 1
        moves = []
        for start, end in zip((0, *breaks), (*breaks, 8), strict=True):
            mask = (1 << present[:, start:end].sum(axis=1)) - 1
            source, shift = divmod(wanted[:, start].clip(0), 8)
            if mask.any():
                moves.append((source, shift.astype(np.uint8), mask.astype(np.uint8), int(start)))
        return moves


@dataclass(frozen=True, eq=False)
class BlockLayout:
    """Most fields hold one block's part of the `Run` array that has their name."""

    weight_type: str
    """Its name in csrc/weight_types.h."""
    columns: int
    size: int
    """The bytes of one block."""
    codes: Field
    """With a codebook, each is the index of an entry."""
    scales: Field
    zero_points: Field | None = None
    steps: Field | None = None
    zero_point_steps: Field | None = None
    signs: Field | None = None
    """The top bits of eight 4-bit codes: one for all, one for each, or seven and their parity."""
    levels: tuple[int, ...] = ()
    codebook: Bytes | None = None
    """[entries, columns] gives the codes of neighbouring columns, without their signs."""
    scale_shift: int = 0
    """A scale is divided by two to this power."""
    from_zero: bool = False

    @property
    def group(self) -> int:
        return self.columns // (self.steps or self.scales).count

    @property
    def bits(self) -> int:
        """What a code takes in the unpacked `Run`."""
        return 4 if self.levels else self.codes.bits

    @property
    def held_bits(self) -> float:
        """What the CPU back end takes for a weight, with its share of everything else."""
        fields = (self.codes, self.scales, self.zero_points)
        total = sum(field.positions.size for field in fields if field)
        if self.signs:
            total += self.signs.count * (1 if self.signs.bits == 1 else SIGNED_COLUMNS)
        for steps in filter(None, (self.steps, self.zero_point_steps)):
            is_narrow = self.codebook is not None or (self.levels and steps.bits <= 4)
            total += steps.count * (4 if is_narrow else 8)
        return total / self.columns

    @cached_property
    def numbers(self) -> Positions:
        """The layout as `BlockLayout` in csrc/weights_blocks.cpp reads it."""
        parts: list[Any] = [(self.columns, self.size, self.scale_shift)]
        floats, steps = (self.scales, self.zero_points), (self.steps, self.zero_point_steps)
        for field in (self.codes, self.signs, *floats, *steps):
            parts += (
                [(field.count, field.bits, field.flips), field.positions] if field else [(0, 0, 0)]
            )
        return np.concatenate(parts, axis=None, dtype=np.int32)

    def unpack(self, rows: Bytes) -> dict[str, NDArray[Any]]:
        """Returns the arrays of a `Run`."""
        blocks = rows.reshape(-1, self.size)
        arrays = {"codes": self._codes(blocks), "scales": self.scales.read(blocks)}
        if self.scales.bits == 16:
            arrays["scales"] = arrays["scales"].view(np.float16)
        if self.scale_shift:  # A 16-bit float would lose bits of the smallest scales.
            arrays["scales"] = arrays["scales"].astype(np.float32) / (1 << self.scale_shift)
        kinds = {"zero_points": np.float16, "steps": np.int8, "zero_point_steps": np.int8}
        for name, kind in kinds.items():
            if field := getattr(self, name):
                arrays[name] = field.read(blocks).view(kind)
        return {name: array.reshape(len(rows), -1) for name, array in arrays.items()}

    def _codes(self, blocks: Bytes) -> Bytes:
        codes: Bytes = self.codes.read(blocks)
        if self.codebook is not None:
            codes = self.codebook.take(codes, axis=0).reshape(len(blocks), -1)
        if self.signs:
            signs = self.signs.read(blocks)
            if self.signs.bits == 1:
                signs *= 0xFF
            elif self.signs.bits < SIGNED_COLUMNS:
                signs |= np.bitwise_count(signs) << self.signs.bits
            codes |= np.unpackbits(signs, axis=1, bitorder="little") * SIGN
        return pack_nibbles(codes) if self.bits == 4 else codes


@dataclass(frozen=True, eq=False)
class Blocks(LazyRuns):
    """A matrix's only run. It is unpacked when it is first read as a sequence."""

    format: BlockLayout
    data: Bytes
    """[outputs, bytes]"""
    split: bool = False
    """As in a `Run`."""

    @property
    def weight_type(self) -> str:
        return "halves" if self.split else self.format.weight_type

    @property
    def outputs(self) -> int:
        return len(self.data)

    @property
    def columns(self) -> int:
        return int(self.data.shape[1]) // self.format.size * self.format.columns

    @property
    def layout(self) -> tuple[object, ...]:
        return self.format, self.columns, self.split

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {"data": self.data}

    def with_arrays(self, arrays: Mapping[str, Any]) -> "Blocks":
        return replace(self, **arrays)

    def half_scales(self) -> NDArray[np.float16]:
        """Returns [outputs, blocks] without unpacking the rest, if its scales have 16 bits."""
        numbers = self.format.scales.read(self.data.reshape(-1, self.format.size))
        return numbers.view(np.float16).reshape(self.outputs, -1)

    @cached_property
    def unpacked(self) -> Run:
        from concurrent.futures import ThreadPoolExecutor  # Most models start without it.

        form, spans = self.format, row_chunks((self.outputs, self.columns), CHUNK_WEIGHTS)
        with ThreadPoolExecutor(machine.usable_cores()) as pool:
            chunks = list(pool.map(form.unpack, (self.data[s.start : s.stop] for s in spans)))
        arrays: dict[str, Any] = {n: np.concatenate([c[n] for c in chunks]) for n in chunks[0]}
        return Run(
            form.bits, levels=form.levels, split=self.split, from_zero=form.from_zero, **arrays
        )
