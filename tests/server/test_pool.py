"""The pool's choices, with models that are only a name and a size."""

import asyncio
import contextlib
import math
import threading
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qspec_llm.core import machine
from qspec_llm.core.errors import ModelError
from qspec_llm.server import pool as pool_module
from qspec_llm.server.catalog import Footprint, LoadPlan, Offer
from qspec_llm.server.errors import ApiError
from qspec_llm.server.pool import ModelPool, PoolLimits

SIZES = {"a": 4, "b": 4, "c": 4, "small": 1, "large": 9, "gpu 1": 1, "gpu 2": 1}
BUDGET = 10


class Model:
    def __init__(self, catalog, name):
        self.catalog, self.name, self.dead = catalog, name, False
        self.host, self.model = self, SimpleNamespace(max_length=0)

    async def check_health(self):
        if self.dead:
            raise ApiError(503, "the engine has died")

    def refuse_all(self):
        pass

    def close(self):
        self.catalog.open.remove(self)


class Catalog:
    pinned = ()

    def __init__(self):
        self.open, self.loads, self.most = [], [], 0
        self.loading, self.gate = threading.Event(), threading.Event()
        self.gate.set()

    def plan(self, offer):
        size = SIZES.get(offer.name, 1)
        return LoadPlan(Footprint(size, size, "gpu" in offer.name), lambda: self._load(offer.name))

    def _load(self, name):
        self.loading.set()
        assert self.gate.wait(20)
        self.loads.append(name)
        if name == "broken":
            raise ModelError("its weights are damaged")
        self.open.append(Model(self, name))
        self.most = max(self.most, sum(SIZES[model.name] for model in self.open))
        return self.open[-1]


class Clients:
    def __init__(self, **limits):
        self.catalog = Catalog()
        self.pool = ModelPool(self.catalog, PoolLimits(BUDGET, **limits))

    @contextlib.asynccontextmanager
    async def holding(self, name, keep_alive=None, version=None):
        with self.pool.claim() as claim:
            while (model := self.pool.take(claim, Offer(name, version))) is None:
                await self.pool.wait(claim, Offer(name, version))
            claim.keep_alive = keep_alive
            yield model
            assert model in self.catalog.open

    async def ask(self, *names, **options):
        for name in names:
            async with self.holding(name, **options) as model:
                await asyncio.sleep(0)
        return model

    async def start(self, name):
        """Returns the task of a request that has got as far as it can."""
        task = asyncio.create_task(self.ask(name))
        await asyncio.wait([task], timeout=0.05)
        return task

    async def until_loaded(self, *names):
        async with asyncio.timeout(20):
            while [model.name for model in self.catalog.open] != list(names):
                await asyncio.sleep(0.001)


def run(scenario, **limits):
    async def main():
        clients = Clients(**limits)
        with contextlib.closing(clients.pool):
            async with asyncio.timeout(30):
                await scenario(clients)
        assert not clients.catalog.open and clients.catalog.most <= BUDGET

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pool_module, "_collect", lambda: None)  # It would walk all of pytest.
        asyncio.run(main())


@pytest.mark.parametrize(
    ("asked", "left"),
    [
        ("a,b,a,c", "a,c"),
        ("small,a,b,c", "small,b,c"),  # The oldest stays, since its going would not help.
        ("small,a,b,large", "small,large"),
        ("gpu 1,a,gpu 2", "a,gpu 2"),
    ],
)
def test_the_least_recently_used_makes_room(asked, left):
    async def scenario(clients):
        await clients.ask(*asked.split(","))
        await clients.until_loaded(*left.split(","))

    run(scenario)


def test_an_idle_model_goes_before_a_busy_one():
    async def scenario(clients):
        async with clients.holding("a"):
            await clients.ask("b", "c")
            await clients.until_loaded("a", "c")

    run(scenario)


def test_requests_share_a_load_which_outlasts_the_one_that_began_it():
    async def scenario(clients):
        clients.catalog.gate.clear()
        first, *others = [asyncio.create_task(clients.ask("a")) for _ in range(4)]
        await asyncio.to_thread(clients.catalog.loading.wait)
        with pytest.raises(ApiError, match="429"):
            await clients.ask("a")
        first.cancel()
        clients.catalog.gate.set()
        assert len(set(await asyncio.gather(*others))) == 1
        assert clients.catalog.loads == ["a"]

    run(scenario, max_waiting=4)


def test_a_load_waits_for_answers_and_later_requests_wait_for_it():
    async def scenario(clients):
        await clients.ask("small")
        async with clients.holding("a"):
            large = await clients.start("large")
            while (later := await clients.start("a")).done():
                pass  # The load has yet to choose what must go.
            await clients.ask("small")
            assert not large.done()
        await asyncio.gather(large, later)
        assert clients.catalog.loads == ["small", "a", "large", "a"]

    run(scenario)


def test_nothing_is_unloaded_for_a_client_that_has_left():
    async def scenario(clients):
        await clients.ask("b")
        async with clients.holding("a"):
            large, later = await clients.start("large"), await clients.start("a")
            large.cancel()
            await later
        await clients.ask("b")
        assert clients.catalog.loads == ["b", "a"]

    run(scenario)


def test_a_model_goes_when_its_time_is_up_and_never_while_it_answers():
    async def scenario(clients):
        await clients.ask("small", keep_alive=math.inf)
        await clients.ask("small")
        async with clients.holding("a"):
            await clients.ask("a", keep_alive=0)
            await clients.ask("b")
            await clients.until_loaded("small", "a")
        await clients.until_loaded("small")

    run(scenario, idle_seconds=0.01)


def test_a_dead_or_replaced_model_is_loaded_again():
    async def scenario(clients):
        async with clients.holding("a") as model:
            model.dead = True
            await clients.pool.check_health()
        await clients.until_loaded()
        async with clients.holding("a") as old:
            new = await clients.ask("a", version=2)
        await clients.until_loaded("a")
        assert clients.catalog.open == [new] != [old]

    run(scenario)


def test_a_failure_or_a_stop_reaches_all_who_wait():
    async def scenario(clients):
        errors = await asyncio.gather(*map(clients.ask, ["broken"] * 2), return_exceptions=True)
        assert [error.detail for error in errors] == ["its weights are damaged"] * 2
        async with clients.holding("a"):
            waiting = await clients.start("large")
            clients.pool.refuse_all()
            for request in (waiting, clients.ask("b")):
                with pytest.raises(ApiError, match="shutting down"):
                    await request

    run(scenario)


def test_memory_that_other_programs_took_counts(monkeypatch):
    async def scenario(clients):
        def free():
            return 6 - sum(SIZES[model.name] for model in clients.catalog.open)

        monkeypatch.setattr(machine, "free_memory", free)
        await clients.ask("a", "b")
        with pytest.raises(ApiError, match="large does not fit"):
            await clients.ask("large")
        await clients.until_loaded("b")

    run(scenario)


REQUEST = st.tuples(st.sampled_from(list(SIZES)), st.sampled_from([None, 0]), st.booleans())


@settings(max_examples=25)
@given(st.lists(st.lists(REQUEST, max_size=6), min_size=2, max_size=5))
def test_any_traffic_is_answered_within_the_budget(traffic):
    async def scenario(clients):
        async def client(requests):
            for name, keep_alive, impatient in requests:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(0.001 if impatient else None):
                        assert (await clients.ask(name, keep_alive=keep_alive)).name == name

        await asyncio.gather(*map(client, traffic))

    run(scenario)
