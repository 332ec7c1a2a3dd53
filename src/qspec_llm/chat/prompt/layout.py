"""The forms that a conversation can take, for templates that cannot show the usual one."""

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from qspec_llm.chat.conversation import Json, function_of, joined, merged, with_function
from qspec_llm.chat.formats.base import ToolFormat
from qspec_llm.chat.prompt.inputs import Splices, TemplateInputs
from qspec_llm.text.grammar.schema import json_text

Placement = Literal["together", "apart", "text"]
SystemPlace = Literal["anywhere", "first", "nowhere"]
SYSTEM_PLACES: tuple[SystemPlace, ...] = ("anywhere", "first", "nowhere")
SHORT_ID = re.compile("[A-Za-z0-9]{9}")
"""Mistral's templates take no other kind of id."""
OTHER_SIDE = {"user": "assistant", "assistant": "user"}


@dataclass(frozen=True)
class PromptLayout:
    """The defaults change nothing, and so give the prompt that transformers gives."""

    tools: Literal["variable", "field", "json_field", "text"] = "variable"
    """A field is one of the system message's, and text goes into that message's content."""
    explained: bool = False
    """The system message says how to write a call, even if the tools are listed elsewhere."""
    calls: Literal["field", "field_alone", "text"] = "field"
    """"field_alone" comes with a content of None, and "text" is as the model writes a call."""
    json_arguments: bool = False
    short_ids: bool = False
    several_calls: Placement = "together"
    """With "apart", each call has a turn of its own, followed by its result."""
    content_and_calls: Placement | Literal["spliced"] = "together"
    """With "apart", the content has a turn of its own before the calls. See also `Splices`."""
    results: Literal["tool", "user"] = "tool"
    system: SystemPlace = "anywhere"
    """A system message that stands anywhere else becomes a user's message."""
    alternating: bool = False
    """The user speaks first, and neither side twice running."""

    def with_explanation(self) -> "PromptLayout":
        """Past calls then look as the explanation says, and results come in a known role."""
        return replace(self, explained=True, calls="text", results="user")

    def arrange(self, inputs: TemplateInputs, form: ToolFormat) -> TemplateInputs:
        turns = _turns(self._with_tools(inputs, form))
        if self.short_ids:
            ids = (f"call{number:05d}" for number in itertools.count())
            turns = [_with_short_ids(turn, ids) for turn in turns]
        splices = Splices(form.opening) if self.content_and_calls == "spliced" else None
        messages = [m for turn in turns for m in self._with_calls(turn, form, splices)]
        if self.results == "user":
            messages = _as_users(messages, lambda _, role: role == "tool")
        if self.system != "anywhere":
            kept = 1 if self.system == "first" else 0
            messages = _with_one_system(messages)
            messages = _as_users(messages, lambda at, role: role == "system" and at >= kept)
        if self.alternating:
            messages = _alternating(messages)
        tools = inputs.tools if self.tools == "variable" else []
        return replace(inputs, messages=messages, tools=tools, splices=splices)

    def _with_tools(self, inputs: TemplateInputs, form: ToolFormat) -> list[Json]:
        tools = inputs.tools
        if not tools or (self.tools == "variable" and not self.explained):
            return inputs.messages
        lines = []
        if self.tools == "text":
            lines += ["You can call these functions:", *(json_text(function_of(t)) for t in tools)]
        if self.tools == "text" or self.explained:
            example = form.write([("function_name", {"parameter": "value"})])
            lines += ["To call a function, reply in this form:", example]
            lines.append("If no function is needed, or you have its result, answer in words.")
        system, *others = inputs.with_system_text("\n".join(lines)).messages
        if self.tools in ("field", "json_field"):
            system["tools"] = tools if self.tools == "field" else json_text(tools)
        return [system, *others]

    def _with_calls(
        self, turn: list[Json], form: ToolFormat, splices: Splices | None
    ) -> list[Json]:
        message, *results = turn
        if not (calls := message.get("tool_calls")):
            return turn
        words = self.content_and_calls if message["content"] else "together"
        several = self.several_calls if len(calls) > 1 else "together"
        bare = {key: value for key, value in message.items() if key != "tool_calls"}
        if "text" in (self.calls, words, several):
            written = form.write([(f["name"], f["arguments"]) for f in map(function_of, calls)])
            return [bare | {"content": joined(message["content"], written, between="\n")}, *results]
        if splices and message["content"]:
            function, preamble = function_of(calls[0]), form.write_preamble(message["content"])
            named = function | {"name": splices.new(preamble) + function["name"]}
            calls, bare = [with_function(calls[0], named), *calls[1:]], bare | {"content": ""}
        silent = {"role": message["role"], "content": ""}
        arranged, speaker = ([bare], silent) if words == "apart" else ([], bare)
        groups = _paired(calls, results) if several == "apart" else [(calls, results)]
        for made, answers in groups:
            arranged += [self._calling(speaker, made), *answers]
            speaker = silent
        return arranged

    def _calling(self, message: Json, calls: list[Json]) -> Json:
        if self.json_arguments:
            functions = [
                f | {"arguments": json_text(f["arguments"])} for f in map(function_of, calls)
            ]
            calls = list(map(with_function, calls, functions))
        if self.calls == "field_alone" and not message["content"]:
            message = message | {"content": None}
        return message | {"tool_calls": calls}


ALL_TEXT = PromptLayout(tools="text", calls="text", results="user")
"""This layout asks only that a template shows each message's content."""


def _turns(messages: list[Json]) -> list[list[Json]]:
    """Groups each message with the tool results that follow it."""
    turns: list[list[Json]] = []
    for message in messages:
        if turns and message["role"] == "tool":
            turns[-1].append(message)
        else:
            turns.append([message])
    return turns


def _paired(calls: list[Json], results: list[Json]) -> Iterator[tuple[list[Json], list[Json]]]:
    """Pairs each call with its result. The last also gets any results that have no call."""
    for at, call in enumerate(calls, 1):
        yield [call], results[at - 1 : at if at < len(calls) else None]


def _as_users(messages: list[Json], chosen: Callable[[int, str], bool]) -> list[Json]:
    """Makes the chosen messages a user's, joined to their neighbours to keep turns alternating."""
    runs: list[list[Json]] = []
    before = False
    for at, message in enumerate(messages):
        changed = chosen(at, message["role"])
        if changed:
            label = "Result of the call:\n" if message["role"] == "tool" else ""
            message = {"role": "user", "content": label + message["content"]}
        if (changed or before) and runs and runs[-1][0]["role"] == message["role"] == "user":
            runs[-1].append(message)
        else:
            runs.append([message])
        before = changed
    return list(map(merged, runs))


def _with_short_ids(turn: list[Json], ids: Iterator[str]) -> list[Json]:
    message, *results = turn
    if not message.get("tool_calls"):
        return turn
    calls, answers = [], []
    for (call,), own in _paired(message["tool_calls"], results):
        id = call["id"] if SHORT_ID.fullmatch(str(call.get("id"))) else next(ids)
        calls.append(call | {"id": id})
        answers += [result | {"tool_call_id": id} for result in own]
    return [message | {"tool_calls": calls}, *answers]


def _with_one_system(messages: list[Json]) -> list[Json]:
    """Joins the system messages at the start, of which agents send several."""
    leading = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
    return [merged(leading), *messages[len(leading) :]] if leading else messages


def _alternating(messages: list[Json]) -> list[Json]:
    """Makes the sides alternate. Templates that insist on this skip calls and results."""
    runs: list[list[Json]] = []
    spoke = "assistant"
    for message in messages:
        role = message["role"]
        if role not in OTHER_SIDE or "tool_calls" in message:
            runs.append([message])
        elif runs and runs[-1][0]["role"] == role and "tool_calls" not in runs[-1][0]:
            runs[-1].append(message)
        else:
            if role == spoke:
                runs.append([{"role": OTHER_SIDE[role], "content": ""}])
            runs.append([message])
            spoke = role
    return list(map(merged, runs))
