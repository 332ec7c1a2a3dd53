"""Where each GGUF type keeps its numbers. These types keep every value; the rest go to 8 bits."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qspec_llm.checkpoint.foreign import FP4_LEVELS, finite_exponents
from qspec_llm.checkpoint.gguf.file import Tensor, gguf_package
from qspec_llm.checkpoint.tensors import FLOATS, numpy_type
from qspec_llm.core.blocks import NO_BIT, SIGN, BlockLayout, Blocks, Field, Positions
from qspec_llm.core.errors import ModelError
from qspec_llm.core.matrix import STEPPED_COLUMNS, UNIT, Floats

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
HALF_SIGN, HALF_EXPONENT = 0x8000, 0x7C00
"""These are the bits of a 16-bit float. It is not finite if all of its exponent's are set."""
IQ1_SHIFT = 3
"""An IQ1 weight is -1, 0 or 1, plus or less an eighth. Its levels count eighths."""


def _packed(start: int, count: int, bits: int) -> Positions:
    """Numbers that follow one another from a byte on."""
    return 8 * start + np.arange(count * bits, dtype=np.int32).reshape(count, bits)


def _dealt(start: int, count: int, bits: int, width: int) -> Positions:
    """Numbers that take the lowest bits of `width` bytes, then the next bits, and so on."""
    by_byte = _packed(start, count, bits).reshape(-1, width, 8 // bits, bits)
    return by_byte.swapaxes(1, 2).reshape(count, bits)


def _joined(*parts: Positions) -> Field:
    """The first part has each number's lowest bits."""
    return Field(np.hstack(parts))


def _half(start: int, flips: int = 0) -> Field:
    return Field(_packed(start, 1, 16), flips)


FIRST_HALF = _half(0)


def _less_32(low: Positions, high: Positions) -> Field:
    """Makes signed bytes of 6-bit numbers that count from -32."""
    return Field(np.hstack([low, high[:, [0, 1, 1, 1]]]), 0b11100000)


def _odd(steps: Positions) -> Field:
    """Each number `n` stands for `2 * n + 1`."""
    return Field(np.pad(steps, ((0, 0), (1, 0)), constant_values=NO_BIT), 1)


def _small(
    kind: str, size: int, codes: Field, scales: Field = FIRST_HALF, **rest: Any
) -> BlockLayout:
    return BlockLayout(kind, UNIT, size, codes, scales, **rest)


def _large(
    kind: str, size: int, codes: Field, scales: Field = FIRST_HALF, **rest: Any
) -> BlockLayout:
    return BlockLayout(kind, STEPPED_COLUMNS, size, codes, scales, **rest)


def _nibbles(start: int) -> Field:
    return Field(_dealt(start, 32, 4, 16))


def _five_bits(start: int) -> Field:
    return _joined(_dealt(start + 4, 32, 4, 16), _packed(start, 32, 1))


def _with_minimums(kind: str, size: int, codes: Field) -> BlockLayout:
    # Eight 6-bit steps and eight minimums: the last four of each keep their top bits in the first.
    first, second, rest = _packed(4, 12, 8).reshape(3, 4, 8)
    steps, minimums = (
        Field(np.vstack([whole[:, :6], np.hstack([low, whole[:, 6:]])]))
        for whole, low in ((first, rest[:, :4]), (second, rest[:, 4:]))
    )
    zero_points = {"zero_points": _half(2, HALF_SIGN), "zero_point_steps": minimums}
    return _large(kind, size, codes, steps=steps, from_zero=True, **zero_points)


def _q2_k() -> BlockLayout:
    both = _packed(0, 16, 8)
    return _large(
        "Q2_K",
        84,
        Field(_dealt(16, 256, 2, 32)),
        scales=_half(80),
        zero_points=_half(82, HALF_SIGN),
        steps=Field(both[:, :4]),
        zero_point_steps=Field(both[:, 4:]),
        levels=(0, 1, 2, 3) * 4,
    )


def _q3_k() -> BlockLayout:
    return _large(
        "Q3_K",
        110,
        Field(_dealt(32, 256, 2, 32)),
        scales=_half(108),
        steps=_less_32(_dealt(96, 16, 4, 8), _dealt(104, 16, 2, 4)),
        signs=Field(_dealt(0, 256, 1, 32).reshape(32, 8)),
        levels=(-4, -3, -2, -1) * 2 + (0, 1, 2, 3) * 2,
    )


def _indexed(
    kind: str, size: int, indices: Field, signs: Positions, steps: Positions, scale_shift: int
) -> BlockLayout:
    """`layout_of` adds the codebook and its levels."""
    layout = _large(kind, size, indices, signs=Field(signs), steps=_odd(steps))
    return replace(layout, scale_shift=scale_shift)


def _iq1_s() -> BlockLayout:
    words = _packed(34, 8, 16)
    indices = _joined(_packed(2, 32, 8), words[:, :12].reshape(32, 3))
    signs = words[:, 15:].repeat(4, axis=0)
    return _indexed("IQ1_S", 50, indices, signs, words[:, 12:15], IQ1_SHIFT)


def _iq1_m() -> BlockLayout:
    nibbles, words = _packed(32, 32, 4), _packed(48, 4, 16)
    indices, steps = _joined(_packed(0, 32, 8), nibbles[:, :3]), words[:, :12].reshape(16, 3)
    layout = _indexed("IQ1_M", 56, indices, nibbles[:, 3:], steps, IQ1_SHIFT)
    return replace(layout, scales=Field(words[:, 12:].reshape(1, 16)))


def _iq2_xxs() -> BlockLayout:
    indices, signs, steps = np.hsplit(_packed(2, 8, 64), [32, 60])
    return _indexed("IQ2_XXS", 66, Field(indices.reshape(32, 8)), signs.reshape(32, 7), steps, 3)


def _iq2_xs() -> BlockLayout:
    indices, signs = np.hsplit(_packed(2, 32, 16), [9])
    return _indexed("IQ2_XS", 74, Field(indices), signs, _packed(66, 16, 4), 3)


def _iq2_s() -> BlockLayout:
    indices = _joined(_packed(2, 32, 8), _packed(66, 32, 2))
    return _indexed("IQ2_S", 82, indices, _packed(34, 32, 8), _packed(74, 16, 4), 3)


def _iq3_xxs() -> BlockLayout:
    signs, steps = np.hsplit(_packed(66, 8, 32), [28])
    return _indexed("IQ3_XXS", 98, Field(_packed(2, 64, 8)), signs.reshape(32, 7), steps, 2)


def _iq3_s() -> BlockLayout:
    indices = _joined(_packed(2, 64, 8), _packed(66, 64, 1))
    return _indexed("IQ3_S", 110, indices, _packed(74, 32, 8), _packed(106, 8, 4), 0)


EXACT = {
    "Q4_0": _small("int4", 18, _nibbles(2)),
    "Q4_1": _small("int4", 20, _nibbles(4), zero_points=_half(2), from_zero=True),
    "Q5_0": _small("int5", 22, _five_bits(2)),
    "Q5_1": _small("int5", 24, _five_bits(4), zero_points=_half(2), from_zero=True),
    "Q8_0": _small("int8", 34, Field(_packed(2, 32, 8), 0b10000000)),
    "Q2_K": _q2_k(),
    "Q3_K": _q3_k(),
    "Q4_K": _with_minimums("int4", 144, Field(_dealt(16, 256, 4, 32))),
    "Q5_K": _with_minimums("int5", 176, _joined(_dealt(48, 256, 4, 32), _dealt(16, 256, 1, 32))),
    "Q6_K": _large(
        "int6",
        210,
        _joined(_dealt(0, 256, 4, 64), _dealt(128, 256, 2, 32)),
        scales=_half(208),
        steps=Field(_packed(192, 16, 8)),
    ),
    "IQ1_S": _iq1_s(),
    "IQ1_M": _iq1_m(),
    "IQ2_XXS": _iq2_xxs(),
    "IQ2_XS": _iq2_xs(),
    "IQ2_S": _iq2_s(),
    "IQ3_XXS": _iq3_xxs(),
    "IQ3_S": _iq3_s(),
    "IQ4_NL": _small("levels", 18, _nibbles(2), levels=IQ4_LEVELS),
    "IQ4_XS": _large(
        "levels",
        136,
        Field(_dealt(8, 256, 4, 16)),
        steps=_less_32(_packed(4, 8, 4), _packed(2, 8, 2)),
        levels=IQ4_LEVELS,
    ),
    "MXFP4": _small(
        "small_levels", 17, _nibbles(1), scales=Field(_packed(0, 1, 8)), levels=FP4_LEVELS
    ),
}


@functools.cache
def layout_of(kind: str) -> BlockLayout:
    """A type whose codes stand for several weights each gets its codebook from `gguf`."""
    layout = EXACT[kind]
    if layout.codes.count == layout.columns:
        return layout
    quantizer = getattr(gguf_package().quants, kind)
    quantizer.init_grid()
    values, entries = np.unique(quantizer.grid[0, 0], return_inverse=True)
    values = np.resize(values, SIGN).astype(int)
    if kind.startswith("IQ1"):
        levels = (*(values << IQ1_SHIFT) + 1, *(values << IQ1_SHIFT) - 1)
    else:
        levels = (*values, *-values)
    codebook = entries.astype(np.uint8).reshape(quantizer.grid_shape)
    return replace(layout, codebook=codebook, levels=tuple(map(int, levels)))


def read_blocks(name: str, tensor: Tensor) -> Blocks:
    layout, data = layout_of(tensor.kind), tensor.read(range(tensor.shape[0]))
    for field in filter(None, (layout.scales, layout.zero_points)):
        values = field.read(data.reshape(-1, layout.size))
        if field.bits == 8:
            finite_exponents(name, values)
        elif (values & HALF_EXPONENT).max() == HALF_EXPONENT:
            raise ModelError(f"{name} holds values that are not finite")
    return Blocks(layout, data)


def read_floats(name: str, tensor: Tensor, rows: range | None = None) -> NDArray[Any]:
    return floats_of(name, tensor, tensor.read(rows))


def floats_of(name: str, tensor: Tensor, data: NDArray[np.uint8]) -> NDArray[Any]:
    """Decodes bytes that were read from the tensor."""
    if tensor.kind in FLOATS:
        return data.view(numpy_type(tensor.kind))
    library = gguf_package()
    try:
        with np.errstate(all="ignore"):
            values: Floats = library.dequantize(data, library.GGMLQuantizationType[tensor.kind])
    except NotImplementedError:
        raise ModelError(
            f"{name} in {tensor.file.path} has the unsupported type {tensor.kind}"
        ) from None
    return values
