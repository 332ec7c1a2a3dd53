"""What a linear op means at each activation width."""

import numpy as np

from qspec_llm.core.matrix import Floats, Matrix, Run, butterflies
from qspec_llm.core.ops import CLAMP_LIMIT, CLAMPED_SLOPE, Activation

CODE_LIMITS = {4: 8, 8: 120, 16: 127 * 256}
"""Codes run from -limit to limit - 1. The widest also splits into two signed bytes, and one of 8
bits leaves room in its byte to add a 4-bit weight (csrc/kernels/crossed.h)."""


def inverse_rms(x: Floats, eps: float) -> Floats:
    squares = np.square(x, dtype=np.float64).mean(axis=-1, keepdims=True)
    factor: Floats = (1 / np.sqrt(squares + eps)).astype(np.float32)
    return factor


def activate(activation: Activation, x: Floats) -> Floats:
    """GELU's (1 + tanh(u)) / 2 is sigmoid(2u)."""
    inner = x
    if activation == Activation.GELU:
        inner = 2 * (2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x)
    factor = np.float32(1) if activation == Activation.SIGMOID else x
    result: Floats = factor / (1 + np.exp(np.minimum(-inner, 80)))
    return result


def gated(activation: Activation, gate: Floats, up: Floats) -> Floats:
    if activation != Activation.CLAMPED_SILU:
        return activate(activation, gate) * up
    gate, up = np.minimum(gate, CLAMP_LIMIT), up.clip(-CLAMP_LIMIT, CLAMP_LIMIT) + 1
    product: Floats = gate * activate(Activation.SIGMOID, CLAMPED_SLOPE * gate) * up
    return product


def quantize_activations(x: Floats, bits: int, block: int) -> tuple[Floats, Floats]:
    """Integer codes [rows, blocks, block] and their scales [rows, blocks].

    A block's largest value takes the most negative code, the one that has no positive twin.
    """
    limit = np.float32(CODE_LIMITS[bits])
    blocks = x.reshape(len(x), x.shape[1] // block, block)
    high, low = blocks.max(axis=-1), blocks.min(axis=-1)
    peak = np.where(high > -low, high, low)
    inverse = np.divide(-limit, peak, out=np.zeros_like(peak), where=abs(peak) > 1e-30)
    return np.rint(np.clip(blocks * inverse[..., None], -limit, limit - 1)), peak / -limit


def linear(x: Floats, matrix: Matrix, norm: Floats | None, eps: float, bits: int) -> Floats:
    # Factors common to a row cannot change its codes, so they are applied last.
    factor = np.float32(1) if norm is None else inverse_rms(x, eps)
    if matrix.permutation is not None:
        x = x[:, matrix.permutation]
    x = x * matrix.gain(norm)
    if matrix.hadamard:
        x, factor = butterflies(x, matrix.hadamard), factor / np.float32(matrix.hadamard**0.5)
    y, first = np.zeros((len(x), matrix.shape[0])), 0
    for run in matrix.runs:
        width = max(bits, run.least_activation_bits)
        _add_products(y, x[:, first : first + run.columns], run, width)
        first += run.columns
    return (y * factor).astype(np.float32)


def _add_products(y: np.ndarray, x: Floats, run: Run, bits: int) -> None:
    if run.scales is None:
        weights = run.dequantize()
        for row, inputs in enumerate(x):  # One at a time: a matrix product may reorder the sums.
            y[row] += weights @ inputs
        return
    codes, scales = quantize_activations(x, bits, run.block)
    signed, steps, zero_points = run.signed_codes(), run.group_scales(), run.group_zero_points()
    for block in range(run.columns // run.block):
        first = block * run.block
        inputs = codes[:, block].astype(np.float64)
        # Integers this small are summed exactly in float64, in whatever order.
        sums = inputs @ signed[:, first : first + run.block].T.astype(np.float64)
        sums *= steps[:, first // run.group]
        if zero_points is not None:
            sums += inputs.sum(axis=1, keepdims=True) * zero_points[:, first // run.group]
        y += sums * scales[:, block, None]
