"""Random blocks of each GGUF type, for which the `gguf` package has no quantizer."""

import gguf
import numpy as np

from qspec_llm.checkpoint.gguf_blocks import EXACT, Blocks

SPARE = 8
"""Blocks are drawn this many times over, since some bytes make no finite scale."""


def random_blocks(kind, shape, seed=0):
    """Rows of random bytes, less the blocks whose weights are huge or not finite."""
    kind, random = gguf.GGMLQuantizationType[kind], np.random.default_rng(seed)
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    count = shape[0] * shape[1] // weights
    blocks = random.integers(256, size=(SPARE * count + 64, size), dtype=np.uint8)
    if kind.name == "MXFP4":
        blocks[:, 0] = random.integers(118, 126, len(blocks))
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(blocks, kind)).max(axis=1)
    return random.permutation(blocks[np.argsort(peaks)[:count]]).reshape(shape[0], -1)


def random_run(kind, shape, seed=0):
    size, unpack, _ = EXACT[kind]
    return unpack(Blocks(kind, random_blocks(kind, shape, seed), size))


def run_bytes(run):
    """A run has a whole byte for each code of 5 or 6 bits, and a back end does not."""
    spare = run.codes.size * (8 - run.bits) // 8 if run.bits in (5, 6) else 0
    return sum(array.nbytes for array in run.arrays().values()) - spare
