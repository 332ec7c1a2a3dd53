"""The model drafts for itself: with narrower activations, one plane of two, or a sparse cache.

There is no draft with fewer experts. With four of Granite MoE's eight, a pass is accepted 76% of
the time and costs two thirds of a plain one, which cannot pay.
"""

from qspec_llm.backends import Backend, DeviceBackend
from qspec_llm.core.options import PRECISIONS, EngineOptions
from qspec_llm.core.rows import PageTable, Segment, pages_for
from qspec_llm.engine.round import Plan, Round
from qspec_llm.engine.sequence import Sequence
from qspec_llm.engine.speculation.acceptance import Proposal
from qspec_llm.engine.speculation.costs import VERIFIER, PassKind
from qspec_llm.engine.speculation.draft import Draft
from qspec_llm.engine.speculation.proposer import Candidate, DraftConfig, Proposer
from qspec_llm.engine.speculation.sparse_view import View, choose_view, new_scores

WIDTHS = {8: 0.99, 4: 0.94, 16: 0.999}
"""Maps bits of activations to the acceptance rate that is assumed until it is measured."""
BUDGETS = {256: 0.90, 512: 0.93, 1024: 0.955, 2048: 0.975}
"""Does the same for the cached tokens that a sparse draft reads."""
FIRST_PLANE_ACCEPTANCE = 0.93
BUDGET_SHARE = 1 / 8
"""A budget below this share of the context saves little more, and is accepted less."""
MOST_SHARE = 2 / 3
"""A budget above this share of the context saves too little to be worth choosing pages."""
NARROW_COST_ON_GPU, NARROW_COST_ON_CPU = 0.5, 0.8
"""Until they have run, narrower activations are assumed to cost this share of the verifier."""
USUAL_BITS = 8
"""`auto` uses this width in drafts that read less, beside whose mistakes A8's are nothing."""


class SelfSpeculation(Proposer):
    def __init__(self, options: EngineOptions, backend: Backend) -> None:
        self._spec = spec = options.draft_spec
        self._backend, self._widest = backend, PRECISIONS[options.precision]
        self._device = backend if isinstance(backend, DeviceBackend) else None
        self._first_plane = spec.allows("w4") and backend.second_plane_bytes > 0
        if not spec.auto:
            named = [bits for bits in WIDTHS if spec.allows(f"a{bits}")]
            self._dense = [self._base] = [self._config(*named or [self._widest])]
        else:
            self._base = self._config(min(USUAL_BITS, self._widest))
            # A CPU decodes at the speed of its memory, so there a dense draft must read less.
            narrow = [self._config(bits) for bits in WIDTHS if self._device and bits < self._widest]
            self._dense = [self._base] if self._first_plane else narrow
        self._scores: dict[Sequence, PageTable] = {}
        self._views: dict[Sequence, View] = {}

    def candidates(self, drafts: list[Draft]) -> list[Candidate]:
        configs, longest = self._dense, max(draft.context for draft in drafts)
        if self._spec.allows("sparse") and min(BUDGETS) <= longest * MOST_SHARE:
            budget = next((b for b in BUDGETS if b >= longest * BUDGET_SHARE), max(BUDGETS))
            name, kind, rate, *_ = self._base
            sparse = DraftConfig(f"{name}+sparse({budget})", kind, rate * BUDGETS[budget], budget)
            configs = [*configs, sparse] if self._spec.auto else [sparse]
        return [Candidate(self, config, dict.fromkeys(drafts, 0)) for config in configs]

    def propose(self, round: Round, drafts: list[Draft]) -> list[list[Proposal]]:
        assert round.plan is not None
        config, proposals = round.plan.config, {draft: list[Proposal]() for draft in drafts}
        if self._spec.auto:  # With no scores yet, a named draft reads everything; this one waits.
            scored = self._scores
            drafts = [
                d for d in drafts if d.sequence in scored or config.reads(d.context) == d.context
            ]
        # A grammar, and lookup that was asked for by name, must see each token as it comes.
        free = "lookup" not in self._spec.parts and not any(d.sequence.constraint for d in drafts)
        if drafts and self._device and free:
            self._run_chain(round, round.plan, drafts, proposals)
        elif drafts:
            segments = [self._segment(draft, config, carry=True) for draft in drafts]
            result = self._backend.run(segments, config.kind.bits, config.kind.first_plane)
            round.record(config.kind, segments, result)
            for draft, choices in zip(drafts, result.split(segments), strict=True):
                proposals[draft] = draft.read(choices)
        return list(proposals.values())

    def prepare(self, round: Round, sequence: Sequence, segment: Segment) -> None:
        """Has the verifier report its attention, if a sparse draft may follow."""
        self.release(sequence)
        if segment.end <= min(BUDGETS) or not (sequence.may_draft and segment.outputs):
            return
        if not self._spec.auto:
            wanted = self._spec.allows("sparse")
        elif round.plan is not None:
            wanted = round.plan.config.context_budget is not None
        else:
            wanted = segment.start < sequence.prompt_length - 1
        if wanted:
            scores = new_scores(self._device, self._backend.program, pages_for(segment.end))
            segment.scores = self._scores[sequence] = scores

    def release(self, sequence: Sequence) -> None:
        self._scores.pop(sequence, None)
        self._views.pop(sequence, None)

    def _config(self, bits: int) -> DraftConfig:
        name, rate, cost = f"a{bits}", WIDTHS[bits], 1.0
        if self._first_plane:
            name, rate = f"w4+{name}", rate * FIRST_PLANE_ACCEPTANCE
            cost -= self._backend.second_plane_bytes / self._backend.weight_bytes
        elif bits < self._widest:
            cost = NARROW_COST_ON_GPU if self._device else NARROW_COST_ON_CPU
        return DraftConfig(name, PassKind(VERIFIER, bits, cost, self._first_plane), rate)

    def _run_chain(
        self, round: Round, plan: Plan, drafts: list[Draft], proposals: dict[Draft, list[Proposal]]
    ) -> None:
        """Drafts to the plan's depth with one wait for the device."""
        assert self._device is not None
        kind = plan.config.kind
        segments = [self._segment(draft, plan.config, carry=False) for draft in drafts]
        counts = [max(min(plan.depth, draft.room) - len(draft.tokens), 1) for draft in drafts]
        steps = self._device.run_chain(segments, counts, kind.bits, kind.first_plane)
        for step, (ran, result) in enumerate(steps):
            round.record(kind, ran, result)
            going = (draft for draft, count in zip(drafts, counts, strict=True) if count > step)
            for draft, choice in zip(going, result.choices, strict=True):
                proposals[draft].append(Proposal.by_margin(choice))
        for draft in drafts:
            draft.inputs = draft.tokens + [proposal.token for proposal in proposals[draft][:-1]]

    def _segment(self, draft: Draft, config: DraftConfig, carry: bool) -> Segment:
        sequence = draft.sequence
        segment, computed = draft.next_segment(sequence, carry), sequence.num_computed_tokens
        budget, scores = config.reads(computed), self._scores.get(sequence)
        if scores is not None and budget < computed:
            if sequence not in self._views:
                self._views[sequence] = choose_view(self._device, scores, computed, budget)
            segment.blocks, segment.tail = self._views[sequence]
        return segment
