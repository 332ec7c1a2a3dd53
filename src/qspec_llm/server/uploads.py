"""Receives and parses request bodies, within limits on their size, their sum and their time."""

import asyncio
import codecs
import re
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic_core import from_json
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from qspec_llm.core.params import nests_deeper
from qspec_llm.server.errors import CLIENT_LEFT, ApiError, drop_tracebacks
from qspec_llm.server.host import SHUTTING_DOWN

MAX_BODY_BYTES = 8 << 20
LARGE_BODY_BYTES = 64 << 10
"""Larger bodies are parsed and tokenized one at a time, which takes 100 times their memory."""
MAX_JSON_DEPTH = 128
MAX_JSON_CONTAINERS = 1 << 18
JSON_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)
MAX_HELD_BYTES = 64 << 20
"""The sum of the large bodies that are arriving or waiting to be parsed."""
SILENCE_SECONDS = 15
UPLOAD_SECONDS = 120
ENCODINGS = ("gzip", "x-gzip", "deflate")
ZLIB_OR_GZIP = zlib.MAX_WBITS | 32
"""With these window bits, zlib tells the two formats by their headers."""


@dataclass(eq=False)
class Upload:
    parts: list[bytes] = field(default_factory=list)
    size: int = 0
    timer: asyncio.Timeout | None = None
    refusal: ApiError | None = None
    """This is set if the upload was dropped before its time was up."""


class Uploads:
    """The bodies that one server holds. Use it on the server's event loop."""

    def __init__(self) -> None:
        self.parsing = asyncio.Lock()
        """This is held while a large body is parsed and tokenized."""
        self._held = 0
        self._arriving: dict[Upload, None] = {}
        """The unfinished uploads, from the one that has been silent longest."""

    @contextmanager
    def hold(self) -> Iterator[Upload]:
        upload = Upload()
        try:
            yield upload
        finally:
            self._release(upload)

    async def receive(self, upload: Upload, request: Request) -> bytes:
        """The body counts toward the sum until `hold` ends."""
        length = int(request.headers.get("content-length", 0))
        _check_size(length)
        try:
            await self._read(upload, request.stream(), length)
        except ClientDisconnect:
            raise ApiError(CLIENT_LEFT, "the client left") from None
        except TimeoutError:
            late = (
                f"the body did not arrive: it may take {UPLOAD_SECONDS} s, and pause for "
                f"{SILENCE_SECONDS} s; send it again, with the right Content-Length"
            )
            error = upload.refusal or ApiError(408, late)
            error.headers = {**(error.headers or {}), "Connection": "close"}
            raise error from None
        finally:
            self._arriving.pop(upload, None)
        body, upload.parts = b"".join(upload.parts), []
        return body

    def refuse_all(self) -> None:
        for upload in list(self._arriving):
            self._drop(upload, ApiError(503, SHUTTING_DOWN))

    async def _read(self, upload: Upload, parts: AsyncIterator[bytes], length: int) -> None:
        clock = asyncio.get_running_loop().time
        deadline = clock() + UPLOAD_SECONDS
        self._arriving[upload] = None
        async with asyncio.timeout(SILENCE_SECONDS) as upload.timer:
            async for part in parts:
                if upload.refusal:
                    break
                upload.timer.reschedule(min(clock() + SILENCE_SECONDS, deadline))
                self._add(upload, part, last=upload.size + len(part) == length)
        if upload.refusal:
            raise TimeoutError

    def _add(self, upload: Upload, part: bytes, last: bool) -> None:
        """Makes room by dropping the uploads that have stalled longest, but never a whole one."""
        _check_size(upload.size + len(part))
        self._held += _weight(upload.size + len(part)) - _weight(upload.size)
        upload.parts.append(part)
        upload.size += len(part)
        self._arriving.pop(upload, None)
        if part and not last:
            self._arriving[upload] = None
        while self._held > MAX_HELD_BYTES:
            if not (stalled := next((u for u in self._arriving if _weight(u.size)), None)):
                break
            full = f"the server holds its limit of {MAX_HELD_BYTES >> 20} MiB of request bodies"
            self._drop(stalled, ApiError(429, f"{full}; send this one again", code="uploads_full"))

    def _drop(self, upload: Upload, refusal: ApiError) -> None:
        del self._arriving[upload]
        self._release(upload)
        upload.refusal = refusal
        if upload.timer and not upload.timer.expired():
            upload.timer.reschedule(0)

    def _release(self, upload: Upload) -> None:
        self._held -= _weight(upload.size)
        upload.parts, upload.size, upload.refusal = [], 0, None


def _weight(size: int) -> int:
    """Small bodies do not count, so that large ones cannot crowd out ordinary requests."""
    return size if size > LARGE_BODY_BYTES else 0


class LimitedRequest(Request):
    def __init__(self, request: Request, body: bytes) -> None:
        super().__init__(request.scope, request.receive)
        self._body = body

    async def json(self) -> Any:
        large = len(self._body) > LARGE_BODY_BYTES
        return await asyncio.to_thread(_parse, self._body) if large else _parse(self._body)


class Postponed(Exception):
    """A route raises this to be run again after `wait`, which is given the request's `receive`.

    Meanwhile the request holds no thread, no parsed body and no turn at parsing.
    """

    def __init__(self, wait: Callable[[Receive], Awaitable[None]]) -> None:
        self.wait = wait


class LimitedRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def parsed(request: Request, body: bytes, compressed: bool) -> Response:
            if len(body) <= LARGE_BODY_BYTES and not compressed:
                return await handler(LimitedRequest(request, body))
            async with request.app.state.uploads.parsing:  # It is not held for the answer.
                if compressed:
                    body = await asyncio.to_thread(_decompress, body)
                return await handler(LimitedRequest(request, body))

        async def limited(request: Request) -> Response:
            if request.method != "POST":
                return await handler(request)
            uploads: Uploads = request.app.state.uploads
            compressed = _is_compressed(request)
            with uploads.hold() as upload:
                body = await uploads.receive(upload, request)
                while True:
                    try:
                        return await parsed(request, body, compressed)
                    except Postponed as postponed:
                        drop_tracebacks(postponed)
                        await postponed.wait(request.receive)

        return limited


def _is_compressed(request: Request) -> bool:
    encoding = request.headers.get("content-encoding", "").strip().lower()
    if encoding not in ("", "identity", *ENCODINGS):
        message = f"the Content-Encoding {encoding!r:.40} is not supported; use gzip or none"
        raise ApiError(415, message)
    return encoding in ENCODINGS


def _decompress(body: bytes) -> bytes:
    stream = zlib.decompressobj(ZLIB_OR_GZIP)
    try:
        plain = stream.decompress(body, MAX_BODY_BYTES + 1)
        _check_size(len(plain))
        if not stream.eof or stream.unused_data:
            raise zlib.error("it is cut short, or has data after its end")
    except zlib.error as error:
        raise ApiError(400, f"the body is not what its Content-Encoding says: {error}") from None
    return plain


def _parse(body: bytes) -> Any:
    brackets = _brackets(body)
    # Most may be in strings, which takes longer to tell.
    if (
        brackets > MAX_JSON_CONTAINERS
        and _brackets(JSON_STRING.sub(b"", body)) > MAX_JSON_CONTAINERS
    ):
        message = f"the body has more than the limit of {MAX_JSON_CONTAINERS} arrays and objects"
        raise ApiError(400, message)
    too_deep = f"the body nests deeper than the limit of {MAX_JSON_DEPTH} levels"
    try:
        # Unlike Python's parser, this one refuses NaN and halves of surrogate pairs.
        value = from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise ApiError(400, too_deep) from None
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    if brackets > MAX_JSON_DEPTH and nests_deeper(value, MAX_JSON_DEPTH):
        raise ApiError(400, too_deep)
    return value


def _brackets(body: bytes) -> int:
    return body.count(b"[") + body.count(b"{")


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(413, f"the body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB")
