"""Writes errors in the shape of the protocol that was spoken."""

import logging
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import Scope

from qspec_llm.chat.conversation import ConversationError
from qspec_llm.core.errors import QSpecError
from qspec_llm.core.terminal import size_text
from qspec_llm.server.fields import UNSUPPORTED
from qspec_llm.server.peer_fields import INSTEAD
from qspec_llm.text.tokenizer import PromptTooLong

log = logging.getLogger(__name__)

CLIENT_LEFT = 499
TOO_LONG = "context_length_exceeded"
SHORTEN = "Shorten the prompt, or serve the model with a larger {flag}."
TYPES = {401: "authentication_error", 429: "rate_limit_error"}
ANTHROPIC_TYPES = TYPES | {
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(HTTPException):
    excess = ""
    """This says by how much a prompt is too long, in the words that Anthropic's clients read."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(status, message, HEADERS.get(status))
        self.param, self.code = param, code
        self.args = (status, message, param, code)  # What unpickling calls the class with.

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, HTTPException):
            converted = cls(error.status_code, error.detail)
            converted.headers = error.headers
            return converted
        if isinstance(error, RequestValidationError):
            return _invalid(list(error.errors()))
        if isinstance(error, ConversationError):
            code = "unsupported_parameter" if error.unsupported else None
            return cls(400, str(error), error.field, code)
        if isinstance(error, PromptTooLong):
            message = f"This model's maximum context length is exceeded: {error}. "
            message += SHORTEN.format(flag="--max-model-len")
            return cls(400, message, error.field, TOO_LONG)
        if isinstance(error, QSpecError):
            return cls(400, str(error))
        log.error("A request failed", exc_info=error)
        return cls(500, "the server failed on this request; its log has the cause")

    def body(self) -> dict[str, Any]:
        status = self.status_code
        kind = "server_error" if status >= 500 else TYPES.get(status, "invalid_request_error")
        return {
            "error": {"message": self.detail, "type": kind, "param": self.param, "code": self.code}
        }

    def anthropic_body(self) -> dict[str, Any]:
        kind = ANTHROPIC_TYPES.get(self.status_code, "invalid_request_error")
        # Anthropic's errors have no code, so its clients know this one by its first words.
        message = self.detail
        if self.code == TOO_LONG:
            message = f"prompt is too long: {self.excess}{message}"
        error: dict[str, Any] = {"type": kind, "message": message}
        if self.param == "thread":  # With this, clients go on by sending whole conversations.
            error["details"] = {"error_code": "thread_unsupported_request"}
        return {"type": "error", "error": error}

    def ollama_body(self) -> dict[str, Any]:
        return {"error": self.detail}

    def response(self, scope: Scope) -> JSONResponse:
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        if "/v1/messages" in path or "anthropic-version" in Headers(scope=scope):
            body = self.anthropic_body()
        else:
            body = self.ollama_body() if path.startswith("/api/") else self.body()
        return JSONResponse(body, self.status_code, self.headers)


def not_served(name: str, served: list[str]) -> ApiError:
    way_out = f"ask for {' or '.join(map(repr, served))}"
    if not served:
        way_out = "there is none yet, so on the server run `qspec pull MODEL`"
    message = f"the model {name!r:.80} is not served here; {way_out}"
    return ApiError(404, message, "model", "model_not_found")


def too_large(name: str, needed: int, available: int, advice: str) -> ApiError:
    """It is no 5xx, since clients would send the request again, to no avail."""
    sizes = f"it needs {size_text(needed)}, and the server has {size_text(available)}"
    message = f"{name} does not fit in memory: {sizes}; ask for a smaller model, or {advice}"
    return ApiError(400, message, "model", "model_too_large")


def _invalid(errors: list[Any]) -> ApiError:
    # Of the branches of a union, the one that got furthest is the one that was meant.
    field = errors[0]["loc"][:2]
    error = max(
        (e for e in errors if e["loc"][:2] == field),
        key=lambda e: (e["type"] == "too_long", len(e["loc"]), not e["type"].endswith("_type")),
    )
    branches = ("str", "constrained-str")
    steps = [str(s) for s in error["loc"][1:] if s not in branches and "[" not in str(s)]
    if error["type"] == UNSUPPORTED:
        path = ".".join([*steps, error["ctx"]["field"]])
        instead = INSTEAD.get(error["ctx"]["field"])
        way_out = f"use {instead}" if instead else "leave it out"
        return ApiError(400, f"{path} is not supported; {way_out}", path, "unsupported_parameter")
    path, cause = ".".join(steps)[:200], error["msg"].removeprefix("Value error, ")
    if not path and error["type"] != "value_error":
        return ApiError(400, "the body must be a JSON object, sent as application/json")
    return ApiError(400, f"{path or 'the body'}: {cause}", path or None)


def drop_tracebacks(error: BaseException | None) -> None:
    """Their frames hold the request in a cycle, so refused bodies would pile up until collected."""
    while error is not None:
        error.__traceback__ = None
        error = error.__context__
