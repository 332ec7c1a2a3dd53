"""A `Host` whose engines are Serve's replicas, and whose streams outlive them."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Awaitable
from contextlib import aclosing
from typing import Any, TypeVar

from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from qspec_llm.cluster import MAX_DEATHS
from qspec_llm.cluster.calls import Calls, ReplicaLost
from qspec_llm.cluster.model import how_identities_differ
from qspec_llm.cluster.progress import RequestProgress
from qspec_llm.cluster.totals import Totals
from qspec_llm.server.errors import ApiError
from qspec_llm.server.host import SHUTTING_DOWN, Job, Update

log = logging.getLogger(__name__)

T = TypeVar("T")

RETRY_SECONDS = 0.25
ASK_SECONDS = 5
"""The time that all replicas get to report."""


class ClusterHost:
    def __init__(self, replicas: DeploymentHandle[Any], model: str, timeout: float) -> None:
        """A request waits `timeout` seconds for a replica, at first and after each death."""
        self._replicas, self._timeout = replicas, timeout
        self._calls = Calls(replicas)
        self._totals = Totals(model)
        self._waits: set[asyncio.Timeout] = set()
        self._refusing = False
        self._identities: list[str] = []

    async def generate(self, job: Job) -> AsyncGenerator[list[Update], None]:
        progress, accepted = RequestProgress(job), False
        identity: str | None = None  # That of the replica which made the first tokens.
        for _ in range(MAX_DEATHS):
            there, news = await self._hand_over(progress.remainder(accepted), identity)
            async with aclosing(news):
                if accepted:
                    self._totals.failovers += 1
                else:
                    accepted = True
                    yield []
                try:
                    while not progress.finished:
                        updates = await self._wait(anext(news))
                        identity = there
                        for update in updates:
                            progress.record(update)
                        yield updates
                    return
                except ReplicaLost:
                    continue
        raise ApiError(503, f"{MAX_DEATHS} replicas in turn died while they had this request")

    async def check_health(self) -> None:
        try:
            if not await self._ask_all("check_health"):
                raise ApiError(503, "no replica is running")
        except TimeoutError:
            pass  # One slow replica does not make the server unwell, and Serve is watching it.

    async def metrics(self) -> bytes:
        try:
            return self._totals.render(dict(await self._ask_all("metrics")))
        except TimeoutError:
            raise ApiError(503, f"a replica did not report within {ASK_SECONDS} s") from None

    def refuse_all(self) -> None:
        self._refusing = True
        for wait in self._waits:
            if not wait.expired():
                wait.reschedule(0)

    def close(self) -> None:
        self.refuse_all()

    async def _hand_over(
        self, job: Job, identity: str | None
    ) -> tuple[str, AsyncGenerator[Any, None]]:
        """Returns the identity of the replica that accepts the job, and its updates."""
        deadline, other = time.monotonic() + self._timeout, None
        while (left := deadline - time.monotonic()) > 0:
            news = self._calls.run(job, identity)
            try:
                there = await self._wait(anext(news), left)
                self._note_identity(there)
                if identity in (None, there):
                    return there, news
                other = there
            except (ReplicaLost, TimeoutError):
                pass
            await news.aclose()
            await asyncio.sleep(RETRY_SECONDS)
        message = f"no replica could take the request within {self._timeout:g} s"
        if identity is not None:
            message = f"the replica died in the middle of the answer, and {message}"
            if other is not None:
                cause = how_identities_differ(identity, other)
                message += f": it would go on differently on this replica, since {cause}"
        raise ApiError(503, message, code="no_replica")

    def _note_identity(self, identity: str) -> None:
        """Warns once of each kind of replica that would not answer as the first one did."""
        if identity not in self._identities:
            self._identities.append(identity)
            if cause := how_identities_differ(self._identities[0], identity):
                log.warning("A replica does not answer as the first one did: %s", cause)

    async def _wait(self, step: Awaitable[T], seconds: float | None = None) -> T:
        """Awaits `step`, unless the time runs out or the server stops."""
        try:
            async with asyncio.timeout(0 if self._refusing else seconds) as wait:
                self._waits.add(wait)
                try:
                    return await step
                finally:
                    self._waits.remove(wait)
        except TimeoutError:
            if self._refusing:
                raise ApiError(503, SHUTTING_DOWN) from None
            raise

    async def _ask_all(self, method: str) -> list[Any]:
        """Returns the replies of the replicas that are well."""
        try:
            call = self._replicas.broadcast(method)
            replies = await call.results_async(timeout_s=ASK_SECONDS, return_exceptions=True)
        except DeploymentUnavailableError:
            return []
        return [reply for reply in replies if not isinstance(reply, BaseException)]
