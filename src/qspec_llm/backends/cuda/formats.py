"""Widens the formats that the kernels lack to ones that they have, with the same values.

The kernels read floats, 8-bit codes, and one or two planes of evenly spaced 4-bit codes, with one
scale and perhaps one offset for each group.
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
    """As in a `Run`, but codes are signed, except those of a second plane."""

    form: int
    codes: NDArray[Any]
    second: NDArray[np.uint8] | None = None
    scales: NDArray[Any] | None = None
    offsets: NDArray[Any] | None = None


def widen(run: Run) -> Widened:
    scales, offsets = run.scales, run.offsets
    if run.bits == 16:
        return Widened(FLOATS, run.codes)
    if run.steps is not None:
        scales, offsets = run.group_scales(), run.group_offsets()
    if run.split:
        high, low = pack_nibbles(run.codes >> 4), pack_nibbles(run.codes & 15)
        return Widened(HALVES, high ^ NIBBLE_SIGNS, low, scales, offsets)
    if run.bits > 4 or run.levels:
        return Widened(BYTES, run.signed_codes(), None, scales, offsets)
    if run.counts_from_zero:  # Ours count from -8.
        scales, offsets = run.group_scales(), run.group_offsets()
        offsets = 8 * scales if offsets is None else 8 * scales + offsets
    form = NIBBLES if run.second is None else REFINED
    return Widened(form, run.codes ^ NIBBLE_SIGNS, run.second, scales, offsets)
