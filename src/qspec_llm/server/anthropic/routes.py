"""Adds Anthropic's routes."""

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from qspec_llm.server.anthropic.history import message_conversation
from qspec_llm.server.anthropic.request import MessagesBody
from qspec_llm.server.anthropic.writer import MessageWriter
from qspec_llm.server.routing import ANSWER, RouteContext
from qspec_llm.server.served import ServedModel


def add_anthropic_routes(app: FastAPI, context: RouteContext) -> None:
    def accept(request: Request, body: MessagesBody) -> ServedModel:
        model = context.accept(request, body)
        context.log_ignored(request, body.ignored_settings(model.chat.reasons))
        return model

    @app.post("/v1/messages", responses=ANSWER)
    def messages(request: Request, body: MessagesBody) -> Response:
        return context.answer(request, body, MessageWriter(accept(request, body), body))

    @app.post("/v1/messages/count_tokens")
    def count_tokens(request: Request, body: MessagesBody) -> Response:
        model = accept(request, body)
        turn = model.chat.turn(message_conversation(body, model.chat.reasons), model.max_counted)
        return JSONResponse({"input_tokens": len(turn.prompt)})
