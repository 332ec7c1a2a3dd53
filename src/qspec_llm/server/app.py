"""The routes."""

import asyncio
from importlib import metadata
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse, PlainTextResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from qspec_llm.server.answer import Answer
from qspec_llm.server.bodies import (
    MAX_TOKENIZED,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    TokenizeBody,
)
from qspec_llm.server.chat import ChatWriter, conversation_of
from qspec_llm.server.completions import CompletionWriter, detokenize
from qspec_llm.server.errors import ApiError
from qspec_llm.server.guard import Guard, LimitedRoute
from qspec_llm.server.host import Host
from qspec_llm.server.page import load_page
from qspec_llm.server.served import ServedModel


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    error: ErrorDetail


ANSWER: dict[int | str, dict[str, Any]] = {
    200: {"description": "As in OpenAI's API.", "content": {"text/event-stream": {}}}
}


def build_app(model: ServedModel, host: Host, api_key: str | None = None) -> FastAPI:
    # FastAPI's own documentation pages load scripts from elsewhere, so they are off.
    app = FastAPI(
        title="QSpec",
        version=metadata.version("qspec-llm"),
        docs_url=None,
        redoc_url=None,
        responses={"4XX": {"model": ErrorBody}, "5XX": {"model": ErrorBody}},
    )
    app.state.large_body = asyncio.Lock()
    app.router.route_class = LimitedRoute
    app.add_middleware(Guard, api_key=api_key)
    for kind in (HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _error_response)
    card = {
        "id": model.name,
        "object": "model",
        "created": model.created,
        "owned_by": "qspec",
        "max_model_len": model.max_model_len,
    }
    page, page_headers = load_page()

    # FastAPI runs the routes that are not async on other threads, so that templates and
    # tokenizers do not hold up the loop.

    @app.post("/v1/chat/completions", responses=ANSWER)
    def chat_completions(body: ChatBody) -> Response:
        model.check_name(body.model)
        return Answer(host, ChatWriter(model, body))

    @app.post("/v1/completions", responses=ANSWER)
    def completions(body: CompletionBody) -> Response:
        model.check_name(body.model)
        return Answer(host, CompletionWriter(model, body))

    @app.get("/v1/models")
    async def list_models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Response:
        model.check_name(name)
        return JSONResponse(card)

    @app.post("/tokenize")
    def tokenize(body: TokenizeBody) -> Response:
        model.check_name(body.model)
        limit = max(MAX_TOKENIZED, 2 * model.max_model_len)
        if body.messages and body.prompt is None:
            ids = model.chat.turn(conversation_of(body.messages, body), limit).prompt
            if body.add_special_tokens:
                ids = model.tokenizer.with_special_tokens(ids)
        elif body.prompt is not None and not body.messages:
            special = body.add_special_tokens is not False
            ids = model.tokenizer.encode_prompt(
                body.prompt, add_special_tokens=special, limit=limit
            )
        else:
            raise ApiError(400, "give either prompt or messages")
        return JSONResponse(
            {
                "count": len(ids),
                "max_model_len": model.max_model_len,
                "tokens": ids,
                "token_strs": list(map(model.token_text, ids)) if body.return_token_strs else None,
            }
        )

    @app.post("/detokenize", name="detokenize")
    def decode(body: DetokenizeBody) -> Response:
        model.check_name(body.model)
        return JSONResponse({"prompt": detokenize(model, body.tokens)})

    @app.get("/health")
    async def health() -> Response:
        await host.check_health()
        return JSONResponse({"status": "ok"})

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        return Response(await host.metrics(), media_type="text/plain; version=0.0.4")

    @app.get("/", response_class=HTMLResponse)
    async def chat_page() -> Response:
        return HTMLResponse(page, headers=page_headers)

    return app


async def _error_response(_: Request, error: Exception) -> Response:
    return ApiError.of(error).response()
