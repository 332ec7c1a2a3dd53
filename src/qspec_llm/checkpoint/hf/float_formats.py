"""Matrices of 8-bit and 4-bit floats with scales.

| Format                    | Floats        | Times                      | And                   |
| ------------------------- | ------------- | -------------------------- | --------------------- |
| FP8                       | weight        | weight_scale(_inv)         |                       |
| NVFP4, ModelOpt           | weight        | weight_scale, which is FP8 | * weight_scale_2      |
| NVFP4, compressed-tensors | weight_packed | weight_scale, which is FP8 | / weight_global_scale |

Making a matrix checks every shape and type against the headers, and `read` takes the values.
"""

import functools
import math

import numpy as np

from qspec_llm.checkpoint.foreign import FP4_LEVELS, exact_run, finite, in_chunks, rounded_run
from qspec_llm.checkpoint.tensors import FLOATS, Entry, TensorFiles
from qspec_llm.core.errors import ModelError
from qspec_llm.core.matrix import UNIT, Floats, Matrix, Run

FP8, NVFP4 = "FP8", "NVFP4"
E4M3, E8M0 = "F8_E4M3", "F8_E8M0"
NVFP4_GROUP = 16
NVFP4_SHIFT = 256
"""This factor moves from the groups' scales to the matrix's, which would leave inputs tiny.

A 16-bit float still holds every group's scale exactly.
"""
OTHER_ARITHMETIC = ("pre_quant_scale", "svdquant_lora_a", "weight_g_idx")
"""A matrix with one of these tensors is more than its floats times their scales."""
Block = tuple[int, int]


class Fp8Matrix:
    """No kernel multiplies 8-bit floats, so they are rounded to 8-bit codes."""

    kind = FP8

    def __init__(
        self, tensors: TensorFiles, name: str, shape: tuple[int, int], blocks: tuple[Block, ...]
    ) -> None:
        _refuse_other_arithmetic(tensors, name)
        self._tensors, self._name, self._shape = tensors, name, shape
        self._floats = tensors.typed(f"{name}.weight", shape, E4M3)
        # Despite its name, weight_scale_inv multiplies too.
        inverse = f"{name}.weight_scale_inv"
        self._scales = inverse if inverse in tensors else f"{name}.weight_scale"
        found = tensors.entry(self._scales)
        tensors.typed(self._scales, found.shape, *FLOATS, E8M0)
        fitting = [b for b in (shape, (1, shape[1]), *blocks) if found.shape in _grids(shape, b)]
        if not fitting:
            raise ModelError(
                f"{self._scales} in {found.path} has shape {found.shape}, which is not a scale for "
                f"the whole, each row or each block of a matrix of shape {shape}"
            )
        self._block = fitting[0]

    def read(self) -> Matrix:
        (outputs, inputs), (height, width) = self._shape, self._block
        scales = _read_floats(self._tensors, self._scales).reshape(-(-outputs // height), -1)
        columns = np.arange(inputs) // width

        def convert(rows: range) -> Run:
            values = _byte_floats(self._floats, rows)
            with np.errstate(all="ignore"):  # Rounding names a matrix that is not finite.
                values *= scales[np.array(rows) // height].take(columns, axis=1)
            return rounded_run(self._name, values)

        return Matrix((in_chunks(self._shape, convert),))


class Nvfp4Matrix:
    """Every weight keeps its value."""

    kind = NVFP4

    def __init__(self, tensors: TensorFiles, name: str, shape: tuple[int, int]) -> None:
        _refuse_other_arithmetic(tensors, name)
        self._tensors, self._name, self._shape = tensors, name, shape
        self._divides = f"{name}.weight_packed" in tensors
        parts = (
            ("weight_packed", "weight_global_scale")
            if self._divides
            else ("weight", "weight_scale_2")
        )
        self._floats, self._factor = (f"{name}.{part}" for part in parts)
        outputs, inputs = shape
        if inputs % UNIT:
            raise ModelError(f"{name} has a width of {inputs}, which is no multiple of {UNIT}")
        tensors.typed(self._floats, (outputs, inputs // 2), "U8")
        self._scales = tensors.typed(f"{name}.weight_scale", (outputs, inputs // NVFP4_GROUP), E4M3)
        tensors.typed(self._factor, (1,) * len(tensors.entry(self._factor).shape), *FLOATS)

    def read(self) -> Matrix:
        stored = _read_floats(self._tensors, self._factor).reshape(1)
        with np.errstate(all="ignore"):
            factor = finite(
                self._factor, NVFP4_SHIFT / stored if self._divides else NVFP4_SHIFT * stored
            )
        # The matrix's factor goes on its inputs, so that the groups' scales fit in 16 bits.
        # An embedding has no inputs, and an output head is read as one.
        is_table = self._name == "lm_head" or "embed_tokens" in self._name

        def convert(rows: range) -> Run:
            codes = self._tensors.read(self._floats, rows=rows)
            scales = _byte_floats(self._scales, rows) / np.float32(2 * NVFP4_SHIFT)
            scales = scales * factor if is_table else scales
            return exact_run(f"{self._name}.weight_scale", 4, codes, scales, levels=FP4_LEVELS)

        input_scale = None if is_table else np.repeat(factor, self._shape[1])
        return Matrix((in_chunks(self._shape, convert),), input_scale=input_scale)


def _refuse_other_arithmetic(tensors: TensorFiles, name: str) -> None:
    for part in (f"{name}.{ending}" for ending in OTHER_ARITHMETIC):
        if part in tensors:
            raise ModelError(
                f"{part} in {tensors.entry(part).path} is not supported; name plain FP8 or NVFP4 "
                "weights, or the unquantized model"
            )


def _grids(shape: tuple[int, int], block: Block) -> list[tuple[int, ...]]:
    """Returns the shapes in which writers store one scale for each block."""
    rows, columns = (-(-size // step) for size, step in zip(shape, block, strict=True))
    grids: list[tuple[int, ...]] = [(rows, columns), (rows, 1, columns, 1)]
    if columns == 1:
        grids.append((rows,))
    return [*grids, ()] if rows == columns == 1 else grids


def _read_floats(tensors: TensorFiles, name: str) -> Floats:
    entry = tensors.entry(name)
    if entry.dtype in FLOATS:
        return finite(name, tensors.read(name).astype(np.float32))
    data = entry.file.read(entry.offset, math.prod(entry.shape))
    return finite(name, _values_of(entry.dtype)[data])


def _byte_floats(entry: Entry, rows: range) -> Floats:
    width = entry.shape[1]
    data = entry.file.read(entry.offset + rows.start * width, len(rows) * width)
    return _values_of(entry.dtype)[data].reshape(-1, width)


@functools.cache
def _values_of(dtype: str) -> Floats:
    """Returns the value of each byte, since looking them up is faster than converting."""
    import ml_dtypes  # It is slow to load, and a model in the cache does without it.

    kind = ml_dtypes.float8_e4m3fn if dtype == E4M3 else ml_dtypes.float8_e8m0fnu
    values: Floats = np.arange(256, dtype=np.uint8).view(kind).astype(np.float32)
    return values
