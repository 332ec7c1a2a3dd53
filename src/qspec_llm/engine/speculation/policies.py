"""How much to draft: a fixed number of tokens, or as many as pay."""

import logging
from typing import Protocol

from qspec_llm.engine.round import Plan, Round
from qspec_llm.engine.speculation.draft import Draft
from qspec_llm.engine.speculation.planner import Outcome, Planner
from qspec_llm.engine.speculation.proposer import Candidate

log = logging.getLogger(__name__)

MAX_DEPTH = 12
"""At an acceptance rate of 95%, half of the drafts have been rejected by this depth."""
LEAST_SPEEDUP = 1.05
"""A draft pass must win clearly, since its cost is known only roughly."""
LEAST_SURVIVAL = 0.05
EXPLORING_SHARE = 0.005
"""This share of the time may go on drafts that are not known to pay."""
EXPLORING_ROUNDS = 200
FIRST_BUDGET, LEAST_BUDGET, MOST_BUDGET = 0.15, -0.25, 1.0
"""In plain rounds. One stall must not stop lookup for long, nor old gains pay for long losses."""


class Policy(Protocol):
    reason: str | None = None
    """Explains the latest choice."""

    def wants_drafts(self) -> bool:
        """Is asked once in every round in which a sequence could draft."""
        return True

    def plan(self, candidates: list[Candidate]) -> Plan | None:
        """Chooses the round's draft pass, if any."""

    def floor(self, round: Round, drafts: list[Draft]) -> float:
        """Returns the survival under which an n-gram proposal is not worth finding."""
        return 0.0

    def extend(self, round: Round, plan: Plan, drafts: list[Draft]) -> list[Draft]:
        """Picks the drafts for the next draft pass."""
        return drafts

    def trim(self, round: Round, drafts: list[Draft]) -> None:
        """Cuts the drafts to what the verify pass will take."""
        return

    def learn(self, round: Round, outcome: Outcome) -> None:
        return


class FixedPolicy(Policy):
    """Fills every draft, with the fastest of the passes that were named."""

    def __init__(self, planner: Planner, depth: int) -> None:
        self._planner, self._depths = planner, range(depth, depth + 1)

    def plan(self, candidates: list[Candidate]) -> Plan | None:
        plans = (self._planner.foresee(c, list(c.backlogs), self._depths) for c in candidates)
        return max(plans, key=lambda plan: plan.speedup, default=None)


class ReplayPolicy(Policy):
    """Drafts as deep as there is room, for answers whose predictions should be exact.

    It has no costs to learn. Only an answer that has left its prediction gets few drafts.
    """

    def plan(self, candidates: list[Candidate]) -> Plan | None:
        return None

    def floor(self, round: Round, drafts: list[Draft]) -> float:
        return LEAST_SURVIVAL


class AutoPolicy(Policy):
    """Drafts as far as the planner expects a gain, and explores within a share of the time.

    What is not measured is assumed to pay, so to explore is to forget. That happens once the
    drafts since the last time have lost at most EXPLORING_SHARE of it. Looking for n-grams costs
    host time before anything is found, so it has an overhead budget that earns the same share.
    """

    def __init__(self, planner: Planner, most: int, least: int) -> None:
        """A draft that the user named gets `least` tokens even where they do not pay."""
        self._planner, self._least = planner, least
        self._depths = range(1, min(most, MAX_DEPTH) + 1)
        self._chosen: str | None = None
        self._budget = FIRST_BUDGET
        self._rounds, self._lost = 0, 0.0

    def wants_drafts(self) -> bool:
        self._rounds += 1
        if self._rounds >= max(EXPLORING_ROUNDS, self._lost / EXPLORING_SHARE):
            self._planner.forget_unused()
            self._rounds, self._lost = 0, 0.0
        self._budget = min(self._budget + EXPLORING_SHARE, MOST_BUDGET)
        return self._budget >= 0 or self._chosen is not None or self._least > 0

    def plan(self, candidates: list[Candidate]) -> Plan | None:
        best = max(map(self._foresee, candidates), key=lambda plan: plan.speedup, default=None)
        chosen = best if best and (self._least or best.speedup > LEAST_SPEEDUP) else None
        name = chosen.config.name if chosen else None
        changed, self._chosen = name != self._chosen or self.reason is None, name
        self.reason = f"at batch {self._planner.batch}, {_explain(best, chosen is not None)}"
        if changed:
            log.info("planner: %s", self.reason)
        return chosen

    def floor(self, round: Round, drafts: list[Draft]) -> float:
        # A lookup's confidence is not yet calibrated, so it gets the benefit of the doubt.
        price = 0.0 if self._least else self._planner.row_price(round, drafts[:1])
        return max(price / 2, LEAST_SURVIVAL)

    def extend(self, round: Round, plan: Plan, drafts: list[Draft]) -> list[Draft]:
        if any(not draft.tokens for draft in drafts):  # The plan has judged its first pass.
            return drafts
        return self._planner.worth_a_pass(round, plan.config, drafts)

    def trim(self, round: Round, drafts: list[Draft]) -> None:
        for draft, count in zip(drafts, self._planner.worth_verifying(round, drafts), strict=True):
            draft.cut(max(count, self._least))

    def learn(self, round: Round, outcome: Outcome) -> None:
        self._lost += outcome.extra_time - outcome.accepted
        if len(round.passes) == 1:  # The expected gain is steadier than the real one.
            self._budget = max(self._budget + outcome.expected - outcome.extra_time, LEAST_BUDGET)

    def _foresee(self, candidate: Candidate) -> Plan:
        plan = self._planner.foresee(candidate, list(candidate.backlogs), self._depths)
        if self._least or plan.speedup <= LEAST_SPEEDUP:
            return plan
        drafts = self._planner.worth_prefilling(plan)
        if not drafts:
            return plan._replace(speedup=1.0)
        if len(drafts) < len(plan.drafts):
            return self._planner.foresee(candidate, drafts, self._depths)
        return plan


def _explain(best: Plan | None, chosen: bool) -> str:
    if best is None:
        return "there is no draft pass to choose from, so only lookup can draft"
    return (
        f"the best draft pass is {best.config.name}: it costs {best.pass_cost:.2f} of a plain "
        f"round and has an acceptance rate of {best.acceptance_rate:.0%}, so {best.depth} a round "
        f"should give {best.speedup:.2f}x{'' if chosen else ', and none is made'}"
    )
