"""The planner on imaginary machines, whose costs are injected."""

import itertools
import random
from types import SimpleNamespace

import pytest
from helpers.fake import FakeBackend, FakeDevice, FakeSmall, fake_engine, finish
from helpers.support import greedy

from qspec_llm.core.rows import SampledToken
from qspec_llm.engine.speculation import speculator
from qspec_llm.engine.speculation.planner import Planner


@pytest.fixture(autouse=True)
def instant_host(monkeypatch):
    monkeypatch.setattr(speculator, "time", SimpleNamespace(perf_counter=lambda: 0.0))


def decode(engine, tokens, batch=1, context=20, prompt=None):
    """The imaginary seconds that it takes, not counting the prompts."""
    params = greedy(tokens)
    start = engine.stats().rounds * 100
    requests = [
        engine.add(prompt or range(start + i, start + i + context), params) for i in range(batch)
    ]
    while not all(request.outputs[0].token_ids for request in requests):
        engine.step()
    backends = [engine.backend, *(drafter.backend for drafter in engine.drafters)]
    clock = sum(backend.clock for backend in backends)
    engine.backend.passes.clear()
    finish(engine)
    return sum(backend.clock for backend in backends) - clock


def speedup(machine, draft="auto", tokens=1500, **work):
    engine = fake_engine(machine(), draft=draft)
    plain = decode(fake_engine(machine(), draft="off"), tokens, **work)
    return plain / decode(engine, tokens, **work), engine


def fast_a4(bits, rows):
    return {4: 0.5, 8: 0.9, 16: 1.0}[bits] * (1 + 0.01 * rows)


def same_at_any_width(bits, rows):
    return 1 + 0.1 * rows


def test_where_a4_is_twice_as_fast_it_chooses_the_papers_draft():
    ratio, engine = speedup(lambda: FakeDevice(fast_a4, acceptance=0.95))
    choices = engine.speculator.choices
    assert choices["a4"] > 0.9 * choices.total()
    assert ratio > 1.4
    assert "a4" in engine.speculator.policy.reason


def test_on_a_cpu_auto_never_tries_a_dense_narrow_pass():
    _, engine = speedup(lambda: FakeBackend(fast_a4), tokens=300)
    assert set(engine.backend.passes) == {(16, False)}


@pytest.mark.parametrize("batch", [1, 16])
@pytest.mark.parametrize("linear", [same_at_any_width, lambda bits, rows: rows * (bits + 16) / 32])
def test_where_nothing_pays_it_makes_almost_no_drafts(linear, batch):
    ratio, engine = speedup(lambda: FakeDevice(linear), batch=batch, tokens=1500 // batch + 300)
    choices = engine.speculator.choices
    assert choices["none"] > 0.95 * choices.total()
    assert ratio > 0.985


def test_a_request_that_takes_no_drafts_does_not_stop_the_others_learning():
    backend = FakeDevice(same_at_any_width, acceptance=0.95)
    engine, shares = fake_engine(backend, draft="auto"), []
    engine.add([1, 2, 3], greedy(60_000, draft=False))
    for backend.linear in (same_at_any_width, fast_a4, same_at_any_width):
        for tokens in (1000, 300):
            first = engine.stats().rounds * 100
            added = [engine.add(range(first + i, first + 20), greedy(tokens)) for i in range(5)]
            backend.passes.clear()
            while not all(request.finished for request in added):
                engine.step()
        shares.append(backend.passes[4, False] / backend.passes.total())
    assert shares[1] > 0.5 > 0.05 > max(shares[0], shares[2])


def test_a_cheap_draft_that_is_always_wrong_is_given_up():
    ratio, _ = speedup(lambda: FakeDevice(fast_a4, acceptance=0.1))
    assert ratio > 0.97


def test_noisy_timings_do_not_make_it_slower():
    def machine():
        noise = random.Random(0)
        return FakeDevice(lambda bits, rows: (1 + 0.1 * rows) * noise.lognormvariate(0, 0.2))

    assert speedup(machine, tokens=4000)[0] > 0.97


def test_a_long_context_gets_a_sparse_draft_and_a_short_one_does_not():
    def machine():
        return FakeBackend(lambda bits, rows: 1 + 0.02 * rows, 1 / 3000, acceptance=0.95)

    ratio, engine = speedup(machine, tokens=400, context=6000)
    sparse = sum(count for (_, sparse), count in engine.backend.passes.items() if sparse)
    assert sparse > 250
    assert ratio > 1.5
    assert speedup(machine, tokens=100)[1].stats().drafted < 20


def test_a_losing_draft_is_tried_again_and_a_winning_one_dropped():
    backend = FakeDevice(same_at_any_width, acceptance=0.95)
    engine = fake_engine(backend, draft="auto")
    shares = []
    for backend.linear in (same_at_any_width, fast_a4, same_at_any_width):
        decode(engine, 1000)
        decode(engine, 300)
        shares.append(backend.passes[4, False] / backend.passes.total())
    assert shares[0] < 0.05
    assert shares[1] > 0.6
    assert shares[2] < 0.05


def test_it_drafts_in_small_batches_and_stops_when_rows_get_dear():
    backend = FakeDevice(lambda bits, rows: max(bits / 16, rows / 8 * (bits + 16) / 32))
    engine = fake_engine(backend, draft="auto")
    shares = []
    for batch in (1, 32, 1):
        decode(engine, 200, batch)
        shares.append(1 - backend.passes[16, False] / backend.passes.total())
    assert shares[0] > 0.5 > 0.05 > shares[1]
    assert shares[2] > 0.5


def test_an_unsure_draft_stops_early():
    kept = []
    for spec_tokens in (None, 6):
        engine = fake_engine(
            FakeDevice(fast_a4, acceptance=0.8), draft="a4", spec_tokens=spec_tokens
        )
        decode(engine, 1500)
        kept.append(engine.stats().accepted / engine.stats().drafted)
    assert kept[0] > 0.75
    assert kept[1] < 0.55


class Copying(FakeBackend):
    def say(self, state, position):
        return position % 200


def test_a_copy_is_looked_up_in_long_runs_with_no_pass():
    ratio, engine = speedup(lambda: Copying(same_at_any_width), tokens=600, prompt=range(200))
    assert ratio > 5
    assert engine.stats().accepted > 550


class UnsureOfACopy(FakeSmall):
    """It is always right, with next to no confidence, as a head is on text unlike its training."""

    def sample(self, state, position, drafting):
        return SampledToken(position % 200, 0.0, 0.0, [])


def test_an_unsure_drafter_that_agrees_with_lookup_does_not_shorten_its_drafts():
    rounds = []
    for small in (None, UnsureOfACopy(lambda bits, rows: 0.001)):
        engine = fake_engine(Copying(same_at_any_width), small, draft="auto")
        decode(engine, 30, prompt=range(200))
        rounds.append(engine.stats().rounds)
    assert engine.speculator.choices.keys() & {"model", "model+lookup"}
    assert rounds[1] <= rounds[0]


def test_it_stops_looking_where_looking_costs_more_than_it_finds(monkeypatch):
    ticks, looked = itertools.count(), []
    monkeypatch.setattr(speculator, "time", SimpleNamespace(perf_counter=lambda: next(ticks) / 20))
    plan = Planner.begin
    monkeypatch.setattr(Planner, "begin", lambda *a: looked.append(1) or plan(*a))
    engine = fake_engine(FakeBackend(same_at_any_width), draft="auto")
    decode(engine, 1000)
    assert 20 < len(looked) < 100  # Each look costs a tenth of a round.
    engine.backend.say = lambda state, position: position % 200
    assert decode(engine, 600, prompt=range(200)) < 200


def test_one_stall_on_the_host_does_not_stop_drafts(monkeypatch):
    ticks = itertools.chain([0], itertools.repeat(5))
    monkeypatch.setattr(speculator, "time", SimpleNamespace(perf_counter=lambda: next(ticks)))
    _, engine = speedup(lambda: FakeDevice(fast_a4, acceptance=0.95), tokens=100)
    assert engine.speculator.choices["none"] <= 2


def test_a_draft_pass_checks_looked_up_tokens_in_the_same_pass():
    engine = fake_engine(Copying(fast_a4, acceptance=1), draft="a4+lookup", spec_tokens=8)
    decode(engine, 450, prompt=range(200))
    assert engine.stats().accepted == engine.stats().drafted > 390
    assert engine.backend.passes[4, False] < 100


class ByBudget(FakeBackend):
    """Sparse drafts agree a little less than assumed, and the more they read the more."""

    def run(self, segments, bits, first_plane=False):
        self.acceptance = 0.88 if segments[0].tokens_read < 700 else 0.92
        return super().run(segments, bits)


def test_it_does_not_flip_between_passes_that_are_as_good(monkeypatch):
    configs, learn, noise = [], Planner.learn, random.Random(0)
    monkeypatch.setattr(
        Planner, "learn", lambda p, r: configs.append(r.plan and r.plan.config) or learn(p, r)
    )
    machine = ByBudget(lambda bits, rows: (1 + 0.1 * rows) * noise.lognormvariate(0, 0.12), 2e-4)
    decode(fake_engine(machine, draft="auto"), 600, context=6000)
    assert configs[-1].context_budget
    assert sum(before != after for before, after in itertools.pairwise(configs)) <= 4


def test_with_two_planes_it_drafts_with_the_first():
    def machine():
        backend = FakeBackend(lambda bits, rows: 1 + 0.02 * rows, acceptance=0.93)
        backend.second_plane_bytes = backend.weight_bytes // 2
        return backend

    ratio, engine = speedup(machine)
    choices = engine.speculator.choices
    assert choices["w4+a8"] > 0.9 * choices.total()
    assert ratio > 1.3


def test_one_stalled_plain_pass_does_not_make_drafts_look_cheap():
    def seconds(draft):
        stalls = iter([3])

        def linear(bits, rows):
            return (0.04 + 0.24 * rows) * (next(stalls, 1) if rows == 4 else 1)

        small = FakeSmall(acceptance=0.7) if draft == "auto" else None
        return decode(fake_engine(FakeBackend(linear), small, draft=draft), 60, batch=4, context=8)

    assert seconds("auto") < 1.05 * seconds("off")


@pytest.mark.parametrize("stalled_rows", [2, 3, 4])
def test_one_stalled_verify_pass_does_not_make_drafts_look_dear(stalled_rows):
    def seconds(*stalls):
        stalls = iter(stalls)

        def linear(bits, rows):
            stall = next(stalls, 0) if (bits, rows) == (16, stalled_rows) else 0
            return max(1, 0.5 + 0.25 * rows) + stall

        engine = fake_engine(FakeBackend(linear), FakeSmall(acceptance=0.75), draft="auto")
        return decode(engine, 200)

    assert seconds(5) - 5 < 1.05 * seconds()


def test_the_first_try_of_a_losing_pass_does_not_stop_lookup():
    class LateCopying(FakeBackend):
        def say(self, state, position):
            return 1000 + position if position < 208 else position % 200

    def seconds(draft):
        machine = LateCopying(lambda bits, rows: 1 + 0.3 * rows)
        small = FakeSmall(lambda bits, rows: 1.0, acceptance=0.5) if draft == "auto" else None
        return decode(fake_engine(machine, small, draft=draft), 100, prompt=range(200))

    assert seconds("auto") < seconds("lookup") + 10
