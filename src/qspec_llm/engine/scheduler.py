"""Continuous batching, in which groups share the running slots, the pages and a pass's rows."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import TypeVar

from qspec_llm.core.options import EngineOptions
from qspec_llm.engine.cache.manager import KVCacheManager
from qspec_llm.engine.queues import Queues
from qspec_llm.engine.sequence import Sequence

MAX_SCORED_ROWS = 128
"""Each scored prompt row needs a whole row of logits, so a pass holds only so many."""
LONG_PREFILLS_AT_ONCE = 2
"""With one, a long prompt would shut others out. With many, each would finish as late as all."""

Claimant = TypeVar("Claimant")


class Scheduler:
    def __init__(
        self, cache: KVCacheManager, options: EngineOptions, on_release: Callable[[Sequence], None]
    ) -> None:
        """`on_release` hears of each sequence that ends or is preempted."""
        self._cache, self._on_release = cache, on_release
        self.max_rows = options.max_num_batched_tokens
        self._queues = Queues(min(options.max_num_seqs, self.max_rows))  # A slot needs a row.
        self.waiting, self.running = self._queues.waiting, self._queues.running
        self.preemptions = 0
        self.cached_tokens = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence not in self.running:
            self.waiting.remove(sequence)
            return
        if len(self.running) == 1:  # A lone slot can be shared only by turns.
            self.waiting.send_back(sequence.group)
        self._stop(sequence)

    def restart(self, sequence: Sequence) -> None:
        """Takes a running sequence's pages, and puts it first in line."""
        self._stop(sequence)
        self.waiting.put_first(sequence)

    def schedule(self) -> dict[Sequence, int]:
        """Returns how many known tokens each sequence runs this round, with their pages ready."""
        preemptions = self.preemptions
        for sequence in list(self.running):
            # A sequence that has just been preempted has no pages.
            while sequence.pages and not self._cache.grow(sequence):
                self._preempt(self._queues.next_to_preempt())
        if preemptions == self.preemptions:  # Otherwise the cache is full.
            self._admit_waiting()
        counts = self._share_rows()
        for sequence, count in counts.items():
            self._cache.prepare(sequence, count)
        return counts

    def _admit_waiting(self) -> None:
        while self.waiting:
            first = self._queues.next_in_line()
            if self._admit(first, self._queues.preemptible_by(first)):
                continue
            # Another choice of a running request shares its prompt's pages, so it may still fit.
            # No new group passes `first`, which therefore gets its turn.
            other = None if self._queues.full else self._queues.next_of_running_groups()
            if other is None or other is first or not self._admit(other, []):
                return

    def _admit(self, sequence: Sequence, preemptible: list[Sequence]) -> bool:
        """Starts a sequence, in the place of as few of `preemptible` as will do."""
        if (self._queues.full and not preemptible) or not self._has_rows_for(sequence):
            return False
        admission = self._cache.admission(sequence, self.running)
        if admission is None:
            return False
        count = max(self._cache.preemptions_for(admission, preemptible), int(self._queues.full))
        if count > len(preemptible):
            return False
        self._cache.reserve(admission)
        for other in preemptible[:count]:
            self._preempt(other)
        if not self._cache.start(sequence, admission):
            return False
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.num_computed_tokens
            self.cached_tokens += sequence.num_computed_tokens
        self._queues.start(sequence)
        return True

    def _has_rows_for(self, sequence: Sequence) -> bool:
        """Tells whether the prefills under way leave it a part of the pass."""
        prefilling = Counter[Hashable]()
        for other in self.running:
            if other.pending > 1:
                prefilling[other.group] += other.pending
        most = self.max_rows / LONG_PREFILLS_AT_ONCE
        claimed = sum(min(rows, most) for rows in prefilling.values())
        return max(claimed, prefilling[sequence.group]) < self.max_rows

    def _share_rows(self) -> dict[Sequence, int]:
        """Shares equally between groups, and within a group to the oldest first."""
        wanted = {s: 1 if s.pending == 1 else self._cache.max_rows(s) for s in self.running}
        scored = {
            s: max(s.num_computed_tokens + rows - s.unscored, 0)
            for s, rows in wanted.items()
            if s.unscored is not None
        }
        if not scored and sum(wanted.values()) <= self.max_rows:
            return wanted
        for sequence, rows in _equal_shares(scored, MAX_SCORED_ROWS).items():
            wanted[sequence] -= scored[sequence] - rows
        by_group = Counter[Hashable]()
        for sequence, rows in wanted.items():
            by_group[sequence.group] += rows
        shares, counts = _equal_shares(by_group, self.max_rows), {}
        for sequence, rows in wanted.items():
            if count := min(rows, shares[sequence.group]):
                counts[sequence] = count
                shares[sequence.group] -= count
        return counts

    def _preempt(self, sequence: Sequence) -> None:
        self.restart(sequence)
        self.preemptions += 1

    def _stop(self, sequence: Sequence) -> None:
        self._queues.stop(sequence)
        self._cache.release(sequence)
        self._on_release(sequence)


def _equal_shares(wanted: dict[Claimant, int], total: int) -> dict[Claimant, int]:
    """What one does not want of its share goes to the others."""
    shares = {}
    for index, claimant in enumerate(sorted(wanted, key=wanted.__getitem__)):
        shares[claimant] = min(wanted[claimant], -(-total // (len(wanted) - index)))
        total -= shares[claimant]
    return shares
