"""Quantized weights with random values, for timing a model that is not at hand."""

import math
import zlib
from collections.abc import Container
from dataclasses import replace
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from qspec_llm.core.allocation import Role, allocate_zero_points, table_group
from qspec_llm.core.matrix import Floats, Matrix, Run, block_for
from qspec_llm.core.ngrams import RowReader
from qspec_llm.core.program import Program

TRAINED_CODES = NormalDist(128, 43)
"""A trained table's 8-bit codes lie so. Evenly spread ones would flatter a head in two stages."""
DISTINCT_ROWS = 1021
"""An n-gram table repeats this many rows."""


class RandomWeights:
    def __init__(self, vocab: int, floats: Container[str] = (), planes: int = 1) -> None:
        """`floats` names the matrices that are not quantized."""
        self._vocab, self._floats, self._planes = vocab, floats, planes

    def matrix(self, name: str, shape: tuple[int, int]) -> Matrix:
        outputs, inputs = shape
        random = np.random.default_rng(zlib.crc32(name.encode()))
        if name in self._floats:
            return Matrix(
                (Run(16, random.normal(0, 1 / math.sqrt(inputs), shape).astype(np.float16)),)
            )
        is_table = outputs == self._vocab or "embed_tokens" in name
        bits, group = 8 if is_table else 4, block_for(inputs)
        words = random.integers(2**64, size=(outputs, inputs * bits // 64), dtype=np.uint64)
        # Both signs, as in real scales, so that the codes' lopsided range averages out.
        size = 3 / 2**bits / math.sqrt(inputs)
        scales = random.choice(np.array([-size, size], np.float16), (outputs, inputs // group))
        run = Run(bits, words.view(np.uint8), scales)
        if bits == 8:
            return Matrix((run,))
        if self._planes == 2:
            more = random.integers(2**64, size=words.shape, dtype=np.uint64)
            run = replace(run, second=more.view(np.uint8))
        return Matrix((run,), None, np.ones(inputs, np.float32), group)

    def vector(self, name: str, length: int) -> Floats:
        return np.ones(length, np.float32)

    def table(self, name: str, shape: tuple[int, int]) -> RowReader:
        random = np.random.default_rng(zlib.crc32(name.encode()))
        rows = random.random((DISTINCT_ROWS, shape[1]), np.float32) - np.float32(0.5)
        return lambda numbers: rows[numbers % DISTINCT_ROWS]


class DefaultRandomWeights(RandomWeights):
    """Adds the zero points, permutations and table groups of the default quantizer."""

    def __init__(self, program: Program, planes: int = 1) -> None:
        super().__init__(program.vocab, program.delicate_matrices(), planes)
        group = min(block_for(inputs) for _, inputs in program.matrices().values())
        chosen = allocate_zero_points(program, group)
        self._roles = {name: role for op, role in chosen.items() for name in op.weights}

    def matrix(self, name: str, shape: tuple[int, int]) -> Matrix:
        matrix, inputs = super().matrix(name, shape), shape[1]
        (run,) = matrix.runs
        if (scales := run.scales) is None:
            return matrix
        if run.bits == 8:
            fewer = scales[:, : inputs // table_group(inputs)].copy()
            run = replace(run, codes=_bell_shaped(run.codes), scales=fewer)
        elif role := self._roles.get(name):
            run = replace(run, zero_points=scales / np.float16(2))
            if role == Role.MIXING:  # Seeded by the width, since matrices of one op must agree.
                order = np.random.default_rng(inputs).permutation(inputs).astype(np.int32)
                matrix = replace(matrix, permutation=order)
        return replace(matrix, runs=(run,))

    def vector(self, name: str, length: int) -> Floats:
        """Biases of one would drown the tokens out, and send them all to the same experts."""
        return np.full(length, not name.endswith(".bias"), np.float32)


def _bell_shaped(codes: NDArray[np.uint8]) -> NDArray[np.uint8]:
    table = bytes(round(TRAINED_CODES.inv_cdf((code + 0.5) / 256)) for code in range(256))
    return np.frombuffer(bytearray(codes).translate(table), np.uint8).reshape(codes.shape)
