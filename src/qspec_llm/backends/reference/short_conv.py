"""What the short convolution means."""

import numpy as np

from qspec_llm.core.matrix import Floats, Weights
from qspec_llm.core.ops import ShortConv
from qspec_llm.core.rows import UNCOMMITTED_ROWS, Segment

PastInputs = dict[int, dict[int, Floats]]
"""Each slot holds the convolution's latest inputs, by position."""


def short_conv(
    op: ShortConv, weights: Weights, slots: PastInputs, segment: Segment, x: Floats
) -> Floats:
    out_gate: Floats | float = 1
    if op.gated:
        in_gate, out_gate, x = np.split(x, 3, axis=1)
        x = in_gate * x
    known = slots.get(segment.restore if segment.restore >= 0 else segment.state, {})
    inputs = {at: row for at, row in known.items() if at < segment.start}
    inputs.update(enumerate(x.copy(), segment.start))
    kept = op.reach + UNCOMMITTED_ROWS
    for end, slot in (*segment.saves, (segment.end, segment.state)):
        slots[slot] = {at: row for at, row in inputs.items() if end - kept <= at < end}

    (rows, width), read = x.shape, range(segment.start - op.reach, segment.end)
    zeros = np.zeros(width, np.float32)
    seen = np.stack([zeros if at < 0 else inputs[at] for at in read])
    total = np.tile(weights.vector(op.bias, width) if op.bias else zeros, (rows, 1))
    for tap, factors in enumerate(weights.vector(op.weights, width * op.taps).reshape(width, -1).T):
        total += factors * seen[tap * op.dilation :][:rows]
    total *= out_gate
    return total
