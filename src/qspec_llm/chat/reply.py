"""The reply to one prompt: the grammar that holds it, and its reasoning, content and calls."""

import secrets
import string
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from qspec_llm.chat.reasoning import ReasoningParser, Thinking
from qspec_llm.chat.tool_parser import ToolParser
from qspec_llm.chat.tools import ToolFormat
from qspec_llm.core.params import SamplingParams, StructuredOutputsParams
from qspec_llm.core.results import ToolCall
from qspec_llm.text.grammar import ANY_TEXT, Grammars, answer_rule, json_rule

NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
CALL_ID_LENGTH = 9
"""Mistral's templates refuse any id that is not nine letters and digits."""


@dataclass(frozen=True)
class Calling:
    """The calls that a reply may make."""

    form: ToolFormat
    functions: list[Mapping[str, Any]]
    required: bool
    parallel: bool


@dataclass(kw_only=True)
class ReplyParams(SamplingParams):
    thinking: Thinking | None = None
    """Tells the engine where the answer begins, since stop strings apply only to that."""


class Parts(NamedTuple):
    reasoning: str
    content: str
    calls: list[ToolCall]

    @property
    def whole_content(self) -> str | None:
        """Of a whole reply. As in OpenAI's API, None where it has only other parts."""
        return None if not self.content and (self.reasoning or self.calls) else self.content


class ReplyReader:
    """Reads one choice's text. The parts are the same however the text is cut."""

    def __init__(self, thinking: Thinking | None, calling: Calling | None) -> None:
        self._reasoning = thinking and ReasoningParser(thinking)
        self._tools = calling and ToolParser(calling.form, {f["name"] for f in calling.functions})
        self._single = calling is not None and not calling.parallel
        self.calls = 0
        """How many it has given."""

    def push(self, text: str, *, last: bool) -> Parts:
        reasoning = ""
        if self._reasoning:
            reasoning, text = self._reasoning.push(text, last=last)
        text, calls = self._tools.push(text, last=last) if self._tools else (text, [])
        if self._single:
            calls = calls[: 1 - self.calls]
        self.calls += len(calls)
        return Parts(reasoning, text, [ToolCall.of(_call_id(), *call) for call in calls])


def reply_form(
    grammars: Grammars,
    answer: StructuredOutputsParams | None,
    calling: Calling | None,
    thinking: Thinking | None,
) -> StructuredOutputsParams | None:
    """One grammar for the whole reply: any reasoning, then the answer or the calls."""
    enforced = calling and (calling.required or any(f.get("strict") for f in calling.functions))
    if not enforced and not (answer and (calling or thinking)):
        return answer
    rules, replies = [], []
    if calling:
        form = calling.form
        arguments = {
            f["name"]: json_rule(
                {"type": "object", **(f.get("parameters") or NO_PARAMETERS)},
                strict=bool(f.get("strict")),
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
        rule = answer_rule(answer) if answer.grammar is None else f"%lark {{\n{answer.grammar}\n}}"
        rules.append(f"answer: {rule}")
    if thinking:
        rules += thinking.rules(grammars)
    start = f"start: {'thinking ' if thinking else ''}({' | '.join(replies)})"
    return StructuredOutputsParams(grammar="\n".join([start, *rules]))


def _call_id() -> str:
    alphabet = string.ascii_letters + string.digits
    return "".join(secrets.choice(alphabet) for _ in range(CALL_ID_LENGTH))
