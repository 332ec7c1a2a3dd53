"""The `hadamard` method: per-input scales, a block rotation, then 4-bit groups."""

import numpy as np

from qspec_llm.matrix import Floats, Matrix, rotate
from qspec_llm.quantize.rounding import round_to_nearest


def quantize_hadamard(weights: Floats, inputs: Floats, group: int) -> Matrix:
    """`inputs` are calibration rows for `weights`, which are overwritten."""
    input_power, weight_power = _power(inputs), _power(weights)
    # Splits each channel's size evenly between its weights and its activations.
    balance = (input_power / weight_power) ** 0.25
    # Weights of unit size keep their scales well inside the range of 16-bit floats.
    balance /= np.sqrt(np.mean(weight_power * balance**2))
    weights *= balance.astype(np.float32)
    block = 32 if weights.shape[1] % 64 else 64
    run = round_to_nearest(rotate(weights, block), 4, group)
    return Matrix((run,), None, (1 / balance).astype(np.float32), block)


def _power(rows: Floats) -> np.ndarray:
    """Each column's mean square, with a floor for channels that happen to be silent."""
    power = np.einsum("ij,ij->j", rows, rows).astype(np.float64) / len(rows)
    floored: np.ndarray = np.maximum(power, max(float(np.median(power)) * 1e-3, 1e-20))
    return floored
