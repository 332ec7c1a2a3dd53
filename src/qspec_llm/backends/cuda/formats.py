"""Widens the formats that the kernels lack to ones that they have, with the same values.

The kernels read floats, 8-bit codes, and one or two planes of evenly spaced 4-bit codes, with one
scale and perhaps one zero point for each group.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qspec_llm.backends.cuda.kernels import packed
from qspec_llm.core.matrix import Run, pack_nibbles

FLOATS, BYTES, NIBBLES, REFINED, HALVES, HIGH_HALF = (form.value for form in packed.FORMS)
NIBBLE_SIGNS = 0x88
"""Flipping the top bit of an offset code gives its two's complement."""


class Widened(NamedTuple):
    """A `Run` whose codes are signed, except those of a second plane."""

    form: int
    codes: NDArray[Any]
    second: NDArray[np.uint8] | None = None
    scales: NDArray[Any] | None = None
    zero_points: NDArray[Any] | None = None


def widen(run: Run) -> Widened:
    scales, zero_points = run.scales, run.zero_points
    if run.bits == 16:
        return Widened(FLOATS, run.codes)
    if run.steps is not None or run.has_exponents:
        scales, zero_points = run.group_scales(), run.group_zero_points()
    if run.split:
        high, low = pack_nibbles(run.codes >> 4), pack_nibbles(run.codes & 15)
        return Widened(HALVES, high ^ NIBBLE_SIGNS, low, scales, zero_points)
    if run.bits > 4 or run.levels:
        return Widened(BYTES, run.signed_codes(), None, scales, zero_points)
    if run.counts_from_zero:  # Ours count from -8.
        scales, zero_points = run.group_scales(), run.group_zero_points()
        zero_points = 8 * scales if zero_points is None else 8 * scales + zero_points
    form = NIBBLES if run.second is None else REFINED
    return Widened(form, run.codes ^ NIBBLE_SIGNS, run.second, scales, zero_points)
