"""Drafts with a head that has a KV cache of its own, such as an MTP head.

Its row at a position joins that position's token with the verifier's hidden states from the one
before.
"""

from dataclasses import dataclass

import numpy as np

from qspec_llm.backends import Backend
from qspec_llm.core.draft_head import DraftHead
from qspec_llm.core.matrix import Floats
from qspec_llm.core.options import EngineOptions
from qspec_llm.core.rows import PAGE_TOKENS, Segment
from qspec_llm.engine.cache.size import CacheSize
from qspec_llm.engine.round import Round
from qspec_llm.engine.sequence import Sequence
from qspec_llm.engine.speculation.acceptance import Proposal
from qspec_llm.engine.speculation.costs import PassKind
from qspec_llm.engine.speculation.draft import Draft
from qspec_llm.engine.speculation.head_cache import HeadCache
from qspec_llm.engine.speculation.proposer import Candidate, DraftConfig, Drafter
from qspec_llm.engine.speculation.shortlist import Shortlist

BITS = 8
ASSUMED_ACCEPTANCE = 0.8
ASSUMED_COST = 0.1
"""Until it has run, a pass is taken to cost this share of the verifier's."""
LONGEST_BACKLOG = 4 * PAGE_TOKENS
"""While it is not drafting, it holds at most this many hidden states of an answer."""


@dataclass(slots=True)
class _Backlog:
    inputs: Floats
    """These go with the sequence's newest known tokens, which the head has yet to run."""
    shortlist: Shortlist
    own_state: Floats | None = None
    """After a drafted token, the head's own hidden state takes the verifier's place."""


class HeadProposer(Drafter):
    def __init__(
        self, options: EngineOptions, backend: Backend, head: DraftHead, option: str
    ) -> None:
        self.backend, self.option, self._options, self._head = backend, option, options, head
        kind = PassKind(head.name, BITS, ASSUMED_COST)
        self._config = DraftConfig(head.name, kind, ASSUMED_ACCEPTANCE)
        self._backlogs: dict[Sequence, _Backlog] = {}

    def allocate_cache(self, size: CacheSize) -> None:
        self.cache = HeadCache(self.backend, size.pages, self._options.enable_prefix_caching)

    def reset_prefix_cache(self) -> None:
        self.cache.entries.reset_prefix_cache()

    def candidates(self, drafts: list[Draft]) -> list[Candidate]:
        ready = {draft: 0 for draft in drafts if draft.sequence in self._backlogs}
        return [Candidate(self, self._config, ready)]

    def propose(self, round: Round, drafts: list[Draft]) -> list[list[Proposal]]:
        segments = {draft: segment for draft in drafts if (segment := self._segment(draft))}
        proposals = {draft: list[Proposal]() for draft in drafts}
        if segments:
            result = self.backend.run(list(segments.values()), BITS)
            round.record(self._config.kind, list(segments.values()), result)
            for draft, choice, hidden in zip(
                segments, result.choices, result.hidden_states, strict=True
            ):
                backlog = self._backlogs[draft.sequence]
                backlog.own_state = self._head.feedback_rows(hidden[-1:])
                draft.inputs = list(draft.tokens)
                if not draft.tokens:
                    backlog.inputs = backlog.inputs[:0]
                    self.cache.advance(draft.sequence, draft.context)
                proposals[draft].append(Proposal.by_margin(choice))
        return list(proposals.values())

    def prepare(self, round: Round, sequence: Sequence, segment: Segment) -> None:
        if takes_drafts(sequence):
            segment.output_hidden_states = True

    def accept(self, round: Round) -> None:
        prefills = {}
        for sequence, (_, _, start, hidden) in round.verdicts.items():
            if hidden is None or not takes_drafts(sequence):
                continue
            hidden = self._head.input_rows(hidden)
            backlog = self._backlogs.get(sequence) or self._start(sequence, start, hidden)
            end = sequence.num_computed_tokens
            backlog.inputs = np.concatenate([backlog.inputs, hidden[: end - start]])
            backlog.shortlist.note(sequence.tokens[start : end + 1])
            if start < sequence.prompt_length - 1 and (segment := self._prefill(sequence)):
                prefills[sequence] = segment
            elif len(backlog.inputs) > LONGEST_BACKLOG:
                self._skip(sequence, backlog)
        if prefills:
            self.backend.run(list(prefills.values()), BITS)
        for sequence, segment in prefills.items():
            self.cache.advance(sequence, segment.end)
            self._backlogs[sequence].inputs = self._backlogs[sequence].inputs[-1:].copy()

    def release(self, sequence: Sequence) -> None:
        self._backlogs.pop(sequence, None)
        self.cache.release(sequence)

    def _start(self, sequence: Sequence, start: int, hidden: Floats) -> _Backlog:
        self.cache.skip_to(sequence, start)
        shortlist = Shortlist(self.backend.program.vocab)
        shortlist.note(sequence.tokens[:start])
        # The hidden state before the first row is that of a cached token, or of none.
        backlog = self._backlogs[sequence] = _Backlog(np.zeros_like(hidden[:1]), shortlist)
        return backlog

    def _skip(self, sequence: Sequence, backlog: _Backlog) -> None:
        """Drops the older half of a backlog, which costs no pass."""
        start = self.cache.computed(sequence)
        position = start + len(backlog.inputs) - LONGEST_BACKLOG // 2
        position -= position % PAGE_TOKENS
        self.cache.skip_to(sequence, position)
        backlog.inputs = backlog.inputs[position - start :].copy()

    def _prefill(self, sequence: Sequence) -> Segment | None:
        start, inputs = self.cache.computed(sequence), self._backlogs[sequence].inputs[:-1]
        tokens = sequence.tokens[start : start + len(inputs)]
        segment = Segment(tokens, start, (), 0, sequence.sampling, input_hidden_states=inputs)
        return segment if self.cache.place(sequence, segment) else None

    def _segment(self, draft: Draft) -> Segment | None:
        sequence, backlog = draft.sequence, self._backlogs[draft.sequence]
        if draft.rows_cached(draft.tokens) != len(draft.tokens):
            return None  # It has no hidden state for a token that lookup drafted past it.
        segment = sequence.segment(1, draft.tokens, skip=len(draft.tokens))
        segment.output_hidden_states, segment.input_hidden_states = True, backlog.own_state
        segment.drafting = True
        # A grammar may allow only rare tokens.
        segment.shortlist = backlog.shortlist.blocks() if segment.masks is None else None
        if not draft.tokens:
            segment.start, segment.input_hidden_states = (
                self.cache.computed(sequence),
                backlog.inputs,
            )
            segment.tokens = sequence.tokens[segment.start :]
        return segment if self.cache.place(sequence, segment) else None


def takes_drafts(sequence: Sequence) -> bool:
    """An answer's first token comes with its prefill, and its last needs no draft."""
    return sequence.may_draft and sequence.max_length > sequence.prompt_length + 2
