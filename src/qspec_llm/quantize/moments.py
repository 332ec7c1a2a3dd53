"""What calibration learns about the inputs of one linear op."""

import numpy as np

from qspec_llm.core.matrix import Floats
from qspec_llm.quantize.device import Array, Device


class Moments:
    """Sums over the rows that reach an op in the partly quantized model."""

    def __init__(self, device: Device, width: int) -> None:
        self.device = device
        self.rows = 0
        self.squares = np.zeros(width, np.float32)
        self.hessian: Array = None
        """The sum of x'x."""
        self.drifts: list[Array] = []
        """The sum of x'(what quantizing has changed so far), over two halves of the text."""
        self._batches = 0

    def add_squares(self, x: Floats) -> None:
        self.rows += len(x)
        self.squares += np.einsum("ij,ij->j", x, x)

    def add_products(self, x: Array, drift: Array) -> None:
        if self.hessian is None:
            self.hessian = self.device.zeros(x.shape[1], x.shape[1])
            self.drifts = [self.device.zeros(x.shape[1], drift.shape[1]) for _ in range(2)]
        self.hessian += x.T @ x
        self.drifts[self._batches % 2] += x.T @ drift
        self._batches += 1
