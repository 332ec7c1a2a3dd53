"""Rounds groups of weights to the nearest code, searching for the best scale."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qspec_llm.core import machine
from qspec_llm.core.matrix import Floats, Run, pack_nibbles

CLIP_LIMITS = (6.6, 7.0, 7.4, 7.7, 8.0, 8.3, 8.6, 8.9, 9.3, 9.8)
"""Where a group's largest weight is placed on the 4-bit grid. Beyond 8 it is clipped."""
CHUNK_WEIGHTS = 1 << 17
"""A chunk has few enough weights for the search to stay in cache."""
LONG_GROUP = 128
"""NumPy reduces a row of this length about as fast as it could transpose it."""


def round_to_nearest(weights: NDArray[Any], bits: int, group: int) -> Run:
    step = max(1, CHUNK_WEIGHTS // weights.shape[1])
    chunks = [slice(first, first + step) for first in range(0, len(weights), step)]
    codes = np.empty((len(weights), weights.shape[1] // (2 if bits == 4 else 1)), np.uint8)

    def fill(rows: slice) -> None:
        codes[rows] = _codes(weights[rows], scales[rows], bits)

    with ThreadPoolExecutor(machine.usable_cores()) as pool:
        found = pool.map(lambda rows: _scales(weights[rows], bits, group), chunks)
        scales = _narrowed(np.concatenate(list(found)))
        list(pool.map(fill, chunks))
    return Run(bits, codes, scales)


def _scales(chunk: NDArray[Any], bits: int, group: int) -> Floats:
    w = chunk.astype(np.float32, copy=False).reshape(-1, group)
    # Groups run down the columns, so that every reduction below is over long contiguous rows.
    w = w.T.copy() if bits == 4 or group < LONG_GROUP else w.T
    high, low = w.max(axis=0), w.min(axis=0)
    # The largest weight takes the negative end of the grid, which has one more code.
    peak = np.where(high > -low, -high, -low)
    best = np.full_like(peak, 1 / 128)
    if bits == 4:
        w /= np.where(peak == 0, 1, peak)
        explained, codes = np.zeros_like(peak), np.empty_like(w)
        for limit in CLIP_LIMITS:
            np.multiply(w, np.float32(limit), out=codes)
            np.rint(codes.clip(-8, 7, out=codes), out=codes)
            overlap = np.einsum("ij,ij->j", w, codes)
            # The least-squares scale for these codes, and how much of the group it explains.
            scale = overlap / np.maximum(np.einsum("ij,ij->j", codes, codes), 1)
            best = np.where(overlap * scale > explained, scale, best)
            explained = np.maximum(explained, overlap * scale)
    scales: Floats = (best * peak).reshape(len(chunk), -1)
    return scales


def _narrowed(scales: Floats) -> NDArray[Any]:
    """Returns 16-bit scales, unless the tensor's scales lie outside their range."""
    sizes = np.abs(scales)
    return scales.astype(np.float16) if sizes.mean() > 6e-5 and sizes.max() < 6e4 else scales


def _codes(chunk: NDArray[Any], scales: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    centre = 1 << bits - 1
    steps = np.where(scales == 0, np.inf, scales).astype(np.float32)[..., None]
    codes = chunk.astype(np.float32, copy=False).reshape(*scales.shape, -1) / steps
    np.rint(codes, out=codes).clip(-centre, centre - 1, out=codes)
    unsigned = codes.astype(np.int8).view(np.uint8).reshape(chunk.shape) + np.uint8(centre)
    return pack_nibbles(unsigned) if bits == 4 else unsigned
