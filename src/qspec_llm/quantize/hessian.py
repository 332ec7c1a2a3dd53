"""Arranges, damps and factorises a Hessian, by blocks, because a wide one takes a gigabyte."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from qspec_llm.core.matrix import block_for
from qspec_llm.quantize.device import Array, ArrayDevice, blocks
from qspec_llm.quantize.methods import Arrangement

DOUBT = 2
"""The Hessian's diagonal grows by this times the square root of inputs over rows.

A short text shows correlations that other text lacks, and to rely on them does more harm than good.
"""
DAMPING = 0.05
"""This share of the Hessian's mean diagonal is added, for inputs that the text left silent."""
BLOCK = 128
"""Only corners of this size go to LAPACK, which NumPy runs in doubles. The rest is products."""
TASK_LINES = 512
"""A task takes this many rows or columns."""


def factorise(
    device: ArrayDevice,
    hessian: Callable[[], Array],
    rows: int,
    arrangement: Arrangement,
    bits: NDArray[np.int64],
) -> tuple[NDArray[np.int64], Array]:
    """The order of the inputs, and L in that order, with leftovers above its diagonal blocks.

    `hessian` hands over the sum of so many `rows`, so that nothing else holds it. `bits` has each
    group's width.
    """
    h = hessian()
    diagonal, group = device.put(np.arange(len(h))), len(h) // len(bits)
    h[diagonal, diagonal] *= 1 + DOUBT * (len(h) / rows) ** 0.5
    h = arranged_sums(device, h, arrangement)
    _arrange_columns(device, h, arrangement)
    # Large inputs are rounded first, while many others can still make up for them, and 8-bit
    # ones last, since they absorb the most. Groups stay whole, so that they can choose a scale.
    sizes = device.get(device.xp.diagonal(h)).reshape(-1, group).copy()
    members = np.argsort(sizes, axis=1, kind="stable") + np.arange(0, len(h), group)[:, None]
    order = members[np.lexsort((sizes.mean(axis=1), -bits))].ravel()
    h = _reordered(device, h, device.put(order))
    h[diagonal, diagonal] += max(DAMPING * float(sizes.mean()), 1e-30)
    _cholesky(device, h)
    return order, h


def arranged_sums(device: ArrayDevice, sums: Array, arrangement: Arrangement) -> Array:
    """Sums whose rows are inputs, as they would be for the arranged inputs. It uses `sums` up."""
    if arrangement.order is not None:
        sums = sums[device.put(arrangement.order)]
    balance = device.put(arrangement.balance)
    basis = device.put(arrangement.basis) if arrangement.hadamard else None

    def arrange(rows: slice) -> None:
        part = sums[rows] / balance[rows, None]
        sums[rows] = part if basis is None else basis @ part

    device.each(arrange, blocks(len(sums), arrangement.hadamard or block_for(len(sums))))
    return sums


def solve(device: ArrayDevice, factor: Array, b: Array) -> Array:
    """inverse(L) b, in place."""
    steps = blocks(len(b), BLOCK)
    inverses = device.each(lambda rows: device.xp.linalg.inv(factor[rows, rows]), steps)

    def substitute(some: slice) -> None:
        for rows, inverse in zip(steps, inverses, strict=True):
            known = slice(rows.start)
            b[rows, some] = inverse @ (b[rows, some] - factor[rows, known] @ b[known, some])

    device.each(substitute, blocks(b.shape[1], TASK_LINES))
    return b


def _arrange_columns(device: ArrayDevice, h: Array, arrangement: Arrangement) -> None:
    order = slice(None) if arrangement.order is None else device.put(arrangement.order)
    balance = device.put(arrangement.balance)
    basis = device.put(arrangement.basis) if arrangement.hadamard else None

    def arrange(rows: slice) -> None:
        part = h[rows][:, order] / balance
        if basis is not None:
            part = (part.reshape(-1, len(basis)) @ basis).reshape(part.shape)
        h[rows] = part

    device.each(arrange, blocks(len(h), BLOCK))


def _reordered(device: ArrayDevice, h: Array, order: Array) -> Array:
    """Only the blocks on and below the diagonal are filled."""
    found = device.zeros(*h.shape)

    def fill(rows: slice) -> None:
        found[rows, : rows.stop] = h[order[rows]][:, order[: rows.stop]]

    device.each(fill, blocks(len(h), BLOCK))
    return found


def _cholesky(device: ArrayDevice, h: Array) -> None:
    def rest(own: slice, rows: slice) -> Array:
        return h[rows, own] - h[rows, : own.start] @ h[own, : own.start].T

    def divide(own: slice, inverse: Array, rows: slice) -> None:
        h[rows, own] = rest(own, rows) @ inverse.T

    for own in blocks(len(h), BLOCK):
        h[own, own] = corner = device.xp.linalg.cholesky(rest(own, own))
        if below := blocks(len(h), TASK_LINES, own.stop):
            device.each(partial(divide, own, device.xp.linalg.inv(corner)), below)
