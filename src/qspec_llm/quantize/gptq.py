"""Error-compensated rounding: each column also makes up for the errors made before it.

With inputs X, a wanted change D in the outputs and H = X'X = LL', the change E in the weights
should minimise |XE - D|, which is |L'E - B| for B = inverse(L) X'D. L' is triangular, so the
inputs are rounded from the last to the first. Everything here is [inputs, outputs].

Outputs do not depend on one another, so a task rounds one chunk of them over one span of inputs.
"""

from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qspec_llm.core.matrix import Floats, Matrix, Run
from qspec_llm.quantize.device import Array, ArrayDevice, blocks
from qspec_llm.quantize.grids import GroupSearch
from qspec_llm.quantize.hessian import arranged_sums, factorise, solve
from qspec_llm.quantize.methods import Arrangement
from qspec_llm.quantize.moments import Moments, columns

QUICK_GRIDS, FULL_GRIDS = 4, 16
"""Each group tries this many grids, or twice as many if it has a zero point."""
SPAN = 1024
"""About this many inputs make up for one another in the quick form, whose cost is then linear."""
CHUNK_TRIALS = 1 << 13
"""A chunk has this many outputs times grids, so that a group's tables stay in cache."""
PANEL = 128


def round_quickly(
    weights: Floats, moments: Moments, arrangement: Arrangement, group: int
) -> "Rounding":
    """Starts to round for this op's own outputs, a span of inputs at a time, from sampled rows."""
    workers, alone = moments.device.workers, moments.device.alone()
    rounding = Rounding(alone, weights.shape, arrangement, group, QUICK_GRIDS)

    def prepare(span: slice) -> _Span:
        inputs, own = _part(arrangement, span)
        bits = rounding.bits[span.start // group : span.stop // group]
        found = factorise(alone, lambda: moments.hessian_among(inputs), moments.rows, own, bits)
        return rounding.span(span.start, *found)

    def fill(span: slice, prepared: Future[_Span], outputs: slice) -> None:
        inputs, own = _part(arrangement, span)
        rounding.fill(prepared.result(), outputs, own.apply(columns(weights[outputs], inputs)))

    width, unit = weights.shape[1], int(np.lcm(group, arrangement.hadamard or 1))
    count = max((width + SPAN // 2 - 1) // SPAN, 1)
    parts = np.array_split(np.arange(0, width, unit), min(count, width // unit))
    spans = [slice(int(starts[0]), int(starts[-1]) + unit) for starts in parts]
    for span, prepared in [(span, workers.submit(prepare, span)) for span in spans]:
        rounding.tasks += [workers.submit(fill, span, prepared, c) for c in rounding.chunks()]
    return rounding


def round_with_compensation(
    weights: Floats, moments: Moments, arrangement: Arrangement, group: int, residual: bool
) -> Matrix:
    """Uses up `moments`. Its drifts are in the outputs if `residual`, else in the inputs."""
    device = moments.device
    rounding = Rounding(device.alone(), weights.shape, arrangement, group, FULL_GRIDS)
    order, factor = factorise(
        device, moments.take_hessian, moments.rows, arrangement, rounding.bits
    )
    drifts = []
    while moments.drifts:
        arranged = arranged_sums(device, moments.drifts.pop(), arrangement)[device.put(order)]
        drifts.append(solve(device, factor, arranged))
    span = rounding.span(0, order, factor)

    def fill(outputs: slice) -> None:
        own = weights[outputs]
        halves = [d[:, outputs] if residual else d @ device.put(own).T for d in drifts]
        rounding.fill(span, outputs, arrangement.apply(own), _trusted(device, *halves))

    device.each(fill, rounding.chunks())
    return rounding.matrix()


class _Group(NamedTuple):
    number: int
    """This is its place among the matrix's groups."""
    search: GroupSearch
    inverse: Array
    """The inverse of its corner of L'."""
    packing: Array
    """Multiplying by this puts codes back in their own order, and adds them up to bytes."""


class _Span(NamedTuple):
    """All that the chunks of outputs share, for the inputs that make up for one another."""

    order: NDArray[np.int64]
    feedback: Array
    """Below the groups' corners, this is how far an input's error moves an earlier weight."""
    groups: list[_Group]


class Rounding:
    """A matrix whose codes are filled in chunk by chunk."""

    def __init__(
        self,
        device: ArrayDevice,
        shape: tuple[int, ...],
        arrangement: Arrangement,
        group: int,
        grids: int,
    ) -> None:
        self._device, self._arrangement, self._group = device, arrangement, group
        self._grids = 2 * grids if arrangement.zero_points else grids
        self.bits = np.concatenate([[b] * (width // group) for b, width in arrangement.runs])
        """Each group's bit width."""
        self.tasks: list[Future[None]] = []
        self._edges = np.concatenate([[0], np.cumsum(self.bits * group // 8)])
        """Each group's codes start at this byte of a row."""
        self._codes = np.empty((shape[0], self._edges[-1]), np.uint8)
        self._scales, self._zero_points = np.empty((2, shape[0], len(self.bits)), np.float16)

    def chunks(self) -> list[slice]:
        outputs = len(self._scales)
        count = -(-outputs * self._grids // CHUNK_TRIALS)
        return [slice(i * outputs // count, (i + 1) * outputs // count) for i in range(count)]

    def span(self, first: int, order: NDArray[np.int64], factor: Array) -> _Span:
        """Uses up `factor`. `order` counts from the input `first`."""
        device, size, groups = self._device, self._group, []
        for rows in blocks(len(order), size):
            number, corner = (first + order[rows.start]) // size, device.xp.tril(factor[rows, rows])
            bits = int(self.bits[number])
            zero_points = self._arrangement.zero_points and bits == 4
            search = GroupSearch(device, corner, bits, zero_points, self._grids)
            byte, shift = np.divmod(order[rows] % size * bits, 8)
            packing = np.zeros((size, size * bits // 8), np.float32)
            packing[np.arange(size), byte] = 1 << shift
            inverse = device.xp.linalg.inv(corner)
            factor[rows.stop :, rows] = factor[rows.stop :, rows] @ inverse
            groups.append(_Group(int(number), search, inverse.T, device.put(packing)))
        return _Span(order, factor, groups)

    def fill(self, span: _Span, outputs: slice, arranged: Floats, wanted: Array = None) -> None:
        """`arranged` has the span's weights for `outputs`."""
        device = self._device
        # Each group's weights give way to what rounding took from them.
        table = device.put(arranged[span.order])
        del arranged
        for rows, group, ideal in self._backwards(span, table):
            if wanted is not None:
                ideal += group.inverse @ wanted[rows]
            found = group.search.round(ideal)
            table[rows] -= found.values
            packed = found.codes.T @ group.packing
            packed += group.search.centre * group.packing[:, 0].sum()
            first, end = self._edges[group.number : group.number + 2]
            self._codes[outputs, first:end] = device.get(packed)
            self._scales[outputs, group.number] = device.get(found.scales)
            self._zero_points[outputs, group.number] = device.get(found.zero_points)

    def _backwards(self, span: _Span, table: Array) -> Iterator[tuple[slice, _Group, Array]]:
        """Yields each group with the weights that would make up for the later errors in `table`.

        The errors beyond a panel come in by one product, since BLAS is slow on a group's few rows.
        """
        feedback, size = span.feedback, self._group
        for panel in reversed(blocks(len(table), size * -(-PANEL // size))):
            ideals = feedback[panel.stop :, panel].T @ table[panel.stop :]
            ideals += table[panel]
            for rows in reversed(blocks(panel.stop, size, panel.start)):
                ideal = ideals[rows.start - panel.start : rows.stop - panel.start]
                if (between := slice(rows.stop, panel.stop)).start < between.stop:
                    ideal += feedback[between, rows].T @ table[between]
                yield rows, span.groups[rows.start // size], ideal

    def is_done(self) -> bool:
        return all(task.done() for task in self.tasks)

    def matrix(self) -> Matrix:
        """Waits for the tasks."""
        for task in self.tasks:
            task.result()
        runs, first = [], 0
        for bits, width in self._arrangement.runs:
            groups = slice(first, first := first + width // self._group)
            codes = self._codes[:, self._edges[groups.start] : self._edges[groups.stop]]
            shifted = self._arrangement.zero_points and bits == 4
            zero_points = self._zero_points[:, groups] if shifted else None
            runs.append(Run(bits, codes, self._scales[:, groups], zero_points))
        return self._arrangement.matrix(runs)


def _part(arrangement: Arrangement, span: slice) -> tuple[slice | NDArray[np.int32], Arrangement]:
    """The inputs that end up in a span, and what is left to do once they have been picked."""
    inputs = span if arrangement.order is None else arrangement.order[span]
    return inputs, replace(arrangement, order=None, balance=arrangement.balance[span])


def _trusted(device: ArrayDevice, first: Array, second: Array) -> Array:
    """The sum of two halves' corrections, shrunk to the share on which they agree.

    Fitted in full, the chance part of each op's correction would add up over the layers.
    """
    shape = first.shape
    first, second = first.reshape(len(first) // 32, -1), second.reshape(len(first) // 32, -1)
    total = first + second
    share = 4 * (first * second).sum(1) / ((total * total).sum(1) + 1e-30)
    return (total * device.xp.clip(share, 0, 1)[:, None]).reshape(shape)
