"""The forms that a conversation can take, for templates that cannot show the usual one."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from qspec_llm.chat.conversation import Json, function_of, with_function
from qspec_llm.chat.tools import ToolFormat

Placing = Literal["together", "apart", "text"]


@dataclass(frozen=True)
class Material:
    """All that a template is given."""

    messages: list[Json]
    tools: list[Json]
    variables: Mapping[str, Any]

    @property
    def involves_tools(self) -> bool:
        used = (m["role"] == "tool" or "tool_calls" in m for m in self.messages)
        return bool(self.tools) or any(used)


@dataclass(frozen=True)
class Layout:
    """The defaults change nothing, and so give the prompt that transformers gives."""

    tools: Literal["variable", "field", "json_field", "text"] = "variable"
    """The fields are the system message's. Text goes into its content."""
    calls: Literal["field", "field_alone", "text"] = "field"
    """Alone, they come with a content of None. Text is as the model writes a call."""
    json_arguments: bool = False
    several_calls: Placing = "together"
    """Apart, each call has a turn of its own, followed by its result."""
    words_and_calls: Placing = "together"
    """Apart, the words have a turn of their own before the calls."""
    results: Literal["tool", "user"] = "tool"
    system: Literal["anywhere", "first", "nowhere"] = "anywhere"
    """Where a system message may stand. Elsewhere it becomes a user's."""

    def arrange(self, material: Material, form: ToolFormat) -> Material:
        messages = list(self._with_tools(material, form))
        messages = [m for turn in _turns(messages) for m in self._with_calls(turn, form)]
        if self.results == "user":
            labelled = [_labelled(m) if m["role"] == "tool" else m for m in messages]
            messages = _as_users(labelled, lambda _, role: role == "tool")
        if self.system != "anywhere":
            kept = 1 if self.system == "first" else 0
            messages = _as_users(messages, lambda at, role: role == "system" and at >= kept)
        tools = material.tools if self.tools == "variable" else []
        return replace(material, messages=messages, tools=tools)

    def _with_tools(self, material: Material, form: ToolFormat) -> list[Json]:
        messages, tools = material.messages, material.tools
        if not tools or self.tools == "variable":
            return messages
        if messages[0]["role"] != "system":
            messages = [{"role": "system", "content": ""}, *messages]
        system = dict(messages[0])
        if self.tools == "text":
            system["content"] = _joined(system["content"], _description(tools, form))
        else:
            system["tools"] = tools if self.tools == "field" else _json(tools)
        return [system, *messages[1:]]

    def _with_calls(self, turn: list[Json], form: ToolFormat) -> list[Json]:
        message, *results = turn
        if not (calls := message.get("tool_calls")):
            return turn
        words = self.words_and_calls if message["content"] else "together"
        several = self.several_calls if len(calls) > 1 else "together"
        bare = {key: value for key, value in message.items() if key != "tool_calls"}
        if "text" in (self.calls, words, several):
            written = form.write([(f["name"], f["arguments"]) for f in map(function_of, calls)])
            return [bare | {"content": _joined(message["content"], written)}, *results]
        silent = {"role": message["role"], "content": ""}
        arranged, speaker = ([bare], silent) if words == "apart" else ([], bare)
        groups = _paired(calls, results) if several == "apart" else [(calls, results)]
        for made, answers in groups:
            arranged += [self._calling(speaker, made), *answers]
            speaker = silent
        return arranged

    def _calling(self, message: Json, calls: list[Json]) -> Json:
        if self.json_arguments:
            functions = [f | {"arguments": _json(f["arguments"])} for f in map(function_of, calls)]
            calls = list(map(with_function, calls, functions))
        if self.calls == "field_alone" and not message["content"]:
            message = message | {"content": None}
        return message | {"tool_calls": calls}


ALL_TEXT = Layout(tools="text", calls="text", results="user")
"""Asks of a template only that it shows what was said."""


def _turns(messages: list[Json]) -> list[list[Json]]:
    """Each message with the tool results that follow it."""
    turns: list[list[Json]] = []
    for message in messages:
        if turns and message["role"] == "tool":
            turns[-1].append(message)
        else:
            turns.append([message])
    return turns


def _paired(calls: list[Json], results: list[Json]) -> Iterator[tuple[list[Json], list[Json]]]:
    """Each call with its results: by id, or else by position."""
    places = {str(call["id"]): at for at, call in enumerate(calls) if call.get("id")}
    answers: list[list[Json]] = [[] for _ in calls]
    for at, result in enumerate(results):
        answers[places.get(str(result.get("tool_call_id")), min(at, len(calls) - 1))].append(result)
    return zip(([call] for call in calls), answers, strict=True)


def _as_users(messages: list[Json], chosen: Callable[[int, str], bool]) -> list[Json]:
    """Joins them to any user's turn beside them, since some templates insist on alternation."""
    runs: list[list[Json]] = []
    before = False
    for at, message in enumerate(messages):
        changed = chosen(at, message["role"])
        if changed:
            message = {"role": "user", "content": message["content"]}
        if (changed or before) and runs and runs[-1][0]["role"] == message["role"] == "user":
            runs[-1].append(message)
        else:
            runs.append([message])
        before = changed
    return [
        run[0] | {"content": "\n\n".join(m["content"] for m in run)} if run[1:] else run[0]
        for run in runs
    ]


def _labelled(result: Json) -> Json:
    return result | {"content": f"Result of the call:\n{result['content']}"}


def _description(tools: list[Json], form: ToolFormat) -> str:
    listed = [_json(function_of(tool)) for tool in tools]
    example = form.write([("NAME", {"PARAMETER": "VALUE"})])
    return "\n".join(["You can call these functions:", *listed, "Write a call as:", example])


def _joined(first: str, second: str) -> str:
    return f"{first}\n{second}" if first else second


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
