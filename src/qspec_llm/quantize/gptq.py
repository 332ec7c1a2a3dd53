"""Error-compensated rounding: each column also makes up for the errors made before it.

With inputs X, a wanted change D in the outputs and H = X'X = LL', the change E in the weights
should minimise |XE - D|, which is |L'E - B| for B = inverse(L) X'D. L' is triangular, so the
inputs are rounded from the last to the first. Everything here is [inputs, outputs].
"""

import numpy as np
from numpy.typing import NDArray

from qspec_llm.core.matrix import Floats, Matrix, Run, pack_nibbles, rotate
from qspec_llm.quantize.device import Array, Device
from qspec_llm.quantize.methods import Arrangement
from qspec_llm.quantize.moments import Moments

INPUT_SHARE = 0.15
"""Compensation already protects large inputs, so the weights take on less of their size."""
DAMPING = 0.05
"""Of the Hessian's mean diagonal. It keeps the fit from trusting directions that it barely saw."""
CLIP_LIMITS = {4: np.linspace(6.9, 9.9, 12, dtype=np.float32), 8: np.array([127], np.float32)}
"""Where a group's largest weight is placed on the grid. The group is rounded once for each."""
CHUNK_OUTPUTS = 1024
BLOCK = 256
"""Of the factorisation, which works in place because a wide Hessian takes a gigabyte."""


def round_with_compensation(
    weights: Floats, moments: Moments, arrangement: Arrangement, group: int, residual: bool
) -> Matrix:
    """Uses up `moments`. Its drifts are in the outputs if `residual`, else in the inputs."""
    device = moments.device
    bits = np.concatenate([[b] * (columns // group) for b, columns in arrangement.runs])
    order, factor = _factorise(moments, arrangement, bits, group)
    drifts = []
    while moments.drifts:
        arranged = _arranged(device, moments.drifts.pop(), arrangement)[device.put(order)]
        drifts.append(_solve(device, factor, arranged))

    codes = np.empty(weights.shape, np.uint8)
    scales = np.empty((len(weights), len(bits)), np.float16)
    groups = order[::group] // group
    for first in range(0, len(weights), CHUNK_OUTPUTS):
        rows = slice(first, first + CHUNK_OUTPUTS)
        halves = [d[:, rows] if residual else d @ device.put(weights[rows]).T for d in drifts]
        chunk = device.put(arrangement.apply(weights[rows]).T[order])
        wanted = _trusted(device, halves[0], halves[1])
        found, steps = _round(device, chunk, factor, wanted, bits[groups].tolist())
        codes[rows, order], scales[rows, groups] = device.get(found).T, device.get(steps).T

    runs, first = [], 0
    for width, columns in arrangement.runs:
        part = codes[:, first : first + columns]
        part_scales = scales[:, first // group : (first := first + columns) // group]
        runs.append(Run(width, pack_nibbles(part) if width == 4 else part, part_scales))
    return arrangement.matrix(runs)


def _arranged(device: Device, sums: Array, arrangement: Arrangement) -> Array:
    """Sums whose rows are inputs, as they would be for the arranged inputs."""
    if arrangement.order is not None:
        sums = sums[device.put(arrangement.order)]
    sums /= device.put(arrangement.balance)[:, None]
    if block := arrangement.hadamard:
        basis = device.put(rotate(np.eye(block, dtype=np.float32), block))
        for first in range(0, len(sums), block):
            sums[first : first + block] = basis @ sums[first : first + block]
    return sums


def _factorise(
    moments: Moments, arrangement: Arrangement, bits: NDArray[np.int64], group: int
) -> tuple[NDArray[np.int64], Array]:
    """The order of the inputs, and L in that order, with leftovers above its diagonal blocks."""
    device, xp = moments.device, moments.device.xp
    h, moments.hessian = moments.hessian, None
    for _ in range(2):
        h = _arranged(device, h, arrangement).T
    # Large inputs are rounded first, while many others can still make up for them, and 8-bit
    # ones last, since they absorb the most. Groups stay whole, so that they can choose a scale.
    sizes = device.get(xp.diagonal(h)).reshape(-1, group)
    members = np.argsort(sizes, axis=1, kind="stable") + np.arange(0, len(h), group)[:, None]
    order = members[np.lexsort((sizes.mean(axis=1), -bits))].ravel()
    damping = max(DAMPING * float(sizes.mean()), 1e-30)
    index, diagonal = device.put(order), device.put(np.arange(len(h)))
    h = h[index[:, None], index]
    h[diagonal, diagonal] += damping
    for first in range(0, len(h), BLOCK):
        end = first + BLOCK
        h[first:, first:end] -= h[first:, :first] @ h[first:end, :first].T
        corner = xp.linalg.cholesky(h[first:end, first:end])
        h[first:end, first:end] = corner
        h[end:, first:end] = h[end:, first:end] @ xp.linalg.inv(corner).T
    return order, h


def _solve(device: Device, factor: Array, b: Array) -> Array:
    """inverse(L) b, in place."""
    for first in range(0, len(b), BLOCK):
        rows = slice(first, first + BLOCK)
        rest = b[rows] - factor[rows, :first] @ b[:first]
        b[rows] = device.xp.linalg.inv(factor[rows, rows]) @ rest
    return b


def _trusted(device: Device, first: Array, second: Array) -> Array:
    """The sum of two halves' corrections, shrunk to the share on which they agree.

    Fitted in full, the chance part of each op's correction would add up over the layers.
    """
    shape = first.shape
    first, second = first.reshape(len(first) // 32, -1), second.reshape(len(first) // 32, -1)
    total = first + second
    share = 4 * (first * second).sum(1) / ((total * total).sum(1) + 1e-30)
    return (total * device.xp.clip(share, 0, 1)[:, None]).reshape(shape)


def _round(
    device: Device, weights: Array, factor: Array, wanted: Array, bits: list[int]
) -> tuple[Array, Array]:
    """Unsigned codes, and a row of scales for each group."""
    inputs, outputs = weights.shape
    group = inputs // len(bits)
    codes, changes = device.zeros(inputs, outputs), device.zeros(inputs, outputs)
    scales = device.zeros(len(bits), outputs)
    for index in reversed(range(len(bits))):
        rows, later = slice(index * group, (index + 1) * group), slice((index + 1) * group, None)
        corner = factor[rows, rows]
        pivots = device.xp.diagonal(corner)
        owed = (wanted[rows] - factor[later, rows].T @ changes[later]) / pivots[:, None]
        signed, scales[index] = _round_group(device, weights[rows], owed, corner, bits[index])
        changes[rows] = signed * scales[index] - weights[rows]
        codes[rows] = signed + 2 ** (bits[index] - 1)
    return codes, scales


def _round_group(
    device: Device, weights: Array, owed: Array, corner: Array, bits: int
) -> tuple[Array, Array]:
    """Tries every scale side by side, and keeps the best for each output."""
    xp, (group, outputs), centre = device.xp, weights.shape, 2 ** (bits - 1)
    pivots = xp.diagonal(corner)
    feedback = (corner / pivots).T
    high, low = xp.amax(weights + owed, 0), xp.amin(weights + owed, 0)
    # The largest weight takes the negative end of the grid, which has one more code.
    scales = xp.where(high > -low, -high, -low) / device.put(CLIP_LIMITS[bits])[:, None]
    scales = xp.asarray(xp.asarray(scales, dtype=xp.float16), dtype=xp.float32)
    inverses = 1 / xp.where(scales == 0, xp.inf, scales)

    # With the weights' own share taken out here, the loop feeds back rounded values alone.
    targets = owed + xp.triu(feedback) @ weights
    values, costs = device.zeros(group, len(scales) * outputs), device.zeros(*scales.shape)
    for j in reversed(range(group)):
        target = targets[j] - (feedback[j, j + 1 :] @ values[j + 1 :]).reshape(scales.shape)
        value = xp.clip(xp.round(target * inverses), -centre, centre - 1) * scales
        values[j] = value.reshape(-1)
        miss = (value - target) * pivots[j]
        costs += miss * miss
    best = xp.argmin(costs, 0) * outputs + device.put(np.arange(outputs))
    return xp.round(values[:, best] * inverses.reshape(-1)[best]), scales.reshape(-1)[best]
