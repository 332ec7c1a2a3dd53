"""Adds Ollama's routes."""

import time
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from qspec_llm.core import arithmetic
from qspec_llm.core.matrix import Floats
from qspec_llm.engine.embedding import LEAST_NORM
from qspec_llm.server.bodies import ModelBody
from qspec_llm.server.errors import ApiError
from qspec_llm.server.fields import Json
from qspec_llm.server.ollama.bodies import (
    OllamaChatBody,
    OllamaEmbedBody,
    OllamaGenerateBody,
    OllamaShowBody,
)
from qspec_llm.server.ollama.listing import entries, shown
from qspec_llm.server.ollama.writer import OllamaChatWriter, OllamaGenerateWriter, nanoseconds, now
from qspec_llm.server.openai.embeddings import Embeddings
from qspec_llm.server.routing import RouteContext

API_VERSION = "0.13.0"
"""The release of Ollama whose API this follows. Its clients refuse a server that seems older."""
NEVER = "9999-12-31T00:00:00Z"
COMMANDS = {
    ("POST", "pull"): "run `qspec pull MODEL`, and then `qspec serve MODEL`",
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
            "total_duration": nanoseconds(time.perf_counter() - self.start),
            "load_duration": 0,
            "prompt_eval_count": self.tokens,
        }


def add_ollama_routes(app: FastAPI, context: RouteContext) -> None:
    model = context.model
    names = {*model.names, *([model.embedding.name] if model.embedding else ())}

    def untagged(body: Asked) -> Asked:
        """Clients add Ollama's usual tag to a name that has none."""
        if not body.model or body.model in names:
            return body
        return body.model_copy(update={"model": body.model.removesuffix(":latest")})

    def loaded(body: ModelBody, **said: object) -> Response:
        """A request with nothing to answer asks for the model to be loaded, which it is."""
        head = {"model": body.model or model.name, "created_at": now()}
        return JSONResponse({**head, **said, "done": True, "done_reason": "load"})

    @app.post("/api/chat")
    def ollama_chat(request: Request, body: OllamaChatBody) -> Response:
        context.accept(request, untagged(body), body.ignored_settings(model))
        if not body.messages:
            return loaded(body, message={"role": "assistant", "content": ""})
        return context.answer(request, body, OllamaChatWriter(model, body))

    @app.post("/api/generate")
    def ollama_generate(request: Request, body: OllamaGenerateBody) -> Response:
        context.accept(request, untagged(body), body.ignored_settings(model))
        if not (body.prompt or body.suffix):
            return loaded(body, response="")
        return context.answer(request, body, OllamaGenerateWriter(model, body))

    @app.post("/api/embed")
    def ollama_embed(request: Request, body: OllamaEmbedBody) -> Response:
        body = untagged(body)
        if not body.input:
            return JSONResponse({"model": model.embedding_model(body.model).name, "embeddings": []})
        return OllamaEmbeddings(context, request, body)

    @app.post("/api/show")
    def ollama_show(body: OllamaShowBody) -> Response:
        name = untagged(body).model
        if name not in names:
            model.check_name(name)
        return JSONResponse(shown(model, name or model.name))

    @app.get("/api/tags")
    def ollama_tags() -> Response:
        return JSONResponse({"models": entries(model)})

    @app.get("/api/ps")
    def ollama_ps() -> Response:
        return JSONResponse({"models": [entry | {"expires_at": NEVER} for entry in entries(model)]})

    @app.get("/api/version")
    async def ollama_version() -> Response:
        return JSONResponse({"version": API_VERSION, "qspec_version": app.version})

    async def refuse(request: Request) -> Response:
        name = request.url.path.rpartition("/")[2]
        raise ApiError(400, f"/api/{name} is not supported; {COMMANDS[request.method, name]}")

    for method, name in COMMANDS:
        app.add_route(f"/api/{name}", refuse, [method], include_in_schema=False)
