"""What a caller asks of a chat model, checked and put in the form that templates read."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from qspec_llm.chat.template import Message
from qspec_llm.core import checks
from qspec_llm.core.errors import InputError
from qspec_llm.core.params import checked_schema

Json = dict[str, Any]
REASONING_FIELDS = ("reasoning", "reasoning_content", "thinking")
"""Templates know a message's reasoning by any of these names."""


class ConversationError(InputError):
    """Names the field of `Conversation` that is at fault, for protocols that report one."""

    def __init__(self, message: str, field: str | None = None, unsupported: bool = False) -> None:
        super().__init__(message)
        self.field, self.unsupported = field, unsupported


@dataclass(frozen=True)
class Conversation:
    """Messages, tools and the choice among them have the shapes of OpenAI's chat API."""

    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    """None is as "auto", except that it takes a template whose calls we cannot tell."""
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None
    """None means yes, unless the final message is continued."""
    continue_final_message: bool = False
    variables: Mapping[str, Any] = field(default_factory=dict)
    """For the template."""

    def __post_init__(self) -> None:
        if not isinstance(self.variables, Mapping):
            raise InputError(f"chat_template_kwargs must be a dict, got {self.variables!r:.80}")
        if self.add_generation_prompt is not None:
            checks.flag("add_generation_prompt", self.add_generation_prompt)
        checks.flag("continue_final_message", self.continue_final_message)
        if self.continue_final_message and self.add_generation_prompt:
            raise ConversationError(
                "continue_final_message and add_generation_prompt cannot both be true",
                "continue_final_message",
            )


def plain_messages(messages: object) -> list[Json]:
    """Each with its content as one string, and the arguments of its calls as objects."""
    if not _is_list(messages) or not messages:
        raise InputError("a conversation must be a list of one or more messages")
    assert isinstance(messages, Sequence)
    return [_message(message, index) for index, message in enumerate(messages)]


def plain_tools(tools: object) -> list[Json]:
    if tools is None:
        return []
    if not _is_list(tools):
        raise ConversationError(f"tools must be a list, got {tools!r:.80}", "tools")
    assert isinstance(tools, Sequence)
    for index, tool in enumerate(tools):
        if not _is_named(tool):
            raise ConversationError(f"tool {index} must be a function with a name", "tools")
        checked_schema(function_of(tool).get("parameters") or {})
    if len({function_of(tool)["name"] for tool in tools}) < len(tools):
        raise ConversationError("two tools have the same name", "tools")
    # `strict` is for the grammar. No model was trained to read it.
    return [
        with_function(tool, {k: v for k, v in function_of(tool).items() if k != "strict"})
        for tool in tools
    ]


def function_of(item: Mapping[str, Any]) -> Any:
    """Of a tool or a call. Like templates, this takes one that lacks the wrapper."""
    return item.get("function", item)


def with_function(item: Mapping[str, Any], function: Json) -> Json:
    return {**item, "function": function} if "function" in item else function


def _message(message: object, index: int) -> Json:
    message = _data(message)
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError(f"message {index} must be an object with a role and content")
    plain = {key: value for key, value in message.items() if value is not None}
    plain["content"] = _content(message, index)
    if reasoning := next(filter(None, map(plain.get, REASONING_FIELDS)), None):
        plain |= dict.fromkeys(REASONING_FIELDS, reasoning)
    # Templates test for the key, so an empty list must go.
    if calls := plain.pop("tool_calls", None):
        calls = list(map(_data, calls)) if _is_list(calls) else None
        if not calls or not all(map(_is_named, calls)):
            raise InputError(f"the tool_calls of message {index} must be functions with names")
        plain["tool_calls"] = list(map(_call, calls))
    return plain


def _content(message: Mapping[str, Any], index: int) -> str:
    content = message.get("content")
    if content is None and message["role"] == "assistant":
        content = ""
    if isinstance(content, list | tuple):
        if not all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content):
            raise InputError(f"message {index} has a part that is not text; only text is supported")
        content = "\n".join(part["text"] for part in content)
    refusal = message.get("refusal") or ""
    if not isinstance(content, str) or not isinstance(refusal, str):
        raise InputError(f"the content of message {index} must be text")
    # A refusal is what the assistant said, and no template looks for it in a field of its own.
    return "\n".join(filter(None, [content, refusal]))


def _call(call: Mapping[str, Any]) -> Json:
    """Templates expect the arguments as an object, where OpenAI's API has their text."""
    function = function_of(call)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            message = f"the arguments of the call to {function['name']!r:.80} are not JSON"
            raise ConversationError(message, "messages") from None
    return with_function(call, {**function, "arguments": arguments})


def _data(value: Any) -> Any:
    """The openai package returns messages and calls as pydantic objects."""
    return value.model_dump() if hasattr(value, "model_dump") else value


def _is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _is_named(item: object) -> bool:
    function = function_of(item) if isinstance(item, Mapping) else None
    return isinstance(function, Mapping) and isinstance(function.get("name"), str)
