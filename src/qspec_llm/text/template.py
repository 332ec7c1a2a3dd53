"""Renders a conversation with a model's own Jinja template, in a sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from qspec_llm.core.errors import InputError, ModelError

Message = Mapping[str, Any]


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        # The settings and helpers that templates written for transformers rely on.
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=["jinja2.ext.loopcontrols", _Generation],
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _refuse
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        try:
            self._template = environment.from_string(source)
        except (TemplateError, RecursionError, SyntaxError) as error:
            raise ModelError(f"the model's chat template cannot be read: {error}") from None
        self._defaults = {
            **special_tokens,
            "add_generation_prompt": True,
            "tools": None,
            "documents": None,
        }

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any] | None) -> str:
        if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
            raise InputError("a conversation must be a list of one or more messages")
        plain = [_plain(message, index) for index, message in enumerate(messages)]
        try:
            return self._template.render({**self._defaults, **(variables or {}), "messages": plain})
        except Exception as error:  # A template is a program, and can fail in any way.
            raise InputError(f"the chat template refused the conversation: {error}") from None


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _plain(message: object, index: int) -> dict[str, Any]:
    """The message with its content as one string."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError(f"message {index} must be an object with a role and content")
    content = message.get("content")
    if content is None and message["role"] == "assistant":
        content = ""
    if isinstance(content, list):
        if not all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content):
            raise InputError(f"message {index} has a part that is not text; only text is supported")
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise InputError(f"the content of message {index} must be text")
    return {**message, "content": content}


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter escapes HTML, which no model was trained on.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
