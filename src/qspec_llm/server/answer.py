"""Sends a job's answer, and stops the work when the client leaves."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import aclosing

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from qspec_llm.server.errors import ApiError
from qspec_llm.server.guard import LOG_NOTES
from qspec_llm.server.host import Host, Update
from qspec_llm.server.writer import Json, Writer

INLINE_UPDATES = 128
"""A larger backlog is written on another thread, since the loop has other streams to feed."""
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds the chunks back.
]


class Answer(Response):
    def __init__(self, host: Host, writer: Writer) -> None:
        super().__init__()
        self._host, self._writer = host, writer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        notes = scope[LOG_NOTES]
        notes["id"] = self._writer.id
        work = asyncio.create_task(self._run(scope, receive, send))
        gone = asyncio.create_task(_disconnect(receive))
        try:
            await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
        finally:
            gone.cancel()
            work.cancel()
            await asyncio.wait([work])
            usage = self._writer.usage()
            notes.update(
                prompt_tokens=usage["prompt_tokens"],
                cached_tokens=usage["prompt_tokens_details"]["cached_tokens"],
                completion_tokens=usage["completion_tokens"],
                accepted_drafts=usage["completion_tokens_details"]["accepted_prediction_tokens"],
            )
        if not work.cancelled():
            work.result()

    async def _run(self, scope: Scope, receive: Receive, send: Send) -> None:
        writer = self._writer
        async with aclosing(self._host.generate(writer.job)) as news:
            await anext(news)  # A job that is refused still gets its own status.
            if writer.stream:
                return await self._stream(news, scope, send)
            async for updates in news:
                writer.gather(updates)
        body = await asyncio.to_thread(lambda: to_json(writer.whole()))
        return await Response(body, media_type="application/json")(scope, receive, send)

    async def _stream(self, news: AsyncIterator[list[Update]], scope: Scope, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        try:
            async for updates in news:
                chunks = self._writer.chunks(updates)
                long = len(updates) > INLINE_UPDATES or any(u.prompt_logprobs for u in updates)
                body = await asyncio.to_thread(_events, chunks) if long else _events(chunks)
                await send({"type": "http.response.body", "body": body, "more_body": True})
            last = self._writer.last_chunks()
        except Exception as cause:
            error = ApiError.of(cause)
            scope[LOG_NOTES]["stream_error"] = error.status_code
            last = [error.body()]
        await send({"type": "http.response.body", "body": _events(last) + b"data: [DONE]\n\n"})


def _events(chunks: Iterable[Json]) -> bytes:
    return b"".join(b"data: %b\n\n" % to_json(chunk) for chunk in chunks)


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
