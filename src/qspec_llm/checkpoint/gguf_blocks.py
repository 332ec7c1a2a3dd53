"""Turns rows of GGUF blocks into runs. Most keep every value; the rest are rounded to 8 bits."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qspec_llm.checkpoint.foreign import exact_run
from qspec_llm.checkpoint.gguf_file import Tensor, gguf_package
from qspec_llm.checkpoint.tensors import FLOATS, numpy_type
from qspec_llm.core.errors import ModelError
from qspec_llm.core.matrix import Floats, Run

Bytes = NDArray[np.uint8]
Unpacked = tuple[int, Bytes, Floats, Floats | None]
"""Bits, then codes, scales and offsets in row order, for groups of 32."""


def _half(blocks: Bytes, at: int) -> Floats:
    return blocks.view("<f2")[:, at // 2, None].astype(np.float32)


def _neighbours(codes: Bytes) -> Bytes:
    """Byte j of each row holds codes j and j + width; the result pairs codes 2j and 2j + 1."""
    # NumPy is slow over short rows of bytes, so rows and half rows are moved as single items.
    width = codes.shape[1]
    pairs = np.ascontiguousarray(codes.view(f"V{width}")).view("<u2")
    low, high = pairs & 0x0F0F, pairs >> 4 & 0x0F0F
    halves = [(half | half >> 4).astype(np.uint8).view(f"V{width // 2}") for half in (low, high)]
    return np.concatenate(halves, axis=1).view(np.uint8)


def _q4_0(blocks: Bytes) -> Unpacked:
    return 4, _neighbours(blocks[:, 2:]), _half(blocks, 0), None


def _q4_1(blocks: Bytes) -> Unpacked:
    scales = _half(blocks, 0)
    return 4, _neighbours(blocks[:, 4:]), scales, 8 * scales + _half(blocks, 2)


def _q4_k(blocks: Bytes) -> Unpacked:
    # Eight 6-bit steps and eight minimums: the last four of each keep their top bits in the first.
    first, second, rest = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    scales = _half(blocks, 0) * np.hstack([first & 63, rest & 15 | first >> 6 << 4])
    minimums = _half(blocks, 2) * np.hstack([second & 63, rest >> 4 | second >> 6 << 4])
    return 4, _neighbours(blocks[:, 16:].reshape(-1, 32)), scales, 8 * scales - minimums


def _q5_0(blocks: Bytes) -> Unpacked:
    fifth = np.unpackbits(blocks[:, 2:6], axis=1, bitorder="little")
    codes = np.hstack([blocks[:, 6:] & 15, blocks[:, 6:] >> 4]) | fifth << 4
    return 8, np.asarray(codes + (128 - 16), np.uint8), _half(blocks, 0), None


def _q8_0(blocks: Bytes) -> Unpacked:
    return 8, np.asarray(blocks[:, 2:] ^ 128, np.uint8), _half(blocks, 0), None


EXACT: dict[str, tuple[int, Callable[[Bytes], Unpacked]]] = {
    "Q4_0": (18, _q4_0),
    "Q4_1": (20, _q4_1),
    "Q4_K": (144, _q4_k),
    "Q5_0": (22, _q5_0),
    "Q8_0": (34, _q8_0),
}
"""The bytes of a block, and how to unpack it."""


def read_exact(name: str, tensor: Tensor, rows: range) -> Run:
    size, unpack = EXACT[tensor.kind]
    with np.errstate(all="ignore"):
        bits, codes, scales, offsets = unpack(tensor.read(rows).reshape(-1, size))
    shape = (len(rows), -1)
    offsets = None if offsets is None else offsets.reshape(shape)
    return exact_run(name, bits, codes.reshape(shape), scales.reshape(shape), offsets)


def read_floats(name: str, tensor: Tensor, rows: range | None = None) -> NDArray[Any]:
    data = tensor.read(rows)
    if tensor.kind in FLOATS:
        return data.view(numpy_type(tensor.kind))
    library = gguf_package()
    try:
        with np.errstate(all="ignore"):
            values: Floats = library.dequantize(data, library.GGMLQuantizationType[tensor.kind])
    except NotImplementedError:
        raise ModelError(
            f"{name} in {tensor.path} has the unsupported type {tensor.kind}"
        ) from None
    return values
