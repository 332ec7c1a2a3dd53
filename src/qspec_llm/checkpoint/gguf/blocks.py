"""Turns rows of GGUF blocks into runs. Most keep every value; the rest are rounded to 8 bits.

NumPy is slow over short rows of bytes. So arithmetic is done on whole arrays or on columns of
words, and short rows are moved as single items.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qspec_llm.checkpoint.foreign import finite, fp4_run
from qspec_llm.checkpoint.gguf.file import Tensor, gguf_package
from qspec_llm.checkpoint.tensors import FLOATS, numpy_type
from qspec_llm.core.errors import ModelError
from qspec_llm.core.matrix import Floats, Run

Bytes = NDArray[np.uint8]
Steps = NDArray[np.int8]
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
EACH_BYTE = 0x01010101


class Blocks:
    """Some rows of a tensor. Each method takes one field from every block, and keeps the rows."""

    def __init__(self, name: str, rows: Bytes, size: int) -> None:
        self.name, self._rows, self._blocks = name, len(rows), rows.reshape(-1, size)

    def bytes(self, start: int, size: int) -> Bytes:
        items = self._blocks[:, start : start + size].view(f"V{size}")
        return items.copy().view(np.uint8).reshape(self._rows, -1)

    def half(self, start: int) -> NDArray[np.float16]:
        return finite(self.name, self._blocks.view("<f2")[:, start // 2].copy()).reshape(
            self._rows, -1
        )

    def fields(self, start: int, size: int, bits: int, width: int) -> Bytes:
        """Numbers of `bits`, a byte for each. Within `width` bytes, all the lowest come first."""
        data, mask = self.bytes(start, size), (1 << bits) - 1
        return _in_turn([data >> shift & mask for shift in range(0, 8, bits)], width)

    def pairs(self, start: int, size: int, width: int) -> Bytes:
        """4-bit fields, with neighbours sharing a byte as they do in a run."""
        words = self.bytes(start, size).view("<u2")
        low, high = words & 0x0F0F, words >> 4 & 0x0F0F
        return _in_turn([(half | half >> 4).astype(np.uint8) for half in (low, high)], width // 2)


def _in_turn(arrays: list[NDArray[Any]], width: int) -> Bytes:
    """Joins arrays, taking `width` bytes from each in turn."""
    items = np.stack([array.view(f"V{width}") for array in arrays], axis=-1)
    return items.view(np.uint8).reshape(len(items), -1)


def _less_32(steps: Bytes) -> Steps:
    return steps.view(np.int8) - 32


def _five_bits(blocks: Blocks, start: int) -> Bytes:
    fifth = np.unpackbits(blocks.bytes(start, 4), axis=1, bitorder="little")
    return np.asarray(blocks.fields(start + 4, 16, 4, 16) | fifth * 16, np.uint8)


def _with_minimums(blocks: Blocks, bits: int, codes: Bytes) -> Run:
    # Eight 6-bit steps and eight minimums: the last four of each keep their top bits in the first.
    first, second, rest = (blocks.bytes(start, 4).view("<u4") for start in (4, 8, 12))

    def joined(whole: NDArray[Any], low: NDArray[Any]) -> Steps:
        last = low & 0x0F * EACH_BYTE | whole >> 2 & 0x30 * EACH_BYTE
        return _in_turn([whole & 0x3F * EACH_BYTE, last], 4).view(np.int8)

    steps, minimums = joined(first, rest), joined(second, rest >> 4)
    return Run(bits, codes, blocks.half(0), -blocks.half(2), steps, minimums)


def _q4_0(blocks: Blocks) -> Run:
    return Run(4, blocks.pairs(2, 16, 16), blocks.half(0))


def _q4_1(blocks: Blocks) -> Run:
    return Run(4, blocks.pairs(4, 16, 16), blocks.half(0), blocks.half(2), from_zero=True)


def _q5_0(blocks: Blocks) -> Run:
    return Run(5, _five_bits(blocks, 2), blocks.half(0))


def _q5_1(blocks: Blocks) -> Run:
    return Run(5, _five_bits(blocks, 4), blocks.half(0), blocks.half(2), from_zero=True)


def _q8_0(blocks: Blocks) -> Run:
    return Run(8, np.asarray(blocks.bytes(2, 32) ^ 128, np.uint8), blocks.half(0))


def _q2_k(blocks: Blocks) -> Run:
    """Held in 6 bits, as Q3_K is: no narrower run has groups of 16."""
    both, codes = blocks.bytes(0, 16), blocks.fields(16, 64, 2, 32)
    steps, minimums = (both & 15).view(np.int8), (both >> 4).view(np.int8)
    return Run(6, codes, blocks.half(80), -blocks.half(82), steps, minimums)


def _q3_k(blocks: Blocks) -> Run:
    codes = blocks.fields(32, 64, 2, 32) | blocks.fields(0, 32, 1, 32) * 4
    steps = blocks.fields(96, 8, 4, 8) | blocks.fields(104, 4, 2, 4) * 16
    recentred = np.asarray(codes + (32 - 4), np.uint8)
    return Run(6, recentred, blocks.half(108), steps=_less_32(steps))


def _q4_k(blocks: Blocks) -> Run:
    return _with_minimums(blocks, 4, blocks.pairs(16, 128, 32))


def _q5_k(blocks: Blocks) -> Run:
    codes = blocks.fields(48, 128, 4, 32) | blocks.fields(16, 32, 1, 32) * 16
    return _with_minimums(blocks, 5, codes)


def _q6_k(blocks: Blocks) -> Run:
    codes = blocks.fields(0, 128, 4, 64) | blocks.fields(128, 64, 2, 32) * 16
    return Run(6, codes, blocks.half(208), steps=blocks.bytes(192, 16).view(np.int8))


def _iq4_nl(blocks: Blocks) -> Run:
    return Run(4, blocks.pairs(2, 16, 16), blocks.half(0), levels=IQ4_LEVELS)


def _iq4_xs(blocks: Blocks) -> Run:
    steps = _less_32(blocks.fields(4, 4, 4, 1) | blocks.fields(2, 2, 2, 1) * 16)
    return Run(4, blocks.pairs(8, 128, 16), blocks.half(0), steps=steps, levels=IQ4_LEVELS)


def _mxfp4(blocks: Blocks) -> Run:
    return fp4_run(blocks.name, blocks.pairs(1, 16, 16), blocks.bytes(0, 1))


class Exact(NamedTuple):
    block_bytes: int
    unpack: Callable[[Blocks], Run]
    bits: float
    """The bits that a loaded weight takes, with its share of scales, zero points and steps."""


EXACT = {
    "Q4_0": Exact(18, _q4_0, 4.5),
    "Q4_1": Exact(20, _q4_1, 5),
    "Q5_0": Exact(22, _q5_0, 5.5),
    "Q5_1": Exact(24, _q5_1, 6),
    "Q8_0": Exact(34, _q8_0, 8.5),
    "Q2_K": Exact(84, _q2_k, 7.125),
    "Q3_K": Exact(110, _q3_k, 6.5625),
    "Q4_K": Exact(144, _q4_k, 4.625),
    "Q5_K": Exact(176, _q5_k, 5.625),
    "Q6_K": Exact(210, _q6_k, 6.5625),
    "IQ4_NL": Exact(18, _iq4_nl, 4.5),
    "IQ4_XS": Exact(136, _iq4_xs, 4.3125),
    "MXFP4": Exact(17, _mxfp4, 4.25),
}


def read_exact(name: str, tensor: Tensor, rows: range) -> Run:
    size, unpack, _ = EXACT[tensor.kind]
    return unpack(Blocks(name, tensor.read(rows), size))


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
