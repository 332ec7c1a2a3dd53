"""Decides which drafts to make. It holds no tensors: only costs, odds and counts.

One rule covers every choice: do something when the tokens that it is expected to add exceed
what its time would yield at the current rate of decoding.
"""

import itertools
import logging
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from qspec_llm.core.options import DraftSpec
from qspec_llm.engine.costs import PassCosts, Work
from qspec_llm.engine.odds import Odds

log = logging.getLogger(__name__)

MAX_PASSES = 12
BUDGETS = {256: 0.90, 512: 0.93, 1024: 0.955, 2048: 0.975}
"""Cached tokens that a sparse draft may read, with the agreement assumed until it is measured."""
WIDTH_PRIORS = {4: 0.94, 8: 0.99, 16: 1.0}
MARGINS = (0.1, 0.25, 0.5, 1.0, 2.0, 4.0)
MARGIN_DOUBT = (5.0, 4.0, 2.5, 1.2, 0.5, 0.2, 0.05)
"""How much likelier than average a rejection is assumed to be, in each class of margin."""
PASS_HURDLE = 1.08
"""A draft pass must win clearly, since its cost is known only roughly."""
ROW_HURDLE = 0.04
"""Tokens that an extra row must be expected to add even where it measures as free."""
REPLAN_ROUNDS = 8
FADE_ROUNDS = 400
ALLOWANCE = 0.007
"""The share of its time that `auto` may lose on looking for drafts."""
MOST_DEBT, FIRST_CREDIT, MOST_CREDIT = 0.4, 0.15, 2.0
"""In plain rounds. One stall must not stop drafts for long, nor old wins pay for long losses."""


class Variant(NamedTuple):
    """A kind of draft pass."""

    bits: int
    budget: int | None = None

    def __str__(self) -> str:
        return f"a{self.bits}" + (f"+sparse({self.budget})" if self.budget else "")

    def reads(self, context: int) -> int:
        return min(context, self.budget or context)


@dataclass(slots=True)
class Prospect:
    """One sequence's drafts so far in a round."""

    context: int
    sampled: bool
    drafts: int = 0
    survival: float = 1.0
    """The chance that all of them will be kept."""
    expected: float = 1.0
    """Tokens that the round should give."""

    def add_draft(self, chance: float) -> None:
        self.drafts += 1
        self.survival *= chance
        self.expected += self.survival


class Planner:
    def __init__(self, spec: DraftSpec, verifier_bits: int) -> None:
        self.spec = spec
        self.costs = PassCosts(verifier_bits)
        self.reason: str | None = None
        self.choices: Counter[str] = Counter()
        """Rounds, by what they drafted with."""
        self._bits = verifier_bits
        self._odds = Odds()
        self._rounds = 0
        self._variant: Variant | None = None
        self._planned = (-REPLAN_ROUNDS, 0)
        self._on_trial = False
        self._gained = self._spent = 4.0
        self._lookup_yield = 0.0
        self._plain_rate = self._rate = 0.0
        self._credit = FIRST_CREDIT

    def rests(self) -> bool:
        """Whether this round is to look for no drafts at all, since looking has not paid."""
        if self._credit >= 0 or not self.spec.auto:
            return False
        self._credit += ALLOWANCE
        self._count_round()
        self.choices["none"] += 1
        return True

    def charge(self, prospects: list[Prospect], passes: list[Work], host_seconds: float) -> None:
        """Sets what a round should give against what it should cost: outcomes are too noisy."""
        *drafting, verifying = passes
        bits, predict = self._variant.bits if self._variant else self._bits, self.costs.predict
        seconds = plain = predict(self._bits, Work.of([(1, p.context) for p in prospects]))
        if drafting or verifying.rows > len(prospects):
            seconds = predict(self._bits, verifying) + sum(predict(bits, w) for w in drafting)
        gain = sum(prospect.expected for prospect in prospects) / len(prospects)
        credit = self._credit + ALLOWANCE + gain - (seconds + host_seconds) / max(plain, 1e-9)
        self._credit = min(max(credit, -MOST_DEBT), MOST_CREDIT)

    def begin(self, prospects: list[Prospect]) -> Variant | None:
        """Starts a round, and says which draft pass to use in it, if any."""
        self._count_round()
        plain = self.costs.predict(self._bits, _verify_work(prospects))
        self._plain_rate = len(prospects) / max(plain, 1e-9)
        # Plain decoding is the rate to beat, unless a draft pass was asked for by name.
        floor = 0.0 if self.spec.has_pass else 1.0
        self._rate = self._plain_rate * max(floor, self._gained / self._spent)
        when, size = self._planned
        if self._on_trial or self._rounds - when >= REPLAN_ROUNDS or size != len(prospects):
            self._planned = (self._rounds, len(prospects))
            self._variant = variant = self._best_variant(prospects)
            self._on_trial = variant is not None and not self.costs.settled(variant.bits)
        return self._variant

    def worth_a_pass(
        self, variant: Variant, everyone: list[Prospect], able: list[Prospect], guessed: list[float]
    ) -> list[bool]:
        """Which of `able` should draft again, given the tokens that lookup expects to give each."""
        verify = _verify_work(everyone)
        row, stride = self._row_cost(verify, len(able)), 1 + self._lookup_yield
        gains = []
        for prospect, free in zip(able, guessed, strict=True):
            agreement = self.agreement(variant, prospect) ** (1 + free)
            gain = prospect.survival * (agreement * (free + stride) - free)
            gains.append(gain - self._rate * row * stride)
        # The likeliest sequences share a pass; an unsure one stays only where its row is cheap.
        order = sorted(range(len(able)), key=gains.__getitem__, reverse=True)
        best, best_count, total, sizes = 0.0, 0, 0.0, []
        for count, index in enumerate(order, 1):
            total += gains[index]
            sizes.append((1, variant.reads(able[index].context)))
            cost = PASS_HURDLE * self._cost(variant.bits, Work.of(sizes), stride)
            if total - self._rate * cost > best:
                best, best_count = total - self._rate * cost, count
        chosen = set(order[:best_count])
        return [index in chosen for index in range(len(able))]

    def rows_worth_adding(
        self, bits: int, work: Work, contexts: list[int], chances: list[list[float]]
    ) -> list[int]:
        """How many of each sequence's guesses to add to a pass, given their falling chances."""
        ranked = sorted(((c, i) for i, row in enumerate(chances) for c in row), reverse=True)
        counts = [0] * len(chances)
        if not ranked or not self.costs.known:
            return counts
        base = cost = self.costs.predict(bits, work)
        best, best_count, total = 0.0, 0, 0.0
        for count, (chance, index) in enumerate(ranked, 1):
            work = work.plus_row(contexts[index])
            total += chance - ROW_HURDLE
            cost = max(base, self.costs.predict(bits, work))
            surplus = total - self._rate * (cost - base)
            if surplus > best:
                best, best_count = surplus, count
            elif surplus < best - 1:
                break
        for _, index in ranked[:best_count]:
            counts[index] += 1
        return counts

    def agreement(self, variant: Variant, prospect: Prospect, margin: float | None = None) -> float:
        """The chance that the verifier keeps a token of this draft pass."""
        kind = _kind(variant, prospect)
        overall = self._overall(*kind)
        if margin is None:
            return overall
        sureness = _sureness(margin)
        prior = max(0.3 * overall, 1 - (1 - overall) * MARGIN_DOUBT[sureness])
        return self._odds.chance((kind, sureness), prior)

    def record_draft(self, variant: Variant, prospect: Prospect, margin: float, kept: bool) -> None:
        kind = _kind(variant, prospect)
        self._odds.record(kind, kept)
        self._odds.record((kind, _sureness(margin)), kept)

    def record_lookup(self, expected: float) -> None:
        # Capped, because a long match goes on whether or not a pass is made.
        self._lookup_yield += (min(expected, 1.0) - self._lookup_yield) / 32

    def end(self, choice: str, tokens: int, seconds: float) -> None:
        """Closes a round that gave `tokens` tokens."""
        self.choices[choice] += 1
        self._gained = 0.9 * self._gained + tokens
        self._spent = 0.9 * self._spent + min(seconds * self._plain_rate, 2.0 * tokens + 8)

    def _count_round(self) -> None:
        self._rounds += 1
        if self._rounds % FADE_ROUNDS == 0:
            self._odds.fade()

    def _overall(self, bits: int, budget: int | None, sampled: bool) -> float:
        prior = WIDTH_PRIORS[bits] * BUDGETS.get(budget or 0, 1.0)
        if budget and budget // 2 in BUDGETS:
            # Reading more cannot do worse, so a budget that works makes the next one worth a try.
            prior = max(prior, 1 - 0.75 * (1 - self._overall(bits, budget // 2, sampled)))
        return self._odds.chance((bits, budget, sampled), prior)

    def _row_cost(self, work: Work, rows: int) -> float:
        """Seconds that a row adds to the verify pass, taken over a few to smooth the noise."""
        rows = max(rows, 2)
        more = self._cost(self._bits, work, 1 + rows / work.rows)
        return max(more - self.costs.predict(self._bits, work), 0.0) / rows

    def _cost(self, bits: int, work: Work, factor: float) -> float:
        """Of a pass with `factor` times the rows."""
        whole, part = divmod(work.rows * factor, 1)
        low, high = (
            self.costs.predict(bits, Work(rows, work.reads, work.row_reads * rows // work.rows))
            for rows in (int(whole), int(whole) + 1)
        )
        return low + (high - low) * part

    def _variants(self, longest: int) -> list[Variant]:
        spec = self.spec
        # Below a sixteenth of the context, a smaller budget saves next to nothing.
        least = min(longest / 16, max(BUDGETS))
        budgets = [budget for budget in BUDGETS if least <= budget <= longest / 1.5]
        if not spec.auto:
            allowed: list[int | None] = [*budgets] if spec.sparse and budgets else [None]
            return [Variant(spec.bits or self._bits, b) for b in allowed] if spec.has_pass else []
        widths = [bits for bits in (8, 4, 16) if bits <= self._bits]
        variants = [Variant(bits, budget) for bits in widths for budget in (None, *budgets)]
        return [variant for variant in variants if variant != Variant(self._bits)]

    def _best_variant(self, prospects: list[Prospect]) -> Variant | None:
        variants = self._variants(max(prospect.context for prospect in prospects))
        if not variants or not self.costs.known:
            return None if self.spec.auto or not variants else variants[0]
        size, typical = len(prospects), max(prospects, key=lambda prospect: prospect.context)
        # With lookup, every pass, the verifier's too, carries more rows and gives more tokens.
        stride = 1 + self._lookup_yield
        verify = _verify_work(prospects)
        alone, *verifying = (self._cost(self._bits, verify, stride * n) for n in range(1, 10))
        options = []
        for variant in variants:
            work = Work.of([(1, variant.reads(prospect.context)) for prospect in prospects])
            cost, agreement = (
                self._cost(variant.bits, work, stride),
                self.agreement(variant, typical),
            )
            tokens = 1.0
            for passes, checking in enumerate(itertools.accumulate(verifying, max), 1):
                tokens += agreement ** (passes * stride)
                speed = tokens * alone / (passes * cost + max(checking, alone))
                options.append((speed, passes, cost, agreement, variant))
        speed, passes, cost, agreement, variant = max(options, key=lambda option: option[0])
        pays = speed > PASS_HURDLE or not self.spec.auto
        first = self.reason is None
        self.reason = (
            f"at batch {size}, the best draft pass is {variant}: it costs {cost / alone:.2f} of a "
            f"round without one and agrees {agreement:.0%} of the time, so {passes} a round should "
            f"give {speed:.2f}x" + ("" if pays else ", and none is made")
        )
        if first or (variant if pays else None) != self._variant:
            log.info("planner: %s", self.reason)
        return variant if pays else None


def _verify_work(prospects: list[Prospect]) -> Work:
    return Work.of([(1 + prospect.drafts, prospect.context) for prospect in prospects])


def _kind(variant: Variant, prospect: Prospect) -> tuple[int, int | None, bool]:
    sparse = variant.reads(prospect.context) < prospect.context
    return variant.bits, variant.budget if sparse else None, prospect.sampled


def _sureness(margin: float) -> int:
    return sum(margin >= edge for edge in MARGINS)
