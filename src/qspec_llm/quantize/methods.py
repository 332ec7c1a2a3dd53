"""How each method arranges a matrix's columns before they are rounded."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from qspec_llm.core.matrix import Floats, Matrix, Run, block_for, rotate

METHODS = ("hadamard", "atom")
LIKE_QUAROT = (
    "hadamard takes from QuaRot the Hadamard rotation that spreads outliers, but it rotates each "
    "matrix's inputs at run time in blocks of 64, where QuaRot folds a randomized rotation of the "
    "whole hidden state into the weights and also keeps a 4-bit KV cache"
)
WEIGHT_SHARE = 0.25
"""The exponent that splits a channel's size evenly between its weights and its activations."""
INPUT_SHARE = 0.15
"""Less than even, since compensated rounding already protects large inputs."""
OUTLIER_SHARE = 1 / 32
"""Atom keeps 128 of 4,096 channels at 8 bits."""


@dataclass(frozen=True, eq=False)
class Arrangement:
    order: NDArray[np.int32] | None
    balance: Floats
    """Multiplies the reordered weights and divides the reordered inputs."""
    hadamard: int
    runs: tuple[tuple[int, int], ...]
    """The bits and the number of columns of each run."""
    zero_points: bool = False
    """Whether its 4-bit groups have them."""

    @property
    def basis(self) -> Floats:
        return _hadamard_basis(self.hadamard)

    def apply(self, weights: Floats) -> Floats:
        """Takes [outputs, inputs] and returns [inputs, outputs]."""
        ordered = weights if self.order is None else weights.take(self.order, axis=1)
        if not self.hadamard:
            return (ordered * self.balance).T
        # One product scales, rotates and transposes. NumPy alone is slow at the last.
        parts = ordered.reshape(len(weights), -1, self.hadamard).transpose(1, 2, 0)
        scaled = self.basis * self.balance.reshape(-1, 1, self.hadamard)
        return (scaled @ parts).reshape(-1, len(weights))

    def matrix(self, runs: list[Run]) -> Matrix:
        return Matrix(tuple(runs), self.order, np.reciprocal(self.balance), self.hadamard)


def arrange(
    method: str,
    parts: list[Floats],
    input_power: Floats,
    group: int,
    *,
    zero_points: bool = False,
    uneven: bool = False,
) -> Arrangement:
    """Arranges matrices that share an input, whose channels' mean squares are `input_power`.

    If they are `uneven`, it is worth a permutation to share them out among the Hadamard blocks.
    """
    width, inputs = len(input_power), _floored(input_power)
    powers = [_floored(np.einsum("ij,ij->j", part, part) / len(part)) for part in parts]
    # Each matrix has an equal say, whatever its own scale.
    columns = np.mean([power / power.mean() for power in powers], axis=0)
    balance = inputs**INPUT_SHARE / columns**WEIGHT_SHARE
    # Weights of about unit size keep their scales well inside the range of 16-bit floats.
    size = np.exp2(np.round(np.log2(np.mean(powers)) / 2))
    balance = (balance / np.sqrt(np.mean(columns * balance**2)) / size).astype(np.float32)
    order, block = np.argsort(inputs * columns, kind="stable").astype(np.int32), block_for(width)
    if method == "atom":
        outliers = group * max(1, round(width * OUTLIER_SHARE / group))
        runs = ((4, width - outliers), (8, outliers))
        return Arrangement(order, balance[order], 0, runs, zero_points)
    if not uneven:
        return Arrangement(None, balance, block, ((4, width),), zero_points)
    order = _dealt(order, block, group)
    return Arrangement(order, balance[order], block, ((4, width),), zero_points)


@cache
def _hadamard_basis(block: int) -> Floats:
    return rotate(np.eye(block, dtype=np.float32), block)


def _dealt(rising: NDArray[np.int32], block: int, group: int) -> NDArray[np.int32]:
    """Deals the channels out to the blocks, and gives the largest the places that zero points hold.

    The rotation turns a block's first channel into a constant, which a zero point holds exactly.
    With two groups in a block, the same goes for the first channel of its second half.
    """
    rounds = rising[::-1].reshape(block, -1)
    exact = np.arange(block) % group == 0
    dealt = np.empty_like(rounds)
    dealt[exact], dealt[~exact] = np.split(rounds, [exact.sum()])
    return dealt.T.ravel()


def _floored(power: Floats) -> NDArray[np.float64]:
    """A channel may happen to be silent during calibration."""
    return np.maximum(power.astype(np.float64), max(float(np.median(power)) * 1e-3, 1e-20))
