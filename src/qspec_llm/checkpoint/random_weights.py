"""Weights in the default format with random values, for timing a model that is not at hand."""

import zlib

import numpy as np

from qspec_llm.core.matrix import Floats, Matrix, Run


class RandomWeights:
    def __init__(self, vocab: int) -> None:
        self._vocab = vocab

    def matrix(self, name: str, shape: tuple[int, int]) -> Matrix:
        outputs, inputs = shape
        random = np.random.default_rng(zlib.crc32(name.encode()))
        bits, group = 8 if outputs == self._vocab else 4, 32 if inputs % 64 else 64
        words = random.integers(2**64, size=(outputs, inputs * bits // 64), dtype=np.uint64)
        # Both signs, as in real scales, so that the codes' lopsided range averages out.
        size = 3 / 2**bits / inputs**0.5
        scales = random.choice(np.array([-size, size], np.float16), (outputs, inputs // group))
        run = Run(bits, words.view(np.uint8), scales)
        if bits == 8:
            return Matrix((run,))
        return Matrix((run,), None, np.ones(inputs, np.float32), group)

    def vector(self, name: str, length: int) -> Floats:
        return np.ones(length, np.float32)
