"""Holds a server's loaded models: loads one when a request names it, and unloads others for room.

Each request has a claim, from its start to the last byte of its answer, and a model is never
unloaded while a claim needs it. Loads take turns, in the order in which they were asked for.
"""

import asyncio
import gc
import logging
import math
import re
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from qspec_llm.core import machine
from qspec_llm.core.params import MAX_COUNT
from qspec_llm.core.terminal import size_text
from qspec_llm.server.cards import ModelCard, cards_of
from qspec_llm.server.catalog import Catalog, Footprint, LoadedModel, Offer
from qspec_llm.server.errors import ApiError, drop_tracebacks, too_large
from qspec_llm.server.host import SHUTTING_DOWN
from qspec_llm.server.metrics import Metrics

log = logging.getLogger(__name__)


class PoolLimits(NamedTuple):
    budget_bytes: float = math.inf
    """The loaded models may take this much memory together, with their KV caches full."""
    idle_seconds: float = math.inf
    max_waiting: int = MAX_COUNT
    """So many requests may wait for one load."""


@dataclass(eq=False)
class ModelClaim:
    """One request's hold on a model, or its place among those that wait for one."""

    resident: "_Resident | None" = None
    load: "_Load | None" = None
    keep_alive: float | None = None
    """Seconds that the model is to stay once it is idle, in place of the server's own number."""
    load_seconds: float = 0
    finished: bool = False
    """Its answer is made, and has only to be sent."""


@dataclass(eq=False)
class _Resident:
    offer: Offer
    loaded: LoadedModel
    footprint: Footprint
    idle_seconds: float
    pinned: bool
    claims: set[ModelClaim] = field(default_factory=set)
    leaving: bool = False
    """A load waits for its memory, so it takes no new requests."""
    last_used: float = field(default_factory=time.monotonic)
    timer: asyncio.Task[None] | None = None

    @property
    def busy(self) -> bool:
        return not all(claim.finished for claim in self.claims)


@dataclass(eq=False)
class _Load:
    offer: Offer
    task: asyncio.Task[None] = field(init=False)
    claims: set[ModelClaim] = field(default_factory=set)
    reading: Future[LoadedModel] | None = None
    """This is set once the weights are being read, which cannot be stopped."""
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    error: ApiError | None = None


class ModelPool:
    """Use it on one event loop, but for `take` and `running`, and `close` it afterwards."""

    def __init__(
        self, catalog: Catalog, limits: PoolLimits | None = None, metrics: Metrics | None = None
    ) -> None:
        """The catalog's models report to `metrics`. A pinned model's host has its own."""
        self.catalog, self._limits, self._metrics = catalog, limits or PoolLimits(), metrics
        self._residents: dict[Offer, _Resident] = {}
        self._loads: dict[Offer, _Load] = {}
        self._taking = threading.Lock()
        """This guards the residents and their claims against `take`."""
        self._turn, self._released = asyncio.Lock(), asyncio.Event()
        # One thread, so that an unload ends before the next load begins, and frees memory to the
        # allocator's arena that the load will draw on.
        self._worker = ThreadPoolExecutor(1, "models")
        self._down = False
        for offer in catalog.pinned:
            footprint, load = catalog.plan(offer)
            self._residents[offer] = _Resident(offer, load(), footprint, math.inf, pinned=True)

    @contextmanager
    def claim(self) -> Iterator[ModelClaim]:
        claim = ModelClaim()
        try:
            yield claim
        finally:
            self._release(claim)

    def take(self, claim: ModelClaim, offer: Offer) -> LoadedModel | None:
        """Returns the model that the claim now holds, or None if it must `wait` first."""
        with self._taking:
            resident = claim.resident or self._residents.get(offer)
            if resident is None or (resident.leaving and claim.resident is None):
                return None
            _attach(claim, resident)
            return resident.loaded

    async def wait(self, claim: ModelClaim, offer: Offer) -> None:
        """Returns once the model is loaded, and the claim holds it."""
        if self._down:
            raise ApiError(503, SHUTTING_DOWN)
        if (load := self._loads.get(offer)) is None:
            load = self._loads[offer] = _Load(offer)
            load.task = asyncio.create_task(self._load(load))
        if len(load.claims) >= self._limits.max_waiting:
            message = (
                f"the queue is full: {len(load.claims)} requests wait for {offer.name} to load"
            )
            raise ApiError(429, message, code="queue_full")
        claim.load, start = load, time.perf_counter()
        load.claims.add(claim)
        await load.ended.wait()
        claim.load_seconds = time.perf_counter() - start
        if load.error:
            raise ApiError(*load.error.args)

    def finish(self, claim: ModelClaim) -> None:
        """Without this, a client that stopped reading would hold up every load for ever."""
        claim.finished = True
        self._released.set()

    def running(self) -> list[tuple[ModelCard, float]]:
        """Returns the loaded models, each with the seconds that it will stay if nobody uses it."""
        found = []
        with self._taking:
            for resident in self._residents.values():
                idle = 0 if resident.claims else time.monotonic() - resident.last_used
                cards = cards_of(resident.loaded.model)
                found += [(card, resident.idle_seconds - idle) for card in cards]
        return found

    async def check_health(self) -> None:
        """Only a pinned model's death makes the server unwell, since any other is loaded again."""
        for offer in self.catalog.pinned:
            await self._residents[offer].loaded.host.check_health()

    async def metrics(self) -> bytes:
        if self._metrics:
            return self._metrics.render()
        return await self._residents[self.catalog.pinned[0]].loaded.host.metrics()

    def refuse_all(self) -> None:
        """Fails every request, now and from now on."""
        self._down = True
        for load in list(self._loads.values()):
            load.task.cancel()
            if load.reading:
                self._worker.submit(_discard, load.reading)
            self._end(load, ApiError(503, SHUTTING_DOWN))
        for resident in self._residents.values():
            resident.loaded.host.refuse_all()

    def close(self) -> None:
        self.refuse_all()
        self._worker.shutdown()
        while self._residents:
            _, resident = self._residents.popitem()
            _stop_timer(resident)
            resident.loaded.close()

    async def _load(self, load: _Load) -> None:
        offer = load.offer
        try:
            # Before its turn, so that a model which can never fit keeps no other waiting.
            plan = await asyncio.to_thread(self.catalog.plan, offer)
            async with self._turn:
                # It may have been leaving for a load that was then given up.
                if offer not in self._residents:
                    await self._make_room(offer, plan.footprint)
                    load.reading, start = self._worker.submit(plan.load), time.perf_counter()
                    loaded = await asyncio.wrap_future(load.reading)
                    self._admit(offer, loaded, plan.footprint, start)
                with self._taking:
                    for claim in load.claims:
                        _attach(claim, self._residents[offer])
                self._rest(self._residents[offer])
        except Exception as cause:
            error = ApiError.of(cause)
            log.warning("%s was not loaded: %s", offer.name, error.detail)
            self._end(load, ApiError(*error.args))  # Its traceback would keep the weights alive.
            drop_tracebacks(cause)
            self._worker.submit(_collect)
        else:
            self._end(load, None)

    def _admit(self, offer: Offer, loaded: LoadedModel, footprint: Footprint, start: float) -> None:
        resident = _Resident(offer, loaded, footprint, self._limits.idle_seconds, pinned=False)
        with self._taking:
            self._residents[offer] = resident
        log.info(
            "Loaded %s in %.2f s, with a context of %d tokens; it may take %s",
            offer.name,
            time.perf_counter() - start,
            loaded.model.max_length,
            size_text(footprint.total_bytes),
        )

    def _end(self, load: _Load, error: ApiError | None) -> None:
        del self._loads[load.offer]
        load.error, load.reading = error, None
        load.ended.set()

    async def _make_room(self, offer: Offer, needed: Footprint) -> None:
        """Waits for the answers of the models that must go."""
        for replaced in [r for r in self._residents.values() if r.offer.name == offer.name]:
            replaced.idle_seconds = 0
            self._rest(replaced)
        try:
            while True:
                self._released.clear()
                free = await asyncio.wrap_future(self._worker.submit(machine.free_memory))
                residents = list(self._residents.values())
                # Other programs may have taken memory that was free when the budget was set.
                most = free + sum(resident.footprint.total_bytes for resident in residents)
                if needed.weight_bytes > most:
                    raise too_large(offer.name, needed.weight_bytes, most, "free some memory")
                with self._taking:
                    victims = self._in_the_way(residents, needed, free)
                    for resident in residents:
                        resident.leaving = resident in victims
                if not victims:
                    return
                if any(victim.busy for victim in victims):
                    await self._released.wait()
                    continue
                for victim in victims:
                    self._unload(victim, f"to make room for {offer.name}")
        finally:
            for resident in self._residents.values():
                resident.leaving = False

    def _in_the_way(
        self, residents: list[_Resident], needed: Footprint, free: int
    ) -> list[_Resident]:
        """Spares all that it can: first the busy models, and then the most recently used."""

        def fits_without(victims: list[_Resident]) -> bool:
            staying = [needed, *(r.footprint for r in residents if r not in victims)]
            return (
                sum(each.total_bytes for each in staying) <= self._limits.budget_bytes
                and sum(each.on_gpu for each in staying) <= 1  # Each takes the whole GPU.
                and needed.weight_bytes <= free + sum(r.footprint.weight_bytes for r in victims)
            )

        # A busy model that is leaving stays the choice, or two could take turns for ever.
        victims = sorted(residents, key=lambda r: (r.busy, not r.leaving, r.last_used))
        for resident in victims[::-1]:
            if fits_without(others := [victim for victim in victims if victim is not resident]):
                victims = others
        return victims

    def _release(self, claim: ModelClaim) -> None:
        if load := claim.load:
            load.claims.remove(claim)
            if not (load.claims or load.reading or load.ended.is_set()):
                load.task.cancel()  # Nothing is unloaded for clients that have left.
                self._end(load, None)
        if resident := claim.resident:
            with self._taking:
                resident.claims.remove(claim)
            resident.last_used = time.monotonic()
            if claim.keep_alive is not None and not resident.pinned:
                resident.idle_seconds = claim.keep_alive
            self._rest(resident)
            self._released.set()
        claim.load = claim.resident = None

    def _rest(self, resident: _Resident) -> None:
        """Starts the time after which a model with no claims is unloaded."""
        gone = self._residents.get(resident.offer) is not resident
        if gone or resident.pinned or resident.claims or self._down:
            return
        _stop_timer(resident)
        if resident.idle_seconds:
            resident.timer = asyncio.create_task(self._expire(resident))
        else:
            self._unload(resident, "since it is not to be kept")

    async def _expire(self, resident: _Resident) -> None:
        reason = "since its engine has died"
        with suppress(ApiError):
            await resident.loaded.host.check_health()
            await asyncio.sleep(resident.idle_seconds)
            reason = f"after {resident.idle_seconds:g} s without a request"
        resident.timer = None
        self._unload(resident, reason)

    def _unload(self, resident: _Resident, reason: str) -> None:
        with self._taking:
            if resident.busy:  # A request has just taken it, and its end starts the time again.
                return
            del self._residents[resident.offer]
        _stop_timer(resident)
        log.info("Unloading %s, %s", resident.offer.name, reason)
        self._worker.submit(_give_back, resident.loaded)
        self._released.set()


def _attach(claim: ModelClaim, resident: _Resident) -> None:
    claim.resident = resident
    resident.claims.add(claim)


def _stop_timer(resident: _Resident) -> None:
    if resident.timer:
        resident.timer.cancel()
        resident.timer = None


def _give_back(loaded: LoadedModel) -> None:
    try:
        loaded.close()
    except Exception:
        log.exception("A model could not be closed")
    _collect()


def _discard(reading: Future[LoadedModel]) -> None:
    if not (reading.cancelled() or reading.exception()):
        reading.result().close()


def _collect() -> None:
    re.purge()  # Each load compiles patterns of its own, which would pin the pages around them.
    gc.collect()  # Compiled grammars are held in cycles.
    machine.return_freed_memory()
