"""Fills each round's drafts as its policy directs, and learns from the verifier's tokens."""

import math
import time
from collections import Counter
from collections.abc import Iterable

from qspec_llm.core.errors import QSpecError
from qspec_llm.core.options import MAX_SPEC_TOKENS, PRECISIONS, EngineOptions
from qspec_llm.core.rows import Segment
from qspec_llm.engine.cache.manager import KVCacheManager
from qspec_llm.engine.round import Plan, Round
from qspec_llm.engine.sequence import Sequence
from qspec_llm.engine.speculation.acceptance import Proposal
from qspec_llm.engine.speculation.draft import Draft
from qspec_llm.engine.speculation.lookup import NO_OPINION, Lookup
from qspec_llm.engine.speculation.planner import Planner
from qspec_llm.engine.speculation.policies import AutoPolicy, FixedPolicy, Policy
from qspec_llm.engine.speculation.proposer import DraftConfig, Proposer

SURE_LOOKUP = 0.85
"""An n-gram proposal this likely is drafted as it is, with no pass to check it."""
LIKELY_LOOKUP = 0.5
"""A less likely one says next to nothing about the token of a draft pass."""


class Speculator:
    def __init__(
        self,
        options: EngineOptions,
        proposers: list[Proposer],
        lookup: Lookup | None,
        named: bool,
    ) -> None:
        """Drafts that were `named` are made in every round, `spec_tokens` deep if that is set."""
        self.enabled = bool(proposers or lookup)
        self.planner = Planner(PRECISIONS[options.precision])
        self.choices: Counter[str] = Counter()
        """Counts the rounds by what they drafted with."""
        self._proposers, self._lookup = proposers, lookup
        self._most = options.spec_tokens or MAX_SPEC_TOKENS
        self._max_rows = options.max_num_batched_tokens
        self._learning_seconds = 0.0
        """The last round took this long to learn from, and the next is charged as much."""
        self.policy: Policy = AutoPolicy(self.planner, self._most, least=int(named))
        if named and options.spec_tokens:
            self.policy = FixedPolicy(self.planner, options.spec_tokens)

    def propose(self, round: Round, cache: KVCacheManager) -> None:
        decoding = [s for s in round.counts if s.pending == 1 and len(s.tokens) > s.prompt_length]
        if not decoding:
            return
        if not self.policy.wants_drafts():
            self.choices["none"] += 1
            return
        start = time.perf_counter()
        if not (drafts := self._open_drafts(round, decoding, cache)):
            return
        self.planner.begin(round)
        candidates = [c for each in self._proposers for c in each.candidates(drafts) if c.backlogs]
        round.plan = plan = self.policy.plan(candidates)
        floor = self.policy.floor(round, drafts)
        self._look_ahead(round, drafts, floor)
        if plan is not None:
            self._run_passes(round, plan, floor)
        for draft in drafts:
            self._take_lookahead(draft, 0.0)
        if drafted := [draft for draft in drafts if draft.tokens]:
            self.policy.trim(round, drafted)
        drafting = max(time.perf_counter() - start - round.pass_seconds, 0)
        round.host_seconds = drafting + self._learning_seconds

    def prepare(self, round: Round, sequence: Sequence, segment: Segment) -> None:
        for proposer in self._proposers:
            proposer.prepare(round, sequence, segment)

    def accept(self, round: Round) -> dict[Sequence, float]:
        """Returns the seconds that drafts should have saved each sequence in this round."""
        for proposer in self._proposers:
            proposer.accept(round)
        if not round.drafts:
            return {}
        start, drafts = time.perf_counter(), round.drafts.values()
        outcome = self.planner.learn(round)
        self.choices[self.label(round, drafts)] += 1
        self.policy.learn(round, outcome)
        rounds, plain = 1 + outcome.extra_time, self.planner.plain_seconds
        saved = {d.sequence: (len(d.sequence.tokens) - d.context - rounds) * plain for d in drafts}
        self._learning_seconds = time.perf_counter() - start
        return saved

    def release(self, sequence: Sequence) -> None:
        for each in filter(None, (*self._proposers, self._lookup)):
            each.release(sequence)

    def label(self, round: Round, drafts: Iterable[Draft]) -> str:
        """Names what the drafts were made with, such as "model+lookup"."""
        used = {source for draft in drafts for source in draft.sources}
        names = [round.plan.config.name] if round.plan and "draft" in used else []
        if self._lookup and self._lookup.source in used:
            names.append(self._lookup.name)
        return "+".join(names) or "none"

    def _open_drafts(
        self, round: Round, decoding: list[Sequence], cache: KVCacheManager
    ) -> list[Draft]:
        """Shares out the spare rows of the verify pass. Returns the drafts that got some."""
        spare = self._max_rows - sum(round.counts.values())
        waiting, drafts = sum(sequence.may_draft for sequence in decoding), []
        for sequence in decoding:
            context, room = len(sequence.tokens), 0
            if sequence.may_draft:
                wanted = min(self._most, math.ceil(spare / waiting))
                room = cache.room_for_drafts(
                    sequence, min(wanted, sequence.max_length - context - 1)
                )
                spare, waiting = spare - room, waiting - 1
            drafts.append(Draft(sequence, context, room))
        if usable := [draft for draft in drafts if draft.room]:
            round.drafts = {draft.sequence: draft for draft in drafts}
        return usable

    def _run_passes(self, round: Round, plan: Plan, floor: float) -> None:
        drafts = plan.drafts
        while True:
            for draft in drafts:
                self._take_lookahead(draft, SURE_LOOKUP)
            drafts = [draft for draft in drafts if len(draft.tokens) < draft.room]
            if not drafts or not (drafts := self.policy.extend(round, plan, drafts)):
                return
            proposed = zip(drafts, plan.candidate.proposer.propose(round, drafts), strict=True)
            drafts = [d for d, proposals in proposed if self._merge(d, proposals, plan.config)]
            self._look_ahead(round, drafts, floor)

    def _look_ahead(self, round: Round, drafts: list[Draft], floor: float) -> None:
        if (lookup := self._lookup) is None:
            return
        for draft in drafts:
            try:
                proposals = draft.usable(lookup.propose(draft, floor))
            except QSpecError as error:
                round.errors[draft.sequence], proposals = error, []
            origin, rate = (lookup.name, draft.sampled), self.planner.rates.rate
            draft.lookahead = [rate(origin, NO_OPINION, proposal) for proposal in proposals]

    def _take_lookahead(self, draft: Draft, least_chance: float) -> None:
        while self._lookup and draft.lookahead and draft.lookahead[0].chance >= least_chance:
            proposal = draft.lookahead.pop(0)
            draft.add(proposal, self._lookup.source, [proposal])

    def _merge(self, draft: Draft, proposals: list[Proposal], config: DraftConfig) -> bool:
        """Adds a pass's tokens, or a likelier n-gram proposal. Tells whether more may follow."""
        rate, origin = self.planner.rates.rate, (config.name, draft.sampled)
        usable = draft.usable(proposals)
        for proposal in usable:
            looked_up, draft.lookahead = draft.lookahead[:1], draft.lookahead[1:]
            agreed = bool(looked_up) and looked_up[0].token == proposal.token
            backed = agreed if looked_up and looked_up[0].chance >= LIKELY_LOOKUP else None
            own = rate(origin, config.acceptance_rate, proposal, backed)
            competing = [own, *looked_up]
            if not agreed:
                draft.lookahead = []
            if backed is False:
                other = Proposal(looked_up[0].token, (1 - own.chance) * looked_up[0].chance)
                competing.append(rival := rate((origin, "overruled"), NO_OPINION, other))
                if rival.chance > own.chance:
                    draft.add(rival, "lookup", competing)
                    return True
            # A head is unsure of text unlike its training, where lookup may have been proved right.
            surest = max(competing, key=lambda each: each.chance) if agreed else own
            draft.add(surest, "draft", competing)
        return bool(usable) and len(usable) == len(proposals)
