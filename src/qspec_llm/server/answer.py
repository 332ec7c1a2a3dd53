"""Sends a job's answer, and stops the work when the client leaves."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import aclosing
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from qspec_llm.server.errors import ApiError
from qspec_llm.server.guard import LOG_NOTES
from qspec_llm.server.host import Host, Job, Update
from qspec_llm.server.writer import Writer

INLINE_UPDATES = 128
"""A larger backlog is written on another thread, since the loop has other streams to feed."""
KEEP_ALIVE_SECONDS = 5
"""A stream that was silent for this long shows that it lives. Prefill can take minutes."""
STREAM_HEADERS = [
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds the chunks back.
]


class Answer(Response):
    def __init__(self, host: Host, writer: Writer, job: Job) -> None:
        """`job` is the writer's, with what only the route knows."""
        super().__init__()
        self._host, self._writer, self._job = host, writer, job
        self._silent, self._begun = True, False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        notes = scope[LOG_NOTES]
        notes["id"] = self._writer.id
        try:
            await while_connected(self._run(scope, receive, send), receive)
        finally:
            notes.update(self._writer.counts()._asdict())
            prefill, decode = (f"{phase.speed:.1f}" for phase in self._writer.phases())
            notes.update(prefill_tokens_per_s=prefill, decode_tokens_per_s=decode)

    async def _run(self, scope: Scope, receive: Receive, send: Send) -> None:
        writer = self._writer
        async with aclosing(self._host.generate(self._job)) as batches:
            await anext(batches)  # A job that is refused still gets its own status.
            if writer.stream:
                return await self._stream(batches, scope, send)
            async for updates in batches:
                writer.stopwatch.count(_tokens_in(updates))
                writer.gather(updates)
        body = await asyncio.to_thread(lambda: to_json(writer.whole()))
        return await Response(body, media_type="application/json")(scope, receive, send)

    async def _stream(self, batches: AsyncIterator[list[Update]], scope: Scope, send: Send) -> None:
        writer, encode = self._writer, self._writer.encode
        headers = [(b"content-type", writer.STREAM_TYPE.encode()), *STREAM_HEADERS]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        if first := writer.first_chunks():
            await send(_part(encode(first)))
        waiting = asyncio.create_task(self._keep_alive(send))
        try:
            async for updates in batches:
                writer.stopwatch.count(_tokens_in(updates))
                self._begun, chunks = True, writer.chunks(updates)
                long = len(updates) > INLINE_UPDATES or any(u.prompt_logprobs for u in updates)
                if body := await asyncio.to_thread(encode, chunks) if long else encode(chunks):
                    self._silent = False
                    await send(_part(body))
            last = writer.last_chunks()
        except Exception as cause:
            error = ApiError.of(cause)
            scope[LOG_NOTES]["stream_error"] = error.status_code
            last = writer.error_chunks(error)
        finally:
            waiting.cancel()
        await send({"type": "http.response.body", "body": encode(last) + writer.STREAM_END})

    async def _keep_alive(self, send: Send) -> None:
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if self._silent:
                await send(_part(self._writer.keep_alive(self._begun)))
            self._silent = True


async def while_connected(answering: Coroutine[Any, Any, None], receive: Receive) -> None:
    """Runs `answering`, and cancels it if the client leaves first."""
    work, gone = asyncio.create_task(answering), asyncio.create_task(_disconnect(receive))
    try:
        await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
    finally:
        gone.cancel()
        work.cancel()
        await asyncio.wait([work])
    if not work.cancelled():
        work.result()


def _tokens_in(updates: list[Update]) -> int:
    return sum(len(update.delta.token_ids) for update in updates)


def _part(body: bytes) -> Message:
    return {"type": "http.response.body", "body": body, "more_body": True}


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
