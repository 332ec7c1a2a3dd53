"""Holds what the routes of every protocol need: the way to a model, and the checks they share."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from fastapi import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from qspec_llm.server.answer import Answer, while_connected
from qspec_llm.server.bodies import ModelBody
from qspec_llm.server.catalog import LoadedModel, Offer, Use
from qspec_llm.server.errors import CLIENT_LEFT, ApiError
from qspec_llm.server.guard import LOG_NOTES, client_salt
from qspec_llm.server.ignored import IgnoredLog
from qspec_llm.server.pool import ModelClaim, ModelPool
from qspec_llm.server.served import ServedModel
from qspec_llm.server.uploads import Postponed
from qspec_llm.server.writer import Writer

CLAIM = "qspec.claim"
"""The key, in a request's scope, of its claim on a model."""
ANSWER: dict[int | str, dict[str, Any]] = {
    200: {"description": "As the protocol defines it.", "content": {"text/event-stream": {}}}
}
"""The OpenAPI description of an answer that may be streamed."""


class Claims:
    """Gives each request a claim, which lasts until its answer has been sent."""

    def __init__(self, app: ASGIApp, pool: ModelPool) -> None:
        self._app, self._pool = app, pool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._pool.claim() as scope[CLAIM]:
            await self._app(scope, receive, send)


def claim_of(request: Request) -> ModelClaim:
    claim: ModelClaim = request.scope[CLAIM]
    return claim


class RouteContext:
    """Routes that use it are not async, so FastAPI keeps templates and tokenizers off the loop."""

    def __init__(self, pool: ModelPool) -> None:
        self.pool, self._ignored = pool, IgnoredLog()

    def hold(self, request: Request, body: ModelBody, use: Use) -> LoadedModel:
        """Returns the model that the body names, and logs what in the body will have no effect.

        If the model has yet to be loaded, the route ends here, and is run again once it is.
        """
        offer = self.pool.catalog.find(body.model, use)
        if (loaded := self.pool.take(claim_of(request), offer)) is None:
            raise Postponed(partial(self._wait, request.scope, offer))
        if not self.pool.catalog.pinned:
            request.scope[LOG_NOTES]["model"] = loaded.model.name
        self.log_ignored(request, body.left_out())
        return loaded

    def accept(self, request: Request, body: ModelBody, use: Use = "generate") -> ServedModel:
        return self.hold(request, body, use).model

    def log_ignored(self, request: Request, things: Iterable[str]) -> None:
        self._ignored.add(request.scope["route"].path, things)

    def answer(self, request: Request, body: ModelBody, writer: Writer) -> Answer:
        claim = claim_of(request)
        assert claim.resident is not None
        writer.load_seconds = claim.load_seconds
        on_finish = None if claim.resident.pinned else partial(self.pool.finish, claim)
        job = replace(
            writer.job, cache_salt=client_salt(request, body.cache_salt), on_finish=on_finish
        )
        return Answer(claim.resident.loaded.host, writer, job)

    async def _wait(self, scope: Scope, offer: Offer, receive: Receive) -> None:
        claim = scope[CLAIM]
        await while_connected(self.pool.wait(claim, offer), receive)
        if claim.resident is None:
            raise ApiError(CLIENT_LEFT, "the client left")
        scope[LOG_NOTES]["load_s"] = f"{claim.load_seconds:.3f}"
