"""A block head, such as DFlash or DSpark, drafts several tokens from one pass of its layers."""

import math
import time

import numpy as np

from qspec_llm.backends import Backend, open_drafter
from qspec_llm.core.matrix import Floats
from qspec_llm.core.options import EngineOptions
from qspec_llm.core.published_head import BlockHead
from qspec_llm.core.rows import PAGE_TOKENS, PassResult, Segment, pages_for
from qspec_llm.engine.cache.size import CacheSize
from qspec_llm.engine.round import Round
from qspec_llm.engine.sequence import Sequence
from qspec_llm.engine.speculation.acceptance import Proposal
from qspec_llm.engine.speculation.costs import PassKind
from qspec_llm.engine.speculation.draft import Draft
from qspec_llm.engine.speculation.head import takes_drafts
from qspec_llm.engine.speculation.head_cache import HeadCache
from qspec_llm.engine.speculation.proposer import Candidate, DraftConfig, Drafter

BITS = 8
ASSUMED_ACCEPTANCE = 0.75
"""Seven drafts at this rate give the 3.6 tokens a round that DSpark's paper reports for chat."""
ASSUMED_COST = 0.3
"""Until it has run, a pass is taken to cost this share of the verifier's."""
LONGEST_BACKLOG = 4 * PAGE_TOKENS
"""While it is not drafting, hidden states wait for a pass until there are this many."""
LEAST_SURVIVAL = 0.2
"""Past the plan's depth, a draft goes on while all its tokens have this chance together."""


class BlockProposer(Drafter):
    option = "model"

    def __init__(self, options: EngineOptions, head: BlockHead, model: Backend) -> None:
        self._head, self._options = head, options
        self.backend, self._output, self._step = (
            open_drafter(model, program, head.weights, borrows=True)
            for program in (head.backbone, head.output, head.step)
        )
        self._width = len(head.layers) * model.program.hidden_size
        self._most = head.block_size - head.first_row
        kind = PassKind(head.name, BITS, ASSUMED_COST)
        self._config = DraftConfig(head.name, kind, ASSUMED_ACCEPTANCE, block=self._most)
        self._backlogs: dict[Sequence, Floats] = {}
        """Holds the model's hidden states of the positions after those in the head's cache."""

    def allocate_cache(self, size: CacheSize) -> None:
        self.cache = HeadCache(self.backend, size.pages, self._options.enable_prefix_caching)
        for cacheless in (self._output, self._step):
            cacheless.allocate_cache(1)

    def reset_prefix_cache(self) -> None:
        self.cache.entries.reset_prefix_cache()

    def candidates(self, drafts: list[Draft]) -> list[Candidate]:
        ready = {draft: 0 for draft in drafts if draft.sequence in self._backlogs}
        return [Candidate(self, self._config, ready)]

    def propose(self, round: Round, drafts: list[Draft]) -> list[list[Proposal]]:
        start, proposals = time.perf_counter(), {draft: list[Proposal]() for draft in drafts}
        # A round has one block, since a second would need hidden states of drafted tokens.
        fresh = (d for d in drafts if d.inputs is None and len(d.tokens) < self._most)
        blocks = {draft: block for draft in fresh if (block := self._block(draft.sequence))}
        if blocks:
            contexts = self._contexts([draft.sequence for draft in blocks])
            result = self._run(contexts, list(blocks.values()))
            inputs = self._step_inputs(dict(zip(blocks, result.hidden_states, strict=True)))
            self._choose(inputs, proposals, round.plan.depth if round.plan else self._most)
            # The planner asks for the cost of one row for each draft, with all three programs.
            rows = [Segment([0] * self._most, block.start, ()) for block in blocks.values()]
            whole = result._replace(seconds=time.perf_counter() - start)
            round.record(self._config.kind, rows, whole)
        return list(proposals.values())

    def prepare(self, round: Round, sequence: Sequence, segment: Segment) -> None:
        segment.output_hidden_states |= takes_drafts(sequence)

    def accept(self, round: Round) -> None:
        due = []
        for sequence, (_, _, start, states) in round.verdicts.items():
            if states is None or not takes_drafts(sequence):
                continue
            states = states[: sequence.num_computed_tokens - start, : self._width]
            if sequence not in self._backlogs:
                # The head's cache can begin only with a page.
                skipped = -start % PAGE_TOKENS
                if skipped >= len(states):
                    continue
                self.cache.skip_to(sequence, start + skipped)
                self._backlogs[sequence], states = states[:0], states[skipped:]
            self._backlogs[sequence] = np.concatenate([self._backlogs[sequence], states])
            if start < sequence.prompt_length or len(self._backlogs[sequence]) >= LONGEST_BACKLOG:
                due.append(sequence)
        if contexts := self._contexts(due):
            self._run(contexts, [])

    def release(self, sequence: Sequence) -> None:
        self._backlogs.pop(sequence, None)
        self.cache.release(sequence)

    def _contexts(self, sequences: list[Sequence]) -> dict[Sequence, Segment]:
        """Empties backlogs into segments, which the caller must run."""
        segments = {}
        for sequence in sequences:
            start, states = self.cache.computed(sequence), self._backlogs[sequence]
            tokens = sequence.tokens[start : start + len(states)]
            segment = Segment(tokens, start, (), 0, sequence.sampling, input_hidden_states=states)
            if not self.cache.place(sequence, segment):
                self.release(sequence)
            elif tokens:
                segments[sequence] = segment
                self._backlogs[sequence] = states[:0].copy()
        return segments

    def _run(self, contexts: dict[Sequence, Segment], blocks: list[Segment]) -> PassResult:
        """Pages are published only once they are written, since the disk cache then reads them."""
        result = self.backend.run([*contexts.values(), *blocks], BITS)
        for sequence, segment in contexts.items():
            self.cache.advance(sequence, segment.end)
        return result

    def _block(self, sequence: Sequence) -> Segment | None:
        head = self._head
        tokens = sequence.tokens[-1:] + [head.mask_token] * (head.block_size - 1)
        segment = Segment(tokens, len(sequence.tokens) - 1, (), 0, sequence.sampling)
        segment.input_hidden_states = np.zeros((len(tokens), self._width), np.float32)
        segment.output_hidden_states = True
        return segment if self.cache.place(sequence, segment) else None

    def _step_inputs(self, blocks: dict[Draft, Floats]) -> dict[Draft, Floats]:
        """Gives each draft the logits and hidden states of the rows that it has room for."""
        states = [
            block[self._head.first_row :][len(d.tokens) : d.room] for d, block in blocks.items()
        ]
        rows = np.concatenate(states)
        segment = _with_no_cache(Segment([0] * len(rows), 0, (), len(rows)), rows)
        inputs = np.concatenate([self._output.logits([segment], BITS), rows], axis=1)
        return dict(
            zip(blocks, np.split(inputs, np.cumsum(list(map(len, states)))[:-1]), strict=True)
        )

    def _choose(
        self, inputs: dict[Draft, Floats], proposals: dict[Draft, list[Proposal]], depth: int
    ) -> None:
        """Samples one token of every draft at a time, since each depends on those before it."""
        for draft in (going := list(inputs)):
            draft.inputs = []
        while going:
            segments = [self._next_step(d, inputs[d], proposals[d]) for d in going]
            result = self._step.run(segments, BITS)
            for index, (draft, choice) in enumerate(zip(going, result.choices, strict=True)):
                proposal = Proposal.by_margin(choice)
                if result.hidden_states:
                    log_odds = result.hidden_states[index].item()
                    proposal = Proposal(choice.token, (1 + math.tanh(log_odds / 2)) / 2)
                proposals[draft].append(proposal)
            going = [d for d in going if _goes_on(d, proposals[d], len(inputs[d]), depth)]

    def _next_step(self, draft: Draft, inputs: Floats, proposals: list[Proposal]) -> Segment:
        tokens = draft.tokens + [proposal.token for proposal in proposals]
        segment = draft.sequence.segment(1, tokens, skip=len(tokens))
        segment.output_hidden_states = bool(self._head.step.hidden_states_width)
        return _with_no_cache(segment, inputs[len(proposals)][None])


def _with_no_cache(segment: Segment, inputs: Floats) -> Segment:
    """A program with no cache reads no page, but a segment must still name some."""
    segment.pages, segment.window_pages = [0] * pages_for(segment.end), ()
    segment.input_hidden_states = inputs
    return segment


def _goes_on(draft: Draft, proposals: list[Proposal], rows: int, depth: int) -> bool:
    if len(proposals) == rows or len(draft.usable(proposals)) < len(proposals):
        return False
    survival = draft.survival * math.prod(proposal.confidence for proposal in proposals)
    return len(draft.tokens) + len(proposals) < depth or survival >= LEAST_SURVIVAL
