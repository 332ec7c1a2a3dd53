"""Which sequences run and which wait, and whose turn it is. Requests share the seats equally."""

from collections import OrderedDict, deque
from collections.abc import Iterator

from qspec_llm.engine.sequence import Sequence


class Waiting:
    """A line of requests, each with its own line of sequences."""

    def __init__(self) -> None:
        self._lines: OrderedDict[int, deque[Sequence]] = OrderedDict()
        self._count = 0  # Other threads ask for the length while the lines change.

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Sequence]:
        return (sequence for line in self._lines.values() for sequence in line)

    def heads(self) -> Iterator[Sequence]:
        """The next sequence of each request."""
        return (line[0] for line in self._lines.values())

    def head(self, request: int) -> Sequence | None:
        return self._lines[request][0] if request in self._lines else None

    def append(self, sequence: Sequence) -> None:
        self._lines.setdefault(sequence.request_id, deque()).append(sequence)
        self._count += 1

    def put_first(self, sequence: Sequence) -> None:
        self._lines.setdefault(sequence.request_id, deque()).appendleft(sequence)
        self._lines.move_to_end(sequence.request_id, last=False)
        self._count += 1

    def send_back(self, request: int) -> None:
        if request in self._lines:
            self._lines.move_to_end(request)

    def remove(self, sequence: Sequence) -> None:
        line = self._lines[sequence.request_id]
        line.remove(sequence)
        if not line:
            del self._lines[sequence.request_id]
        self._count -= 1


class Seats:
    def __init__(self, size: int) -> None:
        self.waiting = Waiting()
        self.running: list[Sequence] = []
        """Oldest first."""
        self._size = size
        self._held: dict[int, list[Sequence]] = {}

    @property
    def full(self) -> bool:
        return len(self.running) >= self._size

    def seat(self, sequence: Sequence) -> None:
        self.waiting.remove(sequence)
        self.running.append(sequence)
        self._held.setdefault(sequence.request_id, []).append(sequence)

    def unseat(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        held = self._held[sequence.request_id]
        held.remove(sequence)
        if not held:
            del self._held[sequence.request_id]

    def next_in_line(self) -> Sequence:
        """Of the request that holds the fewest seats. Among equals, the first to come."""
        # Only so many requests hold seats, so this stops early however long the line is.
        for head in self.waiting.heads():
            if head.request_id not in self._held:
                return head
        return min(self.waiting.heads(), key=self._share)

    def next_of_the_seated(self) -> Sequence | None:
        """The same, among the requests that run already."""
        heads = filter(None, map(self.waiting.head, self._held))
        return min(heads, key=self._share, default=None)

    def first_to_give_way(self) -> Sequence:
        """The youngest of the request that holds the most. The oldest of all always goes on."""
        return max(reversed(self.running), key=self._share)

    def owed_to(self, sequence: Sequence) -> list[Sequence]:
        """Those that a waiting sequence may displace, youngest first.

        They are of the request that holds the most, which keeps as many as the newcomer's will
        have. So it never has a claim to take them back.
        """
        most: list[Sequence] = max(self._held.values(), key=len, default=[])
        return most[self._share(sequence) + 1 :][::-1]

    def _share(self, sequence: Sequence) -> int:
        return len(self._held.get(sequence.request_id, ()))
