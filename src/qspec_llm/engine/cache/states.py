"""The slots of recurrent states: one for each running sequence, and saved ones for later prompts.

A state cannot be taken back to an earlier position, so cached pages serve a prompt only as far as
a state was saved. Each is as large as a thousand or two cached tokens, so few are kept.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from qspec_llm.core.rows import PAGE_TOKENS, UNCOMMITTED_ROWS
from qspec_llm.engine.cache.pages import PagePool
from qspec_llm.engine.cache.pool import CachePool, Claim, PrefixHit
from qspec_llm.engine.sequence import Sequence

SAVED_STATES = 16
"""At most this many wait for a later prompt."""
OPENING_TOKENS = 8
"""A template ends a prompt with a few tokens that it leaves out when the turn is history."""
QUESTION_TOKENS = 256
LONG_PROMPT = 1024
"""Such a prompt is also saved a question's length from its end, for other questions on its text."""
ANSWER_STEP = 128
"""An answer's state is saved so often, each time in place of the last."""
NONE = -1


@dataclass(slots=True)
class _SavePoints:
    in_prompt: list[int]
    """The state is still to be saved at these positions."""
    in_answer: int = 0
    """The answer's state was last saved here."""


class StateSlots(CachePool):
    def __init__(self, slots: int, prefix_caching: bool) -> None:
        self.entries = PagePool(slots, SAVED_STATES)
        self._saving = prefix_caching and slots > 1
        self._points: dict[Sequence, _SavePoints] = {}
        self._turn_starts: set[int] = set()
        """These slots were saved in the prompt that began a turn."""

    def servable(self, has: Callable[[int], bool], limit: int) -> set[int]:
        return {0, *(page + 1 for page in range(limit) if has(page))}

    def awaits(self, sequence: Sequence, hit: PrefixHit, running: Iterable[Sequence]) -> bool:
        return any(
            hit.pages < position // PAGE_TOKENS <= hit.matched
            and _key(other, position) == _key(sequence, position)
            for other in running
            for position in self._points[other].in_prompt
        )

    def needed(self, pages: int) -> range:
        return range(pages)[-1:]

    def new_entries(self, sequence: Sequence, pages: int) -> int:
        return 1

    def start(self, sequence: Sequence, claim: Claim, hit: PrefixHit) -> None:
        # Many templates drop a turn's reasoning once it ends, so the next turn parts from this one
        # at its start. However many tool calls save states until then, that one must outlive them,
        # and so must the first, which other conversations may share.
        saved = list(self._saved(sequence, hit.pages).values())
        for slot in saved[:1] + [slot for slot in saved if slot in self._turn_starts][-1:]:
            self.entries.touch(slot)
        sequence.state = self.entries.take()
        sequence.restore = claim.hits[0] if claim.hits else NONE
        # Where the matched pages end, two prompts have parted, and more may.
        wanted = {hit.matched * PAGE_TOKENS, sequence.prompt_length - OPENING_TOKENS}
        if sequence.prompt_length >= LONG_PROMPT:
            wanted.add(sequence.prompt_length - QUESTION_TOKENS)
        edges = sorted({position - position % PAGE_TOKENS for position in wanted if self._saving})
        self._points[sequence] = _SavePoints([e for e in edges if e > sequence.num_computed_tokens])

    def held(self, sequence: Sequence) -> list[int]:
        return [sequence.state, *self._borrowed(sequence)] if sequence in self._points else []

    def prepare(self, sequence: Sequence, count: int) -> None:
        points, start = self._points[sequence], sequence.num_computed_tokens
        due = {position for position in points.in_prompt if position <= start + count}
        del points.in_prompt[: len(due)]
        step = (start + count) // ANSWER_STEP * ANSWER_STEP
        if self._saving and step >= start and step > max(points.in_answer, sequence.prompt_length):
            if points.in_answer:
                self.entries.withdraw(_key(sequence, points.in_answer))
            due.add(step)
            points.in_answer = step
        for position in sorted(due):
            if self.entries.available and self.entries.find(_key(sequence, position)) is None:
                sequence.saves.append((position, self.entries.take()))

    def room_for_drafts(self, sequence: Sequence, wanted: int) -> int:
        """No draft passes a position at which the state is to be saved."""
        to_step = ANSWER_STEP - len(sequence.tokens) % ANSWER_STEP
        return min(wanted, UNCOMMITTED_ROWS - 1, to_step)

    def advance(self, sequence: Sequence, filled: range) -> None:
        for position, slot in sequence.saves:
            self.entries.publish(slot, _key(sequence, position))
            self._turn_starts.discard(slot)
            if position <= sequence.prompt_length and not sequence.continues_turn:
                self._turn_starts.add(slot)
        self.entries.release(self._borrowed(sequence))
        sequence.restore, sequence.saves = NONE, []

    def lasting(self, sequence: Sequence, filled: range) -> Iterable[int]:
        """An answer's states replace one another, so only the last goes to disk."""
        return range(filled.start, min(filled.stop, sequence.prompt_length // PAGE_TOKENS))

    def lasting_at_end(self, sequence: Sequence) -> Iterable[int]:
        points = self._points.get(sequence)
        return self.needed(points.in_answer // PAGE_TOKENS if points else 0)

    def release(self, sequence: Sequence) -> None:
        self.entries.release(self.held(sequence))
        self._points.pop(sequence, None)
        sequence.restore, sequence.saves = NONE, []

    def _saved(self, sequence: Sequence, limit: int) -> dict[int, int]:
        """Maps the lengths in pages at which the sequence's state is saved to their slots."""
        slots = (self.entries.find(sequence.page_key(page)) for page in range(limit))
        return {pages: slot for pages, slot in enumerate(slots, 1) if slot is not None}

    def _borrowed(self, sequence: Sequence) -> list[int]:
        """Lists the slots that it holds for one pass. The first is the last to be evicted."""
        restored = [] if sequence.restore == NONE else [sequence.restore]
        return [*restored, *(slot for _, slot in reversed(sequence.saves))]


def _key(sequence: Sequence, position: int) -> bytes:
    return sequence.page_key(position // PAGE_TOKENS - 1)
