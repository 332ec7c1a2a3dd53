"""Makes a round's drafts, as the planner directs, and tells it how they fared."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from qspec_llm.core.options import MAX_SPEC_TOKENS, DraftSpec
from qspec_llm.core.program import Program
from qspec_llm.core.results import Source
from qspec_llm.core.rows import (
    PAGE_TOKENS,
    Choice,
    KeptScores,
    PassResult,
    QueuedPass,
    Segment,
    pages_for,
)
from qspec_llm.engine.costs import Work
from qspec_llm.engine.drafts.lookup import Guesses, Lookup, Successors
from qspec_llm.engine.drafts.sparse import RECENT_PAGES, select_pages
from qspec_llm.engine.odds import Odds
from qspec_llm.engine.planner import BUDGETS, MAX_PASSES, Planner, Prospect, Variant
from qspec_llm.engine.sequence import Sequence

RunPass = Callable[[list[Segment], int], PassResult]
SubmitPass = Callable[[list[Segment], int], QueuedPass]
LEAST_CHANCE = 0.08
"""No guess that is less likely than this has ever paid for its row."""


@dataclass(eq=False, slots=True)
class Draft:
    """The tokens proposed for one sequence in one round."""

    sequence: Sequence
    room: int
    prospect: Prospect
    tokens: list[int] = field(default_factory=list)
    sources: list[Source] = field(default_factory=list)
    margins: list[float] = field(default_factory=list)
    """Of the leading tokens, which draft passes chose."""
    guesses: Guesses = field(default_factory=lambda: Guesses([], []))
    view: tuple[NDArray[np.int32] | None, tuple[KeptScores, int] | None, int] | None = None
    """A sparse pass's `blocks`, `best` and `tail`."""


class Drafter:
    def __init__(
        self,
        spec: DraftSpec,
        spec_tokens: int | None,
        program: Program,
        bits: int,
        submit: SubmitPass | None = None,
    ) -> None:
        """With a device's `submit`, page scores and a round's drafts stay on that device."""
        self.spec = spec
        self.planner = Planner(spec, bits)
        self.most = (spec_tokens or MAX_SPEC_TOKENS) if spec.name != "off" else 0
        """The most drafts that one sequence gets in a round."""
        self._fixed = spec_tokens is not None and not spec.auto
        self._program, self._bits = program, bits
        self._successors = Successors() if spec.auto or spec.lookup else None
        self._lookup_odds = (Odds(), Odds())  # Greedy and sampled text repeat at different rates.
        self._lookups: dict[Sequence, Lookup] = {}
        self._scores: dict[Sequence, NDArray[np.float32] | KeptScores] = {}
        self._variant: Variant | None = None
        self._submit = submit
        self._queued: list[tuple[list[Draft], list[Segment], QueuedPass]] = []
        self._passes: list[tuple[list[Segment], float]] = []
        self.last_round = self._passes
        """The segments and seconds of each pass in the latest round, the verifier's last."""
        self._host_seconds = 0.0

    def rests(self) -> bool:
        """Whether to leave `propose` out of this round."""
        if resting := self.planner.rests():
            self._variant = None
        return resting

    def propose(self, rooms: dict[Sequence, int], run: RunPass) -> dict[Sequence, Draft]:
        """Drafts for each sequence, at most as many as it has room for.

        On a device their tokens may be stand-ins, until `settle` is called after the verify pass.
        """
        start = time.perf_counter()
        drafts = [
            Draft(sequence, room, Prospect(len(sequence.tokens), sequence.sampling.temperature > 0))
            for sequence, room in rooms.items()
        ]
        self._queued, self._passes = [], []
        self._variant = variant = self.planner.begin([draft.prospect for draft in drafts])
        for draft in drafts:
            self._guess(draft)
        if variant is not None:
            active = [draft for draft in drafts if self._can_draft(draft, variant)]
            # A grammar, and lookup that was asked for by name, must see each token as it comes.
            blind = self._submit is not None and not self.spec.lookup
            if blind := blind and all(draft.sequence.constraint is None for draft in active):
                # Queued passes cannot carry guesses, so good guesses go in their place.
                active = [draft for draft in active if sum(draft.guesses.chances) < 1]
            for index in range(self.most if self._fixed else MAX_PASSES):
                active = [draft for draft in active if len(draft.tokens) < draft.room]
                # A draft that was asked for by name is made at least once a round.
                if active and not self._fixed and (index or self.spec.auto):
                    worth = self.planner.worth_a_pass(
                        variant,
                        [draft.prospect for draft in drafts],
                        [draft.prospect for draft in active],
                        [0.0 if blind else sum(draft.guesses.chances) for draft in active],
                    )
                    active = [draft for draft, pays in zip(active, worth, strict=True) if pays]
                if not active:
                    break
                if blind:
                    self._queue_pass(active, variant)
                else:
                    self._draft_pass(active, variant, run)
        self._add_guesses(drafts)
        self._host_seconds = max(time.perf_counter() - start - sum(s for _, s in self._passes), 0)
        return {draft.sequence: draft for draft in drafts}

    def settle(self) -> None:
        """Puts the tokens that queued passes chose in place of their stand-ins."""
        while self._queued:
            drafts, segments, queued = self._queued.pop(0)
            assert self._variant is not None
            result = queued.result()
            self._record_cost(self._variant.bits, segments, result)
            for draft, choice in zip(drafts, result.choices, strict=True):
                index = len(draft.margins)
                if choice.token < 0 or choice.token in draft.sequence.end_tokens:
                    del draft.tokens[index:], draft.sources[index:]
                elif index < len(draft.tokens):
                    draft.tokens[index] = choice.token
                    draft.margins.append(choice.margin)

    def ask_for_scores(self, sequence: Sequence, segment: Segment) -> None:
        """Has the verifier report its attention, if a sparse draft may follow."""
        end = segment.start + len(segment.tokens)
        likely = (
            self._variant.budget if self._variant else segment.start < sequence.prompt_length - 1
        )
        wanted = self.spec.sparse or (self.spec.auto and likely)
        if not (wanted and sequence.may_draft and segment.outputs and end > min(BUDGETS)):
            self._scores.pop(sequence, None)
        elif self._submit is not None:
            segment.keep = self._scores[sequence] = KeptScores(pages_for(end))
        else:
            shape = (self._program.layers, self._program.kv_heads, pages_for(end))
            segment.scores = self._scores[sequence] = np.empty(shape, np.float32)

    def observe(self, draft: Draft, choices: list[Choice]) -> int:
        """Learns from the verifier's choices, and returns how many drafts it agreed with."""
        agreed, start = 0, time.perf_counter()
        while agreed < len(draft.tokens) and draft.tokens[agreed] == choices[agreed].token:
            agreed += 1
        if self._variant is not None:
            for index, margin in enumerate(draft.margins[: agreed + 1]):
                self.planner.record_draft(self._variant, draft.prospect, margin, index < agreed)
        if self._successors is not None:
            lookup, path = self._lookup(draft.sequence), [-1, *draft.sequence.tokens[-2:]][-2:]
            path += draft.tokens
            # Rows after a rejection still show what the verifier would say there.
            for index, choice in enumerate(choices[: len(draft.tokens) + 1]):
                if choice.token < 0:
                    break
                if index <= agreed:
                    lookup.append(choice.token)
                self._successors.record(path[index], path[index + 1], choice.token)
        self._host_seconds += time.perf_counter() - start
        return agreed

    def finish_round(
        self, segments: list[Segment], result: PassResult, drafts: list[Draft], tokens: int
    ) -> None:
        """`tokens` is what the drafting sequences gained from this verify pass."""
        self._record_cost(self._bits, segments, result)
        self.last_round, self._passes = self._passes, []
        if drafts:
            used = {source for draft in drafts for source in draft.sources}
            names = [str(self._variant)] * ("draft" in used) + ["lookup"] * ("lookup" in used)
            # A pass that also held a prompt says nothing about the speed of decoding.
            alone = len(drafts) == len(segments)
            seconds = sum(seconds for _, seconds in self.last_round)
            self.planner.end("+".join(names) or "none", tokens * alone, seconds * alone)
            if alone:
                works = [_work(segments) for segments, _ in self.last_round]
                self.planner.charge([d.prospect for d in drafts], works, self._host_seconds)

    def forget(self, sequence: Sequence) -> None:
        self._lookups.pop(sequence, None)
        self._scores.pop(sequence, None)

    def _can_draft(self, draft: Draft, variant: Variant) -> bool:
        # With no scores yet, a named draft reads everything; the planner waits a round instead.
        dense = variant.reads(draft.prospect.context) == draft.prospect.context
        return dense or not self.spec.auto or draft.sequence in self._scores

    def _draft_pass(self, drafts: list[Draft], variant: Variant, run: RunPass) -> None:
        """One more token for each, and any looked-up tokens that the pass agrees with."""
        contexts = [variant.reads(draft.prospect.context) for draft in drafts]
        checked = self.planner.rows_worth_adding(
            variant.bits,
            Work.of([(1, context) for context in contexts]),
            contexts,
            [d.guesses.chances[: d.room - len(d.tokens) - 1] for d in drafts],
        )
        segments = [
            self._segment(draft, draft.guesses.tokens[:count], variant)
            for draft, count in zip(drafts, checked, strict=True)
        ]
        result = run(segments, variant.bits)
        self._record_cost(variant.bits, segments, result)

        first = 0
        for draft, segment in zip(drafts, segments, strict=True):
            choices = result.choices[first : (first := first + segment.outputs)]
            for choice, guess in zip(choices, [*segment.tokens[1:], None], strict=True):
                if choice.token < 0 or choice.token in draft.sequence.end_tokens:
                    draft.room = len(draft.tokens)  # The verifier's own token can end the answer.
                    break
                draft.tokens.append(choice.token)
                draft.sources.append("lookup" if choice.token == guess else "draft")
                draft.margins.append(choice.margin)
                chance = self.planner.agreement(variant, draft.prospect, choice.margin)
                draft.prospect.add_draft(chance)
                if choice.token != guess:
                    break
            self._guess(draft)

    def _queue_pass(self, drafts: list[Draft], variant: Variant) -> None:
        """One more token for each, which the host will not see until the round is over."""
        assert self._submit is not None
        segments = [self._segment(draft, [], variant) for draft in drafts]
        queued = self._submit(segments, variant.bits)
        self._queued.append((drafts, segments, queued))
        for draft, stand_in in zip(drafts, queued.stand_ins, strict=True):
            draft.tokens.append(stand_in)
            draft.sources.append("draft")
            draft.guesses = Guesses([], [])
            draft.prospect.add_draft(self.planner.agreement(variant, draft.prospect))

    def _segment(self, draft: Draft, guesses: list[int], variant: Variant) -> Segment:
        sequence, scores = draft.sequence, self._scores.get(draft.sequence)
        segment = sequence.segment(1, draft.tokens + guesses, skip=len(draft.tokens))
        budget = variant.reads(sequence.verified)
        if not draft.tokens and scores is not None and budget < sequence.verified:
            if isinstance(scores, KeptScores):  # The device makes the choice of `select_pages`.
                tail = min(sequence.verified // PAGE_TOKENS - RECENT_PAGES, scores.pages)
                draft.view = None, (scores, min(budget // PAGE_TOKENS - RECENT_PAGES, tail)), tail
            else:
                blocks, tail = select_pages(scores, sequence.verified, budget)
                draft.view = blocks, None, tail
        if draft.view:
            segment.blocks, segment.best, segment.tail = draft.view
        return segment

    def _guess(self, draft: Draft) -> None:
        if self._successors is None:
            return
        sequence, floor = draft.sequence, 0.0 if self._fixed else LEAST_CHANCE
        guesses = self._lookup(sequence).guess(draft.tokens, draft.room - len(draft.tokens), floor)
        tokens = guesses.tokens
        count = next((i for i, t in enumerate(tokens) if t in sequence.end_tokens), len(tokens))
        if count and sequence.constraint is not None:
            count = sequence.constraint.allowed(draft.tokens + tokens[:count]) - len(draft.tokens)
        del tokens[count:], guesses.chances[count:]
        draft.guesses = guesses
        self.planner.record_lookup(sum(guesses.chances))

    def _add_guesses(self, drafts: list[Draft]) -> None:
        counts = [len(draft.guesses.tokens) for draft in drafts]
        if not self._fixed and any(counts):
            counts = self.planner.rows_worth_adding(
                self._bits,
                Work.of([(1 + len(draft.tokens), draft.prospect.context) for draft in drafts]),
                [draft.prospect.context for draft in drafts],
                [[c * d.prospect.survival for c in d.guesses.chances] for d in drafts],
            )
        for draft, count in zip(drafts, counts, strict=True):
            guessed = draft.guesses.tokens[: max(count, self.spec.lookup and not draft.tokens)]
            draft.tokens += guessed
            draft.prospect.expected += draft.prospect.survival * sum(draft.guesses.chances[:count])
            draft.sources += ["lookup"] * len(guessed)

    def _lookup(self, sequence: Sequence) -> Lookup:
        lookup = self._lookups.get(sequence)
        if lookup is None:
            assert self._successors is not None
            odds = self._lookup_odds[sequence.sampling.temperature > 0]
            lookup = self._lookups[sequence] = Lookup(sequence.tokens, self._successors, odds)
        if len(lookup) < len(sequence.tokens):  # From rounds that looked for no drafts.
            lookup.extend(sequence.tokens[len(lookup) :])
        return lookup

    def _record_cost(self, bits: int, segments: list[Segment], result: PassResult) -> None:
        self.planner.costs.record(bits, _work(segments), result.seconds, result.attention_seconds)
        self._passes.append((segments, result.seconds))


def _work(segments: list[Segment]) -> Work:
    return Work.of([(len(s.tokens), s.tokens_read - len(s.tokens) // 2) for s in segments])
