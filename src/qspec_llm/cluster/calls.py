"""The front's side of `Replica.run` and `Replica.feed`."""

import asyncio
import contextvars
import itertools
import logging
import pickle
import secrets
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Any

from ray.exceptions import RayActorError, RayError
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from qspec_llm.cluster.replica import News
from qspec_llm.cluster.runtime import last_cause
from qspec_llm.server.errors import ApiError
from qspec_llm.server.host import Job

log = logging.getLogger(__name__)


class Lost(Exception):
    """The replica has died, or cannot be reached."""


@dataclass
class _Inbox:
    replica: str | None = None
    news: asyncio.Queue[News] = field(default_factory=asyncio.Queue)


class Calls:
    def __init__(self, replicas: DeploymentHandle[Any], patience: float) -> None:
        self._handle, self._patience = replicas.options(stream=True), patience
        self._front, self._keys = secrets.token_hex(8), itertools.count()
        self._inboxes: dict[int, _Inbox] = {}
        self._readers: dict[str, asyncio.Task[None]] = {}
        self._unread: set[str] = set()
        """Replicas that have taken a job since their last feed began, and so may need another."""

    async def run(self, job: Job, identity: str | None) -> AsyncGenerator[Any, None]:
        """Yields the identity of the replica that got the job, then its lists of updates.

        Raises ApiError or Lost. Closing it before the job has ended cancels the work.
        """
        key, unfinished = next(self._keys), job.sequences
        call: Any = self._handle.run.remote(job, identity, self._front, key)
        inbox = self._inboxes[key] = _Inbox()
        try:
            if isinstance(reply := pickle.loads(await anext(call)), ApiError):
                raise reply
            inbox.replica, there = reply
            self._listen(reply[0])
            yield there
            while news := await inbox.news.get():
                if isinstance(news, ApiError):
                    raise news
                unfinished -= sum(bool(update.piece.finish_reason) for update in news)
                yield news
            raise Lost
        except (RayActorError, DeploymentUnavailableError):
            raise Lost from None
        finally:
            del self._inboxes[key]
            if unfinished:
                call.cancel()

    def _listen(self, replica: str) -> None:
        self._unread.add(replica)
        if replica not in self._readers:
            # Serve cancels the calls made for a request that is cancelled, and this is for many.
            reader = asyncio.create_task(self._read(replica), context=contextvars.Context())
            self._readers[replica] = reader

    async def _read(self, replica: str) -> None:
        whole = False
        try:
            while replica in self._unread:
                self._unread.remove(replica)
                await self._follow(replica)
            whole = True
        except (RayError, DeploymentUnavailableError, StopAsyncIteration, TimeoutError) as error:
            log.warning("A replica was lost: %s", last_cause(error))
        finally:
            del self._readers[replica]
            self._unread.discard(replica)
            for inbox in () if whole else self._inboxes.values():
                # A job whose replica is not yet known may have had tokens in this feed too.
                if inbox.replica in (replica, None):
                    inbox.news.put_nowait(None)

    async def _follow(self, replica: str) -> None:
        call: Any = self._handle.feed.remote(replica, self._front)
        try:
            data = await asyncio.wait_for(anext(call), self._patience)
            while data:
                for key, news in pickle.loads(data):
                    if inbox := self._inboxes.get(key):
                        inbox.news.put_nowait(news)
                data = await anext(call, None)
        except BaseException:
            call.cancel()
            raise
