"""Answers OpenAI's batch files by handing each line to the server's routes, with no socket."""

import asyncio
import json
from collections import deque
from collections.abc import Awaitable, Callable, MutableMapping, Sequence
from typing import Any, BinaryIO

import xxhash

from qspec_llm.batch.inputs.requests import BatchRequest
from qspec_llm.batch.job import FileJob
from qspec_llm.batch.outputs.formats import Result
from qspec_llm.batch.settings import OTHER_SETTINGS, JobIdentity, settings_hash
from qspec_llm.core.errors import QSpecError

Event = MutableMapping[str, Any]
App = Callable[
    [Event, Callable[[], Awaitable[Event]], Callable[[Event], Awaitable[None]]], Awaitable[None]
]
"""An ASGI application."""

ID_PREFIX = "batch_req_"
UNAVAILABLE = 503
REPORT_SECONDS = 0.5


class BatchJob(FileJob):
    """A result's id is a hash of its request and one of the settings, so it needs no other key."""

    def __init__(
        self, requests: Sequence[BatchRequest], identity: JobIdentity, arithmetic: str
    ) -> None:
        """`arithmetic` differs wherever the same model and settings may answer otherwise."""
        super().__init__(len(requests), identity)
        self.requests, self._settings = requests, identity.settings
        self._hash = identity.digest(arithmetic=arithmetic)
        self.failed, self.tokens = 0, 0
        self.first_failure: str | None = None
        self.names_another_model = False

    def question(self, index: int) -> Result:
        request = self.requests[index]
        asked = json.dumps([index, request.custom_id, request.url, request.body])
        digest = xxhash.xxh3_64_hexdigest(asked.encode())
        return {"id": f"{ID_PREFIX}{digest}{self._hash}", "custom_id": request.custom_id}

    def accept(self, result: Result) -> str | None:
        stored, expected = str(result.get("id")), self.question(self.done)["id"]
        if not stored.startswith(ID_PREFIX):
            return "this is not a result of qspec run-batch"
        if not stored.startswith(request_part := expected.removesuffix(self._hash)):
            return f"this answers another request than input line {self.requests[self.done].line}"
        if stored != expected and not self.released.wrote_response(
            stored.removeprefix(request_part), self._settings, settings_hash
        ):
            return OTHER_SETTINGS
        self._count(result)
        return None

    async def run(self, app: App, at_once: int, file: BinaryIO, report: Callable[[], None]) -> None:
        pending: deque[asyncio.Task[Result]] = deque()
        running: set[asyncio.Task[Result]] = set()
        started = self.done
        try:
            while self.done < self.total:
                while started < self.total and len(running) < at_once:
                    pending.append(asyncio.create_task(self._answer(app, started)))
                    running.add(pending[-1])
                    started += 1
                _, running = await asyncio.wait(
                    running, timeout=REPORT_SECONDS, return_when=asyncio.FIRST_COMPLETED
                )
                while pending and pending[0].done():
                    answer = pending.popleft().result()
                    self.append(file, answer)
                    self._count(answer)
                    self.tokens += _output_tokens(answer)
                report()
        finally:
            for task in pending:
                task.cancel()
            await asyncio.gather(*pending, return_exceptions=True)

    async def _answer(self, app: App, index: int) -> Result:
        request = self.requests[index]
        if request.error is not None:
            return _failure(request, None, request.error.code, request.error.cause)
        status, body = await _post(app, str(request.url), json.dumps(request.body).encode())
        request_id = f"req_{self.question(index)['id'].removeprefix(ID_PREFIX)}"
        response = {"status_code": status, "request_id": request_id, "body": body}
        if status == 200:
            return {"response": response, "error": None}
        error = body["error"]
        if status == UNAVAILABLE:  # No fault of the line, so it is left for the next run.
            raise QSpecError(f"{error['message']}; the job stopped at input line {request.line}")
        return _failure(request, response, error.get("code") or error["type"], error["message"])

    def _count(self, result: Result) -> None:
        if isinstance(error := result.get("error"), dict):
            self.failed += 1
            self.first_failure = self.first_failure or error.get("message")
            self.names_another_model |= error.get("code") == "model_not_found"


def _failure(request: BatchRequest, response: Result | None, code: str, cause: str) -> Result:
    error = {"code": code, "message": f"line {request.line}: {cause}"}
    return {"response": response, "error": error}


def _output_tokens(answer: Result) -> int:
    usage = answer["response"]["body"].get("usage", {}) if answer["response"] else {}
    return int(usage.get("completion_tokens") or usage.get("output_tokens") or 0)


async def _post(app: App, path: str, body: bytes) -> tuple[int, dict[str, Any]]:
    headers = {"host": "localhost", "content-type": "application/json", "content-length": len(body)}
    scope = {
        "type": "http",
        "asgi": {"version": "3.0"},
        "http_version": "1.1",
        "method": "POST",
        "scheme": "http",
        "path": path,
        "query_string": b"",
        "headers": [(name.encode(), str(value).encode()) for name, value in headers.items()],
    }
    # Once the body is read the queue stays empty, as for a client that never leaves.
    incoming, outgoing = asyncio.Queue[Event](), list[Event]()
    incoming.put_nowait({"type": "http.request", "body": body})

    async def send(event: Event) -> None:
        outgoing.append(event)

    await app(scope, incoming.get, send)
    start, *parts = outgoing
    return start["status"], json.loads(b"".join(part.get("body", b"") for part in parts))
