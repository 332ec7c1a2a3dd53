"""What calibration learns about the inputs of one linear op."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qspec_llm.core.matrix import Floats, bfloat16
from qspec_llm.quantize.device import Array, ArrayDevice, blocks

SAMPLES_TOGETHER = 16
"""So many samples make one product, which is then long enough to run at full speed."""
PRODUCT_BLOCK = 512


class Moments:
    """Sums up the rows that reach an op, which for GPTQ come from the partly quantized model."""

    def __init__(self, device: ArrayDevice, width: int) -> None:
        self.device = device
        self.rows = 0
        self.squares = np.zeros(width, np.float32)
        self.samples: list[NDArray[Any]] = []
        """The rows themselves, at half size, where the sums below are not taken."""
        self.drifts: list[Array] = []
        """The sum of x'(what quantizing has changed so far), over two halves of the text."""
        self._lower: Array = None
        """The sum of x'x, in the blocks on and below its diagonal."""
        self._batches = 0

    @classmethod
    def sampled(cls, device: ArrayDevice, x: Floats) -> "Moments":
        found = cls(device, x.shape[1])
        found.add_squares(x)
        found.samples.append(x.astype(bfloat16()))
        return found

    def add(self, sampled: "Moments") -> None:
        self.rows += sampled.rows
        self.squares += sampled.squares
        self.samples += sampled.samples

    def add_squares(self, x: Floats) -> None:
        self.rows += len(x)
        self.squares += np.einsum("ij,ij->j", x, x)

    def add_products(self, x: Array, drift: Array) -> None:
        """Calls add to the two halves in turn."""
        if self._lower is None:
            self._lower = self.device.zeros(x.shape[1], x.shape[1])
            self.drifts = [self.device.zeros(x.shape[1], drift.shape[1]) for _ in range(2)]

        def add(rows: slice) -> None:
            self._lower[rows, : rows.stop] += x[:, rows].T @ x[:, : rows.stop]
            self.drifts[self._batches % 2][rows] += x[:, rows].T @ drift

        self.device.each(add, blocks(x.shape[1], PRODUCT_BLOCK)[::-1])
        self._batches += 1

    def take_hessian(self) -> Array:
        """Hands over the sum of x'x, which can take a gigabyte."""
        hessian, self._lower = self._lower, None

        def mirror(rows: slice) -> None:
            hessian[: rows.start, rows] = hessian[rows, : rows.start].T

        self.device.each(mirror, blocks(len(hessian), PRODUCT_BLOCK))
        return hessian

    def hessian_among(self, inputs: slice | NDArray[Any]) -> Floats:
        """The sum of x'x for some inputs alone, from the samples."""

        def product(samples: Sequence[NDArray[Any]]) -> Floats:
            x = np.concatenate([columns(each, inputs) for each in samples], dtype=np.float32)
            return x.T @ x  # NumPy sees that it is symmetric, and does half of the work.

        first, *others = blocks(len(self.samples), SAMPLES_TOGETHER)
        return sum((product(self.samples[some]) for some in others), product(self.samples[first]))


def columns(table: NDArray[Any], wanted: slice | NDArray[Any]) -> NDArray[Any]:
    return table[:, wanted] if isinstance(wanted, slice) else table.take(wanted, axis=1)
