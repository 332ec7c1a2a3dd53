"""Random blocks of the GGUF types, for most of which the `gguf` package has no quantizer."""

import functools

import gguf
import numpy as np

from qspec_llm.checkpoint.gguf.blocks import EXACT, layout_of
from qspec_llm.core.blocks import Blocks
from qspec_llm.core.matrix import Matrix

COMPACT = [kind for kind, layout in EXACT.items() if layout.weight_type == kind]
DRAWN = 4096
SIZE = 0.1
"""The largest weight in a block is about this size."""


def usable_blocks(kind, blocks):
    """Keeps those of some random bytes whose weights are finite and near SIZE."""
    with np.errstate(all="ignore"):
        largest = abs(gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind])).max(axis=1)
    return blocks[(largest > SIZE / 2) & (largest < 2 * SIZE)]


@functools.cache
def _drawn_blocks(kind):
    drawn = np.random.default_rng(0).integers(256, size=(DRAWN, EXACT[kind].size), dtype=np.uint8)
    return usable_blocks(kind, drawn)


def random_blocks(kind, shape, seed=0):
    """Returns [rows, bytes]."""
    count = shape[0] * shape[1] // EXACT[kind].columns
    return np.random.default_rng(seed).choice(_drawn_blocks(kind), count).reshape(shape[0], -1)


def block_matrix(kind, shape, seed=0):
    return Matrix(Blocks(layout_of(kind), random_blocks(kind, shape, seed)))


def run_bytes(run):
    """A run has a whole byte for each code of 5 or 6 bits, and a back end does not."""
    if isinstance(run, Blocks):
        return round(run.outputs * run.columns * run.format.held_bits / 8)
    spare = run.codes.size * (8 - run.bits) // 8 if run.bits in (5, 6) else 0
    return sum(array.nbytes for array in run.arrays().values()) - spare
