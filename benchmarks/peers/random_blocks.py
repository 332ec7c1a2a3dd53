"""Random blocks of any GGUF type that QSpec keeps as it is, which cost no time to quantize."""

import functools

import gguf
import numpy as np

from qspec_llm.checkpoint.gguf.blocks import layout_of

DISTINCT_BLOCKS = 65521
"""A tensor repeats this many random blocks: a prime, so that its rows differ."""
MEASURED_BLOCKS = 64
EXPONENT_OF_ONE = 128


def _set_scales(blocks, layout, scales):
    """Zero points get the same values, so that no weight dwarfs the others."""
    if layout.scales.bits == 8:
        numbers = np.rint(np.log2(abs(scales)) + EXPONENT_OF_ONE).astype(np.uint8)
    else:
        numbers = scales.astype(np.float16).view(np.uint16)
    for field in filter(None, (layout.scales, layout.zero_points)):
        for bit, position in enumerate(field.positions[0].tolist()):
            byte, place = divmod(position, 8)
            blocks[:, byte] &= 0xFF ^ 1 << place
            blocks[:, byte] |= (numbers >> bit & 1).astype(np.uint8) << place


@functools.cache
def random_blocks(kind, spread):
    """Returns [DISTINCT_BLOCKS, bytes], whose weights have about this root mean square."""
    layout, random = layout_of(kind.name), np.random.default_rng(0)
    blocks = random.integers(256, size=(DISTINCT_BLOCKS, layout.size), dtype=np.uint8)
    sample = blocks[:MEASURED_BLOCKS]
    _set_scales(sample, layout, np.ones(len(sample)))
    scale = spread / np.sqrt(np.square(gguf.dequantize(sample, kind)).mean())
    _set_scales(blocks, layout, random.choice([-scale, scale], len(blocks)))
    return blocks
