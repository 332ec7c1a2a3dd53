"""Adds Ollama's routes."""

import time
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from qspec_llm.core import arithmetic
from qspec_llm.core.matrix import Floats
from qspec_llm.engine.embedding import LEAST_NORM
from qspec_llm.server.bodies import ModelBody
from qspec_llm.server.catalog import LoadedModel, Use
from qspec_llm.server.errors import ApiError
from qspec_llm.server.fields import Json
from qspec_llm.server.ollama.bodies import (
    OllamaBody,
    OllamaChatBody,
    OllamaEmbedBody,
    OllamaGenerateBody,
    OllamaPromptBody,
    OllamaShowBody,
)
from qspec_llm.server.ollama.listing import listed, running, shown
from qspec_llm.server.ollama.writer import OllamaChatWriter, OllamaGenerateWriter, nanoseconds, now
from qspec_llm.server.openai.embeddings import Embeddings
from qspec_llm.server.routing import RouteContext, claim_of
from qspec_llm.server.served import ServedModel

API_VERSION = "0.13.0"
"""The release of Ollama whose API this follows. Its clients refuse a server that seems older."""
TAG = ":latest"
COMMANDS = {
    ("POST", "pull"): "on the server, run `qspec pull MODEL`",
    ("POST", "create"): "run `qspec quantize MODEL -o DIR`",
    ("POST", "push"): "run `qspec quantize MODEL -o DIR`, and upload that folder",
    ("POST", "copy"): "give `qspec serve` another --served-model-name",
    ("DELETE", "delete"): "run `qspec rm MODEL`",
}
"""A client cannot change the server's models, so these routes say what its operator can do."""
Asked = TypeVar("Asked", bound=ModelBody)


class OllamaEmbeddings(Embeddings):
    def written(self, vectors: list[Floats]) -> Json:
        """Ollama's vectors have a length of 1, whatever the model's own pooling says."""
        if not self.model.pooling.normalize:
            vectors = [
                vector / max(arithmetic.length(vector.tolist()), LEAST_NORM) for vector in vectors
            ]
        return {
            "model": self.model.name,
            "embeddings": (vector.tolist() for vector in vectors),
            "total_duration": nanoseconds(self.load_seconds + time.perf_counter() - self.start),
            "load_duration": round(self.load_seconds * 1e9),
            "prompt_eval_count": self.tokens,
        }


class OllamaEmbedding(Embeddings):
    def written(self, vectors: list[Floats]) -> Json:
        return {"embedding": vectors[0].tolist()}


def _keep(request: Request, body: OllamaBody | OllamaEmbedBody) -> None:
    if isinstance(body.keep_alive, int | float):
        claim_of(request).keep_alive = body.keep_alive


def add_ollama_routes(app: FastAPI, context: RouteContext) -> None:
    pool, catalog = context.pool, context.pool.catalog

    def untagged(body: Asked) -> Asked:
        """Clients add Ollama's usual tag to a name that has none."""
        if not body.model or not body.model.endswith(TAG) or body.model in catalog.names():
            return body
        return body.model_copy(update={"model": body.model.removesuffix(TAG)})

    def hold(request: Request, body: OllamaBody | OllamaEmbedBody, use: Use) -> LoadedModel:
        loaded = context.hold(request, untagged(body), use)
        _keep(request, body)
        return loaded

    def accept(request: Request, body: OllamaBody) -> ServedModel:
        model = hold(request, body, "generate").model
        context.log_ignored(request, body.ignored_settings(model))
        return model

    def load(request: Request, body: OllamaBody | OllamaEmbedBody, use: Use) -> Json:
        """A request with nothing to answer loads its model, or with no time to keep it unloads."""
        if body.keep_alive != 0 or catalog.pinned:
            name, reason = hold(request, body, use).model.name, "load"
        else:
            offer = catalog.find(untagged(body).model, use)
            pool.take(claim_of(request), offer)
            _keep(request, body)
            name, reason = offer.name, "unload"
        return {
            "model": body.model or name,
            "created_at": now(),
            "done": True,
            "done_reason": reason,
        }

    @app.post("/api/chat")
    def ollama_chat(request: Request, body: OllamaChatBody) -> Response:
        if not body.messages:
            message = {"role": "assistant", "content": ""}
            return JSONResponse(load(request, body, "tokenize") | {"message": message})
        return context.answer(request, body, OllamaChatWriter(accept(request, body), body))

    @app.post("/api/generate")
    def ollama_generate(request: Request, body: OllamaGenerateBody) -> Response:
        if not (body.prompt or body.suffix):
            return JSONResponse(load(request, body, "tokenize") | {"response": ""})
        return context.answer(request, body, OllamaGenerateWriter(accept(request, body), body))

    @app.post("/api/embed")
    def ollama_embed(request: Request, body: OllamaEmbedBody) -> Response:
        if not body.input:
            return JSONResponse({"model": load(request, body, "embed")["model"], "embeddings": []})
        return OllamaEmbeddings(hold(request, body, "embed"), request, body)

    @app.post("/api/embeddings")
    def ollama_embeddings(request: Request, body: OllamaPromptBody) -> Response:
        if not body.input:
            load(request, body, "embed")
            return JSONResponse({"embedding": []})
        return OllamaEmbedding(hold(request, body, "embed"), request, body)

    @app.post("/api/show")
    def ollama_show(body: OllamaShowBody) -> Response:
        return JSONResponse(shown(catalog.card(untagged(body).model)))

    @app.get("/api/tags")
    def ollama_tags() -> Response:
        return JSONResponse({"models": list(map(listed, catalog.cards()))})

    @app.get("/api/ps")
    def ollama_ps() -> Response:
        return JSONResponse({"models": [running(*each) for each in pool.running()]})

    @app.get("/api/version")
    async def ollama_version() -> Response:
        return JSONResponse({"version": API_VERSION, "qspec_version": app.version})

    async def refuse(request: Request) -> Response:
        name = request.url.path.rpartition("/")[2]
        raise ApiError(400, f"/api/{name} is not supported; {COMMANDS[request.method, name]}")

    for method, name in COMMANDS:
        app.add_route(f"/api/{name}", refuse, [method], include_in_schema=False)
