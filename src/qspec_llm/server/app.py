"""Builds the FastAPI application and its routes."""

from collections.abc import Sequence
from importlib import metadata

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import HTMLResponse, JSONResponse, PlainTextResponse
from fastapi.routing import APIRoute
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from qspec_llm.server.anthropic.routes import add_anthropic_routes
from qspec_llm.server.cards import ModelCard
from qspec_llm.server.catalog import Catalog
from qspec_llm.server.errors import ApiError, drop_tracebacks
from qspec_llm.server.fields import Json
from qspec_llm.server.guard import Guard
from qspec_llm.server.ollama.routes import add_ollama_routes
from qspec_llm.server.openai.routes import add_openai_routes
from qspec_llm.server.page import load_page
from qspec_llm.server.pool import ModelPool
from qspec_llm.server.routing import Claims, RouteContext
from qspec_llm.server.uploads import LimitedRoute, Uploads


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    error: ErrorDetail


def build_app(
    pool: ModelPool,
    api_keys: Sequence[str] = (),
    allowed_origins: Sequence[str] | None = None,
) -> FastAPI:
    # FastAPI's own documentation pages load scripts from elsewhere, so they are off.
    app = FastAPI(
        title="QSpec",
        version=metadata.version("qspec-llm"),
        docs_url=None,
        redoc_url=None,
        responses={"4XX": {"model": ErrorBody}, "5XX": {"model": ErrorBody}},
    )
    app.state.uploads = Uploads()
    app.router.route_class = LimitedRoute
    app.add_middleware(Claims, pool=pool)
    app.add_middleware(Guard, api_keys=api_keys)
    if allowed_origins:
        # Outside the guard: a preflight has no key, and a page must be able to read a refusal.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=allowed_origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["Retry-After"],
        )
    for kind in (HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _error_response)
    context = RouteContext(pool)
    add_openai_routes(app, context)
    add_anthropic_routes(app, context)
    add_ollama_routes(app, context)
    _add_model_list(app, pool.catalog)
    _add_status_routes(app, pool)
    return app


def _add_model_list(app: FastAPI, catalog: Catalog) -> None:
    """OpenAI's and Anthropic's clients share these routes, so an entry has the fields of both."""

    def entry(card: ModelCard) -> Json:
        return {
            "id": card.name,
            "object": "model",
            "created": card.created,
            "owned_by": "qspec",
            "max_model_len": card.max_model_len,
            "type": "model",
            "display_name": card.name,
            "created_at": card.created_at,
            "lifecycle": "active",
            "max_input_tokens": card.max_length,
            "max_tokens": card.max_length,
            "embedding_only": not card.generates,
        }

    @app.get("/v1/models")
    def list_models() -> Response:
        listed = list(map(entry, catalog.cards()))
        first, last = (listed[at]["id"] if listed else None for at in (0, -1))
        page = {"has_more": False, "first_id": first, "last_id": last}
        return JSONResponse({"object": "list", "data": listed, **page})

    @app.get("/v1/models/{name:path}")
    def retrieve_model(name: str) -> Response:
        return JSONResponse(entry(catalog.card(name)))


def _add_status_routes(app: FastAPI, pool: ModelPool) -> None:
    page, page_headers = load_page()

    @app.get("/health")
    async def health() -> Response:
        await pool.check_health()
        return JSONResponse({"status": "ok"})

    @app.get("/version")
    async def version() -> Response:
        return JSONResponse({"version": app.version})

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        return Response(await pool.metrics(), media_type="text/plain; version=0.0.4")

    @app.head("/", include_in_schema=False)  # Ollama's own command checks a server with this.
    @app.get("/", response_class=HTMLResponse)
    async def chat_page() -> Response:
        return HTMLResponse(page, headers=page_headers)


async def _error_response(request: Request, cause: Exception) -> Response:
    error = ApiError.of(cause)
    drop_tracebacks(cause)
    if error.status_code in (404, 405) and not isinstance(cause, ApiError):
        routes = [
            f"{method} {route.path_format}"
            for route in request.app.routes
            if isinstance(route, APIRoute)
            for method in route.methods or ()
        ]
        asked = f"{request.method} {request.scope['path']:.100}"
        error.detail = f"there is no route {asked}; the routes are {', '.join(routes)}"
    return error.response(request.scope)
