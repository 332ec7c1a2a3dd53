"""What a pass costs on this machine, learned from the passes that run anyway."""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

MEMORY = 600
"""Passes after which a measurement is forgotten, so that what it ruled out is tried again."""
EXACT_ROWS = 64
UNTRIED_SHARE = 0.5
"""Until it has run, a narrower pass is assumed to cost this share of the verifier's."""
ATTENTION_OVERHEAD = 32
"""The fixed cost of one sequence's attention, in cached tokens."""


class Work(NamedTuple):
    """The size of a pass."""

    rows: int
    reads: int
    """Cached tokens that attention reads, summed over the sequences."""
    row_reads: int
    """The same, counted once for each row."""

    @classmethod
    def of(cls, sizes: list[tuple[int, int]]) -> "Work":
        """From each sequence's rows and the cached tokens that they see."""
        rows = reads = row_reads = 0
        for count, context in sizes:
            rows += count
            reads += context + ATTENTION_OVERHEAD
            row_reads += count * (context + ATTENTION_OVERHEAD)
        return cls(rows, reads, row_reads)

    def plus_row(self, context: int) -> "Work":
        return Work(self.rows + 1, self.reads, self.row_reads + context + ATTENTION_OVERHEAD)


@dataclass(slots=True)
class _Point:
    cost: float
    samples: int
    last_seen: int


class _Curve:
    """Cost against rows. Between its points it errs towards the least that the cost could be."""

    def __init__(self) -> None:
        self.points: dict[int, _Point] = {}
        self._rows: list[int] = []

    def at(self, rows: int) -> float:
        if point := self.points.get(rows):
            return point.cost
        # More rows never cost less in all, nor more apiece.
        index, below, cost = bisect_left(self._rows, rows), 0, 0.0
        if index:
            # Hoping for free rows is held to twice as many as have been seen, to keep tries cheap.
            below = self._rows[index - 1]
            cost = self.points[below].cost * (
                max(1, rows / (2 * below)) if index == len(self._rows) else 1
            )
        if index < len(self._rows):
            above = self._rows[index]
            straight = cost + (self.points[above].cost - cost) * (rows - below) / (above - below)
            cost = max(cost, self.points[above].cost * rows / above)
            cost = max(cost, (cost + straight) / 2)
        return cost

    def record(self, rows: int, cost: float, now: int) -> float:
        """Returns the ratio of this cost to a settled estimate, or 1."""
        if rows > EXACT_ROWS:
            rounded = 1 << rows.bit_length() - 1
            rows, cost = max(rounded, EXACT_ROWS + 1), cost * rounded / rows
        point = self.points.get(rows)
        if point is None:
            self.points[rows] = _Point(cost, 1, now)
            self._rows = sorted(self.points)
            return 1.0
        point.samples += 1
        point.last_seen = now
        ratio = cost / point.cost
        if point.samples <= 3 and ratio < 0.7:  # A cold or interrupted pass is only ever too slow.
            point.cost = cost
            return 1.0
        ratio = min(max(ratio, 0.7), 1.3)
        point.cost *= ratio ** max(1 / point.samples, 0.08)
        return ratio if point.samples > 3 else 1.0

    def forget(self, now: int, keep_largest: bool) -> None:
        # A single measurement may be a fluke, so it is kept for less time.
        self.points = {
            rows: point
            for rows, point in self.points.items()
            if now - point.last_seen < MEMORY * min(point.samples + 1, 4) // 4
            or (keep_largest and rows == self._rows[-1])
        }
        self._rows = sorted(self.points)


class PassCosts:
    """Seconds, as linear layers by width and rows plus attention by rows and cached tokens.

    What has not been measured is guessed low, so that it gets tried and then is measured.
    """

    def __init__(self, verifier_bits: int) -> None:
        self._verifier_bits = verifier_bits
        self._linear: defaultdict[int, _Curve] = defaultdict(_Curve)
        self._attention = _Curve()
        self._load = 1.0
        """Scales every cost, so that a busier machine does not make idle options look cheap."""
        self._passes = 0

    @property
    def known(self) -> bool:
        return bool(self._linear[self._verifier_bits].points)

    def settled(self, bits: int) -> bool:
        """Whether this width has run often enough for its cost to be relied on."""
        return sum(point.samples for point in self._linear[bits].points.values()) >= 16

    def predict(self, bits: int, work: Work) -> float:
        curve, verifier = self._linear[bits], self._linear[self._verifier_bits]
        if curve is verifier or work.rows in curve.points:
            linear = curve.at(work.rows)
        elif near := min(curve.points, key=lambda r: max(r / work.rows, work.rows / r), default=0):
            share = min(curve.at(near) / max(verifier.at(near), 1e-12), 1.0)
            linear = max(verifier.at(work.rows) * share, curve.at(work.rows))
        else:
            linear = verifier.at(work.rows) * UNTRIED_SHARE
        rows, remainder = divmod(work.row_reads, work.reads)
        attention = self._attention.at(rows) * (work.reads - remainder)
        if remainder:
            attention += self._attention.at(rows + 1) * remainder
        return (linear + attention) * self._load

    def record(self, bits: int, work: Work, seconds: float, attention_seconds: float) -> None:
        self._passes += 1
        linear = max(seconds - attention_seconds, 1e-9) / self._load
        attention = max(attention_seconds, 1e-12) / self._load / work.reads
        self._attention.record(round(work.row_reads / work.reads), attention, self._passes)
        self._load *= self._linear[bits].record(work.rows, linear, self._passes) ** 0.25
        if self._passes % 50 == 0:
            # The largest pass, usually a prompt's, shows the least that a row can cost.
            self._attention.forget(self._passes, keep_largest=True)
            for width, curve in self._linear.items():
                curve.forget(self._passes, keep_largest=width == self._verifier_bits)
