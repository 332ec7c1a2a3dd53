"""A chat request's prompt, and the grammar that its tools and its format make together."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from qspec_llm.chat.reasoning import Thinking
from qspec_llm.chat.tools import LLAMA, ToolFormat
from qspec_llm.core.params import StructuredOutputsParams, checked_schema
from qspec_llm.server.bodies import ChatBody, Conversation, Function, Message, PastCall, Tool
from qspec_llm.server.errors import ApiError
from qspec_llm.server.served import ServedModel
from qspec_llm.text.grammar import ANY_TEXT, answer_rule, json_rule

NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class Calling:
    """The calls that a reply may make."""

    form: ToolFormat
    functions: list[Function]
    required: bool
    parallel: bool

    @classmethod
    def of(cls, model: ServedModel, body: ChatBody) -> "Calling | None":
        functions, choice = [tool.function for tool in body.tools or ()], body.tool_choice or "auto"
        if len({function.name for function in functions}) < len(functions):
            raise ApiError(400, "two tools have the same name", "tools")
        for function in functions:
            checked_schema(function.parameters or {})
        if choice == "none" or (choice == "auto" and not functions):
            return None
        if isinstance(choice, Tool):
            functions = [f for f in functions if f.name == choice.function.name]
        if not functions:
            raise ApiError(400, "tool_choice asks for a tool that is not in tools", "tool_choice")
        if choice == "auto" and model.tool_format is None:
            raise ApiError(
                400,
                "this model's chat template has no tool format that is supported (Hermes, Llama 3 "
                'or Mistral), so tool_choice must be "required", "none" or a named function',
                "tool_choice",
            )
        parallel = body.parallel_tool_calls is not False and not isinstance(choice, Tool)
        return cls(model.tool_format or LLAMA, functions, choice != "auto", parallel)


def render(
    model: ServedModel, messages: Sequence[Message], body: Conversation, calling: Calling | None
) -> str:
    variables = dict(body.chat_template_kwargs or {})
    if body.add_generation_prompt is not None:
        variables["add_generation_prompt"] = body.add_generation_prompt
    if isinstance(body, ChatBody) and body.reasoning_effort:
        variables = _effort(model, body.reasoning_effort) | variables
    plain = [_plain(model, message) for message in messages]
    if body.tools:
        leave_out = {"function": {"strict"}}
        variables["tools"] = [
            t.model_dump(exclude_none=True, exclude=leave_out) for t in body.tools
        ]
    if calling and "tools" not in model.template:
        _describe(calling.functions, plain)
    return model.tokenizer.template.render(plain, variables)


def reply_form(
    model: ServedModel,
    answer: StructuredOutputsParams | None,
    calling: Calling | None,
    thinking: Thinking | None,
) -> StructuredOutputsParams | None:
    """One grammar for the whole reply: any reasoning, then the answer or the calls."""
    enforced = calling and (calling.required or any(f.strict for f in calling.functions))
    if not enforced and not (answer and (calling or thinking)):
        return answer
    grammars, rules, replies = model.grammars, [], []
    if calling:
        form = calling.form
        arguments = {
            f.name: json_rule(
                {"type": "object", **(f.parameters or NO_PARAMETERS)}, strict=bool(f.strict)
            )
            for f in calling.functions
        }
        rules += form.rules(grammars, arguments, calling.parallel)
        if calling.required or answer:
            replies.append("opening calls")
        elif form.bare:
            replies += [r"/[^{\s](?s:.*)/", f"{grammars.marker(form.opening)}? calls"]
        else:
            replies += [ANY_TEXT, "lead calls"]
            rules.append(grammars.text_until("lead", form.opening))
    if answer and not (calling and calling.required):
        replies.append("answer")
        rules.append(f"answer: {answer_rule(answer)}")
    if thinking:
        rules += thinking.rules(grammars)
    start = f"start: {'thinking ' if thinking else ''}({' | '.join(replies)})"
    return StructuredOutputsParams(grammar="\n".join([start, *rules]))


def _plain(model: ServedModel, message: Message) -> dict[str, Any]:
    plain = message.model_dump(exclude_none=True)
    if message.role == "developer" and "developer" not in model.template:
        plain["role"] = "system"
    if reasoning := message.reasoning or message.reasoning_content:
        plain["reasoning"] = plain["reasoning_content"] = reasoning
    plain.pop("tool_calls", None)  # Templates test for the key, so an empty list must go.
    if message.tool_calls:
        plain["tool_calls"] = list(map(_plain_call, message.tool_calls))
    if message.tool_calls and "tool_calls" not in model.template:
        # The template would drop them, and leave their results with nothing to answer.
        functions = [call["function"] for call in plain["tool_calls"]]
        text = "; ".join(_json({"name": f["name"], LLAMA.key: f["arguments"]}) for f in functions)
        plain["content"] = [*_parts(plain), {"text": text}]
    return plain


def _plain_call(call: PastCall) -> dict[str, Any]:
    """Templates expect the arguments as an object, where OpenAI's API has their text."""
    plain, arguments = call.model_dump(exclude_none=True), call.function.arguments
    if isinstance(arguments, str):
        try:
            plain["function"]["arguments"] = json.loads(arguments or "{}")
        except (ValueError, RecursionError):
            message = f"the arguments of the call to {call.function.name!r:.80} are not JSON"
            raise ApiError(400, message, "messages") from None
    return plain


def _describe(functions: list[Function], messages: list[dict[str, Any]]) -> None:
    """Tells the model of its tools, where its template does not."""
    listed = (_json(f.model_dump(exclude_none=True, exclude={"strict"})) for f in functions)
    text = "\n".join(["Answer with a call to one of these functions, in JSON:", *listed])
    if messages[0]["role"] != "system":
        messages.insert(0, {"role": "system"})
    messages[0]["content"] = [*_parts(messages[0]), {"text": text}]


def _parts(message: dict[str, Any]) -> list[dict[str, Any]]:
    content = message.get("content") or []
    return [{"text": content}] if isinstance(content, str) else content


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _effort(model: ServedModel, effort: str) -> dict[str, Any]:
    if "reasoning_effort" in model.template:
        return {"reasoning_effort": effort}
    switchable = "enable_thinking" in model.template
    if effort == "none" and (switchable or not Thinking.detect(model.template, "")):
        return {"enable_thinking": False}
    message = f"this model's chat template has no reasoning_effort {effort!r:.40}"
    raise ApiError(400, message, "reasoning_effort", "unsupported_parameter")
