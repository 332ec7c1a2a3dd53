"""One engine as a replica of a Serve deployment."""

import asyncio
import os
import pickle
import secrets
import sys
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from qspec_llm.cluster.model import SharedModel
from qspec_llm.cluster.runtime import keep_replica_on_loopback
from qspec_llm.engine import Engine
from qspec_llm.server.engine_host import SWITCH_SECONDS, EngineHost
from qspec_llm.server.errors import ApiError
from qspec_llm.server.host import Job
from qspec_llm.server.served import ServedModel


class Replica:
    async def __init__(self, model: SharedModel, name: str, max_queue: int) -> None:  # type: ignore[misc]
        keep_replica_on_loopback()
        engine, self._identity = await asyncio.to_thread(model.load)
        self._host = EngineHost(engine, ServedModel.of(name, engine).grammars, name, max_queue)
        self._engine: Engine = engine
        self._name = secrets.token_hex(8)
        sys.setswitchinterval(SWITCH_SECONDS)

    async def generate(self, job: Job, identity: str | None) -> AsyncIterator[bytes]:
        """Yields its identity, then lists of updates, and perhaps an ApiError at the end.

        It does not take a job that needs another identity. Values go as plain pickles, which cost
        less than Ray's own, and errors as values, which Ray does not wrap.
        """
        if identity not in (None, self._identity):
            yield pickle.dumps(self._identity)
            return
        try:
            async with aclosing(self._host.generate(job)) as news:
                async for updates in news:
                    yield pickle.dumps(updates or self._identity)
        except Exception as cause:
            error = ApiError.of(cause)
            if error.status_code == 503:
                # The engine has died. To go with it moves every stream, and gets us replaced.
                os._exit(1)
            yield pickle.dumps(error)

    async def metrics(self) -> tuple[str, bytes]:
        return self._name, await self._host.metrics()

    async def check_health(self) -> None:
        await self._host.check_health()

    async def record_replica_metadata(self) -> dict[str, Any]:
        """Serve hands this to the router."""
        options = self._engine.options
        cached = self._engine.kv_cache_tokens if options.enable_prefix_caching else 0
        seat = {"max_num_seqs": options.max_num_seqs, "kv_cache_tokens": cached}
        return {"identity": self._identity, "seat": seat}
