"""Rounds one group of inputs on several grids side by side, and keeps each output's best."""

from typing import NamedTuple

import numpy as np

from qspec_llm.backends.cpu import backend as cpu
from qspec_llm.core.matrix import Floats
from qspec_llm.quantize.device import Array, ArrayDevice

PEAK_PLACES = (6.9, 9.4)
"""With no zero point, a group's largest weight is placed between these codes. Past 8 it clips."""
RANGE_STEPS = (14.5, 17.3)
"""With zero points, the fewest and the most steps that a group's range is cut into."""
GOLDEN_RATIO = (5**0.5 - 1) / 2
"""Its multiples spread evenly between 0 and 1, however many are taken."""
TINY = 1e-30


class Rounded(NamedTuple):
    codes: Array
    """The signed codes, as floats: [inputs, outputs]."""
    scales: Array
    zero_points: Array
    """Zeros where there are none. Both hold values that 16-bit floats can."""
    values: Array
    """The weights that all these stand for."""


class Search(NamedTuple):
    """What rounding on every grid takes. Tables have a column for each output or input."""

    centre: int
    """Codes run from minus this to just below it."""
    aims: Array
    """What each input should come to while every later one is zero."""
    totals: Array
    """How much of a zero point each aim holds."""
    inverses: Array
    """The reciprocal of each grid's step."""
    shifts: Array
    """Each grid's zero point, in steps."""
    recurrence: Array
    """What the codes of later inputs add to an aim, in steps."""
    pivots: Array
    """With the recurrence, these make up the factor by which errors are weighed."""
    level: Array
    """The unit vector in which a zero point moves weighed codes, or zeros if there is none."""


class GroupSearch:
    """Makes |factor' (rounded - weights)| small, for any outputs. `factor` is lower triangular."""

    def __init__(
        self, device: ArrayDevice, factor: Array, bits: int, zero_points: bool, grids: int
    ) -> None:
        self._device, self._zero_points, self.centre = device, zero_points, 2 ** (bits - 1)
        pivots = device.xp.diagonal(factor)
        self._feedback = (factor / pivots).T
        self._totals, self._pivots = self._feedback.sum(1), pivots / pivots.max()
        self._recurrence = device.put(2 * np.eye(len(factor), dtype=np.float32)) - self._feedback

        # Each grid is judged with the scale and the zero point that suit its codes best.
        metric = factor.T / pivots.max()
        level = metric.sum(1)
        self._averaging = level @ metric / (level @ level)
        self._level = level * (zero_points / (level @ level) ** 0.5)

        places = _spread(PEAK_PLACES, grids) if bits == 4 else np.full((1, 1), 127, np.float32)
        self._places = device.put(_spread(RANGE_STEPS, grids) if zero_points else places)
        shifts = (np.arange(grids, dtype=np.float32)[:, None] * GOLDEN_RATIO + 0.5) % 1
        self._shifts = device.put(shifts)

    def round(self, weights: Array) -> Rounded:
        device, xp = self._device, self._device.xp
        steps, middles = self._grids(weights)
        inverses = 1 / xp.where(steps == 0, xp.inf, steps)
        search = Search(
            centre=self.centre,
            aims=self._feedback @ weights,
            totals=self._totals,
            inverses=inverses,
            shifts=middles * inverses,
            recurrence=self._recurrence,
            pivots=self._pivots,
            level=self._level,
        )
        codes, scales = search_natively(search) if xp is np else search_in_arrays(device, search)
        scales, zero_points = _as_halves(device, scales), device.zeros(len(scales))
        values = codes * scales
        if self._zero_points:
            zero_points = _as_halves(device, self._averaging @ (weights - values))
            values += zero_points
        return Rounded(codes, scales, zero_points, values)

    def _grids(self, weights: Array) -> tuple[Array, Array | int]:
        """The step of each grid, and the value of its code 0: [grids, outputs]."""
        xp = self._device.xp
        high, low = xp.amax(weights, 0), xp.amin(weights, 0)
        if self._zero_points:
            steps = (high - low) / self._places
            return steps, (high + low) / 2 + steps * self._shifts
        # The largest weight takes the negative end of the grid, which has one more code.
        return xp.where(high > -low, -high, -low) / self._places, 0


def search_in_arrays(device: ArrayDevice, search: Search) -> tuple[Array, Array]:
    """Each output's best codes and their scale. This defines the search, and runs it on a GPU."""
    xp, (inputs, outputs) = device.xp, search.aims.shape
    # Row j holds what input j should come to, in steps, until its code takes that place.
    codes = search.aims[:, None] * search.inverses - search.totals[:, None, None] * search.shifts
    codes = codes.reshape(inputs, -1)
    lowest, highest = device.put(np.array([-search.centre, search.centre - 1], np.float32))
    for j in reversed(range(inputs)):
        codes[j] = (search.recurrence[j, j:] @ codes[j:]).round().clip(lowest, highest)

    def weighed(rows: Array) -> Array:
        """What a zero point could make up for does not count."""
        rows = search.pivots[:, None] * rows
        return rows - search.level[:, None] * (search.level @ rows)

    seen = weighed(2 * codes - search.recurrence @ codes).reshape(inputs, -1, outputs)
    overlaps = xp.einsum("igo,io->go", seen, weighed(search.aims))
    scales = overlaps / (xp.einsum("igo,igo->go", seen, seen) + TINY)
    best = xp.argmax(overlaps * scales, 0) * outputs + device.put(np.arange(outputs))
    return codes[:, best], scales.reshape(-1)[best]


def search_natively(search: Search) -> tuple[Floats, Floats]:
    tables = [np.ascontiguousarray(table, np.float32) for table in search[1:]]
    codes = np.empty(search.aims.shape, np.float32)
    scales = np.empty(codes.shape[1], np.float32)
    cpu.search_grids(Search(search.centre, *tables), codes, scales)
    return codes, scales


def _spread(ends: tuple[float, float], count: int) -> Floats:
    """The middles of `count` equal parts."""
    return np.linspace(*ends, 2 * count + 1, dtype=np.float32)[1::2, None]


def _as_halves(device: ArrayDevice, values: Array) -> Array:
    xp = device.xp
    return xp.asarray(xp.asarray(values, dtype=xp.float16), dtype=xp.float32)
