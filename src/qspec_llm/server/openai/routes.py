"""Adds OpenAI's routes, and vLLM's two for tokens."""

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from qspec_llm.server.errors import TOO_LONG, ApiError, drop_tracebacks
from qspec_llm.server.guard import client_salt
from qspec_llm.server.openai.bodies import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from qspec_llm.server.openai.chat import ChatWriter, chat_conversation
from qspec_llm.server.openai.completions import CompletionWriter, detokenize
from qspec_llm.server.openai.embeddings import EmbeddingBody, Embeddings
from qspec_llm.server.openai.responses.events import refused_stream
from qspec_llm.server.openai.responses.items import ResponseInput
from qspec_llm.server.openai.responses.request import ResponsesBody
from qspec_llm.server.openai.responses.store import Store
from qspec_llm.server.openai.responses.writer import ResponseWriter
from qspec_llm.server.routing import ANSWER, RouteContext
from qspec_llm.server.served import ServedModel
from qspec_llm.text.tokenizer import PromptTooLong


def add_openai_routes(app: FastAPI, context: RouteContext) -> None:
    @app.post("/v1/chat/completions", responses=ANSWER)
    def chat_completions(request: Request, body: ChatBody) -> Response:
        model = context.accept(request, body)
        return context.answer(request, body, ChatWriter(model, body))

    @app.post("/v1/completions", responses=ANSWER)
    def completions(request: Request, body: CompletionBody) -> Response:
        model = context.accept(request, body)
        return context.answer(request, body, CompletionWriter(model, body))

    @app.post("/v1/embeddings")
    def embeddings(request: Request, body: EmbeddingBody) -> Response:
        return Embeddings(context.hold(request, body, "embed"), request, body)

    @app.post("/tokenize")
    def tokenize(request: Request, body: TokenizeBody) -> Response:
        model = context.accept(request, body, "tokenize")
        ids = _tokenize(model, body, model.max_counted)
        return JSONResponse(
            {
                "count": len(ids),
                "max_model_len": model.max_model_len,
                "tokens": ids,
                "token_strs": list(map(model.token_text, ids)) if body.return_token_strs else None,
            }
        )

    @app.post("/detokenize", name="detokenize")
    def decode(request: Request, body: DetokenizeBody) -> Response:
        model = context.accept(request, body, "tokenize")
        return JSONResponse({"prompt": detokenize(model, body.tokens)})

    _add_response_routes(app, context)


def _add_response_routes(app: FastAPI, context: RouteContext) -> None:
    store = Store()  # It is the server's, so a stored response outlasts an unload.

    def read(
        request: Request, model: ServedModel, body: ResponsesBody, salt: str | None
    ) -> ResponseInput:
        given = ResponseInput(body, store.items(body, salt))
        context.log_ignored(request, given.ignored_settings(model.chat.reasons))
        return given

    @app.post("/v1/responses", responses=ANSWER)
    def responses(request: Request, body: ResponsesBody) -> Response:
        model, salt = context.accept(request, body), client_salt(request, body.cache_salt)
        try:
            writer = ResponseWriter(model, read(request, model, body, salt), store, salt)
        except (ApiError, PromptTooLong) as cause:
            if not (body.stream and ApiError.of(cause).code == TOO_LONG):
                raise
            drop_tracebacks(cause)
            return refused_stream(request, model, body, ApiError.of(cause))
        return context.answer(request, body, writer)

    @app.post("/v1/responses/input_tokens")
    def count_input_tokens(request: Request, body: ResponsesBody) -> Response:
        model = context.accept(request, body)
        given = read(request, model, body, client_salt(request, body.cache_salt))
        turn = model.chat.turn(given.conversation(model.chat.reasons), model.max_counted)
        return JSONResponse({"object": "response.input_tokens", "input_tokens": len(turn.prompt)})

    @app.get("/v1/responses/{id}")
    def retrieve_response(
        request: Request, id: str, stream: bool = False, cache_salt: str | None = None
    ) -> Response:
        if stream:
            raise ApiError(400, "a stored response cannot be streamed", "stream")
        response = store.response(id, client_salt(request, cache_salt))
        return Response(response, media_type="application/json")

    @app.delete("/v1/responses/{id}")
    def delete_response(request: Request, id: str, cache_salt: str | None = None) -> Response:
        store.delete(id, client_salt(request, cache_salt))
        return JSONResponse({"id": id, "object": "response", "deleted": True})


def _tokenize(model: ServedModel, body: TokenizeBody, limit: int) -> list[int]:
    if body.messages and body.prompt is None:
        ids = model.chat.turn(chat_conversation(body, tool_choice="auto"), limit).prompt
        return model.tokenizer.with_special_tokens(ids) if body.add_special_tokens else ids
    if body.prompt is not None and not body.messages:
        special = body.add_special_tokens is not False
        return model.tokenizer.encode_prompt(body.prompt, add_special_tokens=special, limit=limit)
    raise ApiError(400, "give either prompt or messages")
