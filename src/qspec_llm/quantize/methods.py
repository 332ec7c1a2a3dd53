"""How each method arranges a matrix's columns before they are rounded."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from qspec_llm.core.matrix import Floats, Matrix, Run, rotate

METHODS = ("hadamard", "atom")
EVEN_SHARE = 0.25
"""The exponent that splits a channel's size evenly between its weights and its activations."""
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

    def apply(self, weights: Floats) -> Floats:
        ordered = weights if self.order is None else weights.take(self.order, axis=1)
        balanced = ordered * self.balance
        return rotate(balanced, self.hadamard) if self.hadamard else balanced

    def matrix(self, runs: list[Run]) -> Matrix:
        return Matrix(tuple(runs), self.order, np.reciprocal(self.balance), self.hadamard)


def arrange(
    method: str, parts: list[Floats], input_power: Floats, group: int, share: float = EVEN_SHARE
) -> Arrangement:
    """For matrices that read one input, whose channels have the mean squares `input_power`.

    The weights take on each channel's size to the power `2 * share`.
    """
    width, inputs = len(input_power), _floored(input_power)
    powers = [_floored(np.einsum("ij,ij->j", part, part) / len(part)) for part in parts]
    # Each matrix has an equal say, whatever its own scale.
    columns = np.mean([power / power.mean() for power in powers], axis=0)
    balance = inputs**share / columns**EVEN_SHARE
    # Weights of about unit size keep their scales well inside the range of 16-bit floats.
    size = np.exp2(np.round(np.log2(np.mean(powers)) / 2))
    balance = (balance / np.sqrt(np.mean(columns * balance**2)) / size).astype(np.float32)
    block = 32 if width % 64 else 64
    if method == "hadamard":
        return Arrangement(None, balance, block, ((4, width),))
    outliers = group * max(1, round(width * OUTLIER_SHARE / group))
    order = np.argsort(inputs * columns, kind="stable").astype(np.int32)
    return Arrangement(order, balance[order], 0, ((4, width - outliers), (8, outliers)))


def _floored(power: Floats) -> NDArray[np.float64]:
    """A channel may happen to be silent during calibration."""
    return np.maximum(power.astype(np.float64), max(float(np.median(power)) * 1e-3, 1e-20))
