"""Checks real chat templates against QSpec's chat layer.

    python scripts/check_templates.py FOLDER_OR_FILE...

It reads every *.jinja file and the template of every tokenizer_config.json, prints what fails for
each, and exits with status 1 if anything does. CONTRIBUTING.md says where to find templates.
"""

import argparse
import json
import re
import sys
from collections.abc import Iterator
from os.path import commonprefix
from pathlib import Path
from typing import Any

import tokenizers

from qspec_llm import StructuredOutputsParams
from qspec_llm.chat.conversation import EFFORTS, Conversation, Json
from qspec_llm.chat.prompt.template import ChatTemplate, read_template
from qspec_llm.chat.reply.channels import Channels
from qspec_llm.chat.reply.reader import ReplyReader
from qspec_llm.chat.turns import Chat
from qspec_llm.core.assets import TextAssets
from qspec_llm.core.errors import QSpecError
from qspec_llm.text.tokenizer import Tokenizer

SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
MARK = re.compile(r"(?:MARK|SYSTEM|SCHEMA)[0-9]+")
"""Each MARK must keep its place in the order. A template may move the other two."""


def said(role: str, text: str, **fields: Any) -> Json:
    return {"role": role, "content": text, **fields}


def calls(text: str, *cities: str) -> Json:
    made = [{"name": "weather", "arguments": {"city": city}} for city in cities]
    listed = [
        {"id": f"to{f['arguments']['city']}", "type": "function", "function": f} for f in made
    ]
    return said("assistant", text, tool_calls=listed)


def result(city: str, text: str) -> Json:
    return said("tool", text, tool_call_id=f"to{city}")


def tool(name: str, description: str, parameters: Json) -> Json:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


CITY = {"city": {"type": "string", "description": "SCHEMA2"}}
WEATHER = tool("weather", "SCHEMA1", {"type": "object", "properties": CITY, "required": ["city"]})
BOOKING = {
    "type": "object",
    "description": "SCHEMA3",
    "properties": {
        "guest": {"$ref": "#/$defs/Guest"},
        "description": {"type": "string", "description": "SCHEMA4"},
        "view": {"anyOf": [{"type": "string", "enum": ["SCHEMA5"]}, {"type": "null"}]},
        "code": {"type": ["string", "null"], "pattern": "^SCHEMA6", "default": "SCHEMA7"},
        "rooms": {"type": "array", "items": {"$ref": "#/$defs/Guest"}},
    },
    "$defs": {"Guest": {"type": "object", "properties": {"SCHEMA8": {"const": "SCHEMA9"}}}},
}
ANSWER_SCHEMA = {"type": "object", "properties": {"a": {"description": "SCHEMA10"}}}
ARGUMENTS = {"city": 'Köln <b>"1"\n2', "days": 3, "hot": True, "at": [1.5, {"a": "b"}]}
TYPED = {"city": {"type": "string"}, "days": {"type": "integer"}, "hot": {"type": "boolean"}}

ASKED = said("user", "MARK1")
CALLED = [ASKED, calls("", "MARK2"), result("MARK2", "MARK3")]
PLAIN_HISTORIES = {
    "a dialogue": [
        said("system", "SYSTEM1"),
        ASKED,
        said("assistant", "MARK2"),
        said("user", "MARK3"),
    ],
    "late instructions": [
        *(said("developer", "SYSTEM1"), said("developer", "SYSTEM2"), ASKED),
        *(said("assistant", "MARK2"), said("developer", "SYSTEM3"), said("user", "MARK3")),
    ],
    "instructions last": [ASKED, said("system", "SYSTEM1")],
    "the assistant first": [said("assistant", "MARK0"), ASKED],
    "the assistant last": [ASKED, said("assistant", "MARK2")],
    "repeated roles": [
        ASKED,
        *(
            said(role, f"MARK{n}")
            for n, role in enumerate(("user", "assistant", "assistant", "user"), 2)
        ),
    ],
}
TOOL_HISTORIES = {
    "a call": CALLED,
    "words and a call": [ASKED, calls("MARK2", "MARK3"), result("MARK3", "MARK4")],
    "words, then a call": [
        *(ASKED, said("assistant", "MARK2"), calls("", "MARK3"), result("MARK3", "MARK4"))
    ],
    "two rounds": [*CALLED, calls("MARK4", "MARK5"), result("MARK5", "MARK6")],
    "results out of order": [
        *(ASKED, calls("", "MARK2", "b"), result("b", "MARK4"), result("MARK2", "MARK3"))
    ],
    "a call with no result": [ASKED, calls("", "MARK2")],
    "a question in place of the result": [ASKED, calls("", "MARK2"), said("user", "MARK3")],
    "a result with no call": [ASKED, said("assistant", "MARK2"), result("a", "MARK3")],
    "a finished turn": [
        *CALLED,
        said("assistant", "MARK4", reasoning="Hm."),
        said("user", "MARK5"),
    ],
}


class TemplateCheck:
    """Each check yields a line for every fault that it finds."""

    def __init__(self, source: str) -> None:
        bytes_only = tokenizers.ByteLevelBPETokenizer()
        bytes_only.train_from_iterator([], show_progress=False)
        bytes_only.add_special_tokens(list(SPECIAL_TOKENS.values()))
        self._tokenizer = Tokenizer(TextAssets(bytes_only.to_str(), source, SPECIAL_TOKENS))
        self._chat, self._source = Chat(self._tokenizer), source

    def faults(self) -> Iterator[str]:
        checks = (self.histories, self.schemas, self.efforts, self.round_trip, self.prefix_cache)
        for check in checks:
            try:
                yield from check()
            except QSpecError as error:
                yield f"{check.__name__}: {error}"

    def histories(self) -> Iterator[str]:
        for tools, histories in (([], PLAIN_HISTORIES), ([WEATHER], TOOL_HISTORIES)):
            for name, messages in histories.items():
                text = self._prompt(messages, tools)
                yield from _missing(name, [messages, tools], text)
                order = [mark for mark in dict.fromkeys(MARK.findall(text)) if "MARK" in mark]
                if order != sorted(order):
                    yield f"{name}: the order is {' '.join(order)}"
                if not text.endswith(self._endings(tools)):
                    yield f"{name}: the prompt ends in {text[-60:]!r}"
                if re.search(r"developer\W*SYSTEM[23]", text) and "developer" not in self._prompt(
                    [said("developer", "SYSTEM1"), ASKED], []
                ):
                    yield f"{name}: the developer role is mapped only in first place"

    def schemas(self) -> Iterator[str]:
        tools = [WEATHER, tool("book", "SCHEMA0", BOOKING)]
        answer = StructuredOutputsParams(json=ANSWER_SCHEMA)
        text = self._prompt([ASKED], tools, structured_outputs=answer)
        yield from _missing("schemas", [tools, ANSWER_SCHEMA], text)

    def efforts(self) -> Iterator[str]:
        for effort in EFFORTS if self._chat.reasons else ["none"]:
            thinking = self._chat.turn(Conversation([ASKED], reasoning_effort=effort)).thinking
            if effort == "none" and thinking and thinking.opened:
                yield "efforts: none leaves the reasoning open"
        choice = StructuredOutputsParams(choice=["a", "b"])
        if self._chat.turn(Conversation([ASKED], structured_outputs=choice)).thinking:
            yield "efforts: the model may reason in place of a choice"

    def round_trip(self) -> Iterator[str]:
        tools = [tool("weather", "SCHEMA1", {"type": "object", "properties": TYPED})]
        function = {"name": "weather", "arguments": ARGUMENTS}
        call = said(
            "assistant", "", tool_calls=[{"id": "toa", "type": "function", "function": function}]
        )
        text = self._prompt([ASKED, call, result("a", "MARK2")], tools)
        written = text.rpartition("MARK1")[2].partition("MARK2")[0]
        turn = self._chat.turn(Conversation([ASKED], tools, "auto"))
        calling, channels = (
            turn.calling,
            turn.thinking if isinstance(turn.thinking, Channels) else None,
        )
        assert calling
        if calling.form.opening not in written:
            written = written[written.find("{") :]
        parsed = [
            call.function for call in ReplyReader(channels, calling).push(written, last=True).calls
        ]
        if [(f.name, json.loads(f.arguments)) for f in parsed] != [("weather", ARGUMENTS)]:
            yield f"round_trip: {written!r:.200} is read as {parsed}"

    def prefix_cache(self) -> Iterator[str]:
        """A template that rewrites its own history, as Mistral NeMo's does, is held to no more."""
        history = [said("system", "SYSTEM1"), *TOOL_HISTORIES["two rounds"]]
        history += [said("assistant", "MARK7"), said("user", "MARK8")]
        for before, after, kept in ((2, 4, "MARK1"), (4, 6, "MARK3"), (6, 8, "MARK1")):
            prompts = [self._prompt(history[:count], [WEATHER]) for count in (before, after)]
            if kept not in _shared(prompts) and not self._rewrites(
                history[:before], history[:after], kept
            ):
                yield f"prefix_cache: message {after - 1} changes the prompt before {kept}"

    def _rewrites(self, before: list[Json], after: list[Json], kept: str) -> bool:
        template = ChatTemplate(self._source, SPECIAL_TOKENS)
        # These are ids that every template takes.
        histories = json.loads(re.sub(r'"to(MARK.)"', r'"call\1"', json.dumps([before, after])))
        return kept not in _shared([template.render(h, {"tools": [WEATHER]}) for h in histories])

    def _endings(self, tools: list[Json]) -> tuple[str, ...]:
        """The model speaks after a question, after a result, and after a generation prompt."""
        asked, called = self._prompt([ASKED], tools), self._prompt(CALLED, tools)
        unasked = self._prompt([ASKED], tools, add_generation_prompt=False)
        header = asked.removeprefix(_shared([asked, unasked]))
        # The text right after a result may hold the id of its call.
        endings = header, asked.rpartition("MARK1")[2], called.rpartition("MARK3")[2][-16:]
        return tuple(ending for ending in endings if ending.strip())

    def _prompt(self, messages: list[Json], tools: list[Json], **options: Any) -> str:
        ids = self._chat.encode(messages, tools=tools, tool_choice="auto", **options)
        return self._tokenizer.decode(ids, skip_special_tokens=False)


def _shared(texts: list[str]) -> str:
    return commonprefix(texts)  # noqa: RUF071 (These are no paths.)


def _missing(name: str, given: object, text: str) -> Iterator[str]:
    if missing := set(MARK.findall(json.dumps(given))) - set(MARK.findall(text)):
        yield f"{name}: the prompt lacks {' '.join(sorted(missing))}"


def templates(paths: list[Path]) -> Iterator[tuple[str, str]]:
    """Yields the name and the source of each template in these files and folders."""
    for path in paths:
        for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
            if file.suffix == ".jinja":
                yield str(file), read_template(file)
            elif file.name == "tokenizer_config.json":
                source = json.loads(file.read_bytes()).get("chat_template")
                if isinstance(source, str):
                    yield str(file), source


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("paths", nargs="+", type=Path, metavar="FOLDER_OR_FILE")
    passed = count = 0
    for name, source in templates(parser.parse_args(arguments).paths):
        faults = list(TemplateCheck(source).faults())
        print("FAIL" if faults else "ok  ", name, *(f"\n     {fault}" for fault in faults))
        passed, count = passed + (not faults), count + 1
    if not count:
        parser.error("found no *.jinja file, and no tokenizer_config.json with a template")
    print(f"{passed} of {count} templates pass")
    return int(passed < count)


if __name__ == "__main__":
    sys.exit(main())
