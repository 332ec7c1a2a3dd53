"""One engine as a replica of a Serve deployment."""

import asyncio
import os
import pickle
import secrets
import sys
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from qspec_llm.cluster.model import SharedModel
from qspec_llm.cluster.placement import Route
from qspec_llm.cluster.runtime import listen_on_node_address
from qspec_llm.server.engine_host import SWITCH_SECONDS
from qspec_llm.server.errors import ApiError
from qspec_llm.server.host import Job, Update
from qspec_llm.server.local import host_of
from qspec_llm.server.served import ServedModel

HEARTBEAT_SECONDS = 1
"""The longest gap in a feed, so that a long prefill does not look like a death."""
UNREAD_SECONDS = 600
"""What a front leaves unread for so long is dropped, since that front must have died."""

JobNews = list[Update] | ApiError | None
"""None comes last, however a job has ended."""


@dataclass
class _Outbox:
    """What one front has yet to read."""

    jobs: int = 0
    news: list[tuple[int, JobNews]] = field(default_factory=list)
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    expiry: asyncio.TimerHandle | None = None

    def put(self, key: int, news: JobNews) -> None:
        self.news.append((key, news))
        self.changed.set()


class Replica:
    """Each job is a call, which Serve routes, counts and cancels. Its tokens go by `feed`.

    A message costs Ray over a millisecond, so one carries a whole round of all the front's jobs.
    Values go as plain pickles, which cost less than Ray's own, and errors as values.
    """

    async def __init__(  # type: ignore[misc]
        self, model: SharedModel, second_model: SharedModel | None, name: str, max_queue: int
    ) -> None:
        """`second_model` is that of --embedding-model."""
        listen_on_node_address()
        second = None if second_model is None else (await asyncio.to_thread(second_model.load))[0]
        self._engine, self._identity = await asyncio.to_thread(model.load)
        self._host = host_of(ServedModel.of(name, self._engine), self._engine, second, max_queue)
        self._name = secrets.token_hex(8)
        self._outboxes = defaultdict[str, _Outbox](_Outbox)
        sys.setswitchinterval(SWITCH_SECONDS)

    def __del__(self) -> None:
        """Serve calls this at a clean stop, and then kills the process."""
        if (engine := getattr(self, "_engine", None)) and engine.disk:
            engine.disk.flush()

    async def run(self, job: Job, route: Route, front: str, key: int) -> AsyncIterator[bytes]:
        """Yields an ApiError, or its name and identity. It takes no job for another identity."""
        greeting = pickle.dumps((self._name, self._identity))
        if route.identity not in (None, self._identity):
            yield greeting
            return
        async with aclosing(self._host.generate(job)) as updates:
            try:
                await anext(updates)
            except Exception as error:
                yield pickle.dumps(_survivable(error))
                return
            with self._outbox(front, key) as outbox:
                yield greeting
                try:
                    async for news in updates:
                        outbox.put(key, news)
                except Exception as error:
                    outbox.put(key, _survivable(error))

    async def feed(self, name: str, front: str) -> AsyncIterator[bytes]:
        """Yields lists of keys with news, the first at once, until the front has no job here."""
        if name != self._name:
            return
        outbox = self._outboxes[front]
        while True:
            outbox.changed.clear()
            news, outbox.news = outbox.news, []
            yield pickle.dumps(news)
            if not outbox.jobs and not outbox.news:
                return
            with suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_SECONDS):
                    await outbox.changed.wait()

    async def metrics(self) -> tuple[str, bytes]:
        return self._name, await self._host.metrics()

    async def check_health(self) -> None:
        await self._host.check_health()

    async def record_replica_metadata(self) -> dict[str, Any]:
        """Serve hands this to the router."""
        options = self._engine.options
        cached = self._engine.kv_cache_tokens if options.enable_prefix_caching else 0
        sizes = {"max_num_seqs": options.max_num_seqs, "kv_cache_tokens": cached}
        return {"name": self._name, "identity": self._identity, "sizes": sizes}

    @contextmanager
    def _outbox(self, front: str, key: int) -> Iterator[_Outbox]:
        outbox = self._outboxes[front]
        if outbox.expiry:
            outbox.expiry.cancel()
        outbox.jobs += 1
        try:
            yield outbox
        finally:
            outbox.jobs -= 1
            outbox.put(key, None)
            if not outbox.jobs:
                later = asyncio.get_running_loop().call_later
                outbox.expiry = later(UNREAD_SECONDS, self._outboxes.pop, front)


def _survivable(cause: Exception) -> ApiError:
    error = ApiError.of(cause)
    if error.status_code == 503:
        os._exit(1)  # The engine has died. This moves its streams, and gets the replica replaced.
    return error
