"""Reads a file of prompts: plain text, JSON Lines, JSON, or a table with a header."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qspec_llm.core.errors import InputError
from qspec_llm.prompts.record_files import Row, json_rows, table_rows, unfenced
from qspec_llm.prompts.text_files import read_text_file

PROMPT_FIELDS = ("messages", "prompt", "question", "instruction", "problem", "input", "text")
"""The first of these that a record has is its prompt."""
ID_FIELDS = ("id", "custom_id", "task_id", "question_id")
ROLES = ("system", "developer", "user", "assistant", "tool")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv")
TEXT_SUFFIXES = (".txt", ".text", ".md")

Prompt = str | list[dict[str, Any]]


@dataclass(frozen=True)
class PromptRecord:
    prompt: Prompt
    line: int
    """Where the record starts in its file."""
    id: str | int | None = None


def read_prompts(path: Path, field: str | None = None) -> list[PromptRecord]:
    """`field` names the key or column that holds the prompts, if it has none of the usual names."""
    text = read_text_file(path)
    records = _records(path, text, field)
    if records is None:
        lines = enumerate(text.split("\n"), 1)
        records = [PromptRecord(line.strip(), number) for number, line in lines if line.strip()]
    if not records:
        raise InputError(f"{path} holds no prompts")
    return records


def read_documents(path: Path, field: str | None = None) -> list[Prompt]:
    """As `read_prompts`, except that plain text is one document and not one a line."""
    text = read_text_file(path)
    records = _records(path, text, field)
    if records is None:
        lines = "\n".join(line.rstrip() for line in text.split("\n"))
        return [re.sub(r"\n{3,}", "\n\n", lines).strip("\n")]
    return [record.prompt for record in records]


def _records(path: Path, text: str, field: str | None) -> list[PromptRecord] | None:
    """None for plain text."""
    suffix, names = path.suffix.lower(), (_key(field),) if field else PROMPT_FIELDS
    if not text.strip():
        raise InputError(f"{path} is empty")
    if suffix in TABLE_SUFFIXES + JSON_SUFFIXES:
        text = unfenced(text)
    looks_like_json = re.match(r'\s*(\{\s*"|\[\s*["{\[])', text)
    try:
        if suffix in TABLE_SUFFIXES:
            rows = table_rows(text, lambda cell: _key(cell) in _with_plurals(names))
            if rows is None:
                raise InputError(
                    f"line 1: no header with a column named {_either(names)}; "
                    "add one, or name the column with --field"
                )
        elif suffix in JSON_SUFFIXES or (looks_like_json and (field or _is_json(suffix, text))):
            rows = _unwrapped(json_rows(text), names)
        elif field:
            raise InputError("line 1: plain text has no fields; name a table .csv or .tsv")
        else:
            return None
        return [_record(row, names) for row in rows]
    except InputError as error:
        raise InputError(f"{path}, {error}") from None


def _is_json(suffix: str, text: str) -> bool:
    """In a file named as text, only JSON from end to end counts: a prompt may start with some."""
    try:
        return suffix not in TEXT_SUFFIXES or bool(list(json_rows(text)))
    except InputError:
        return False


def _unwrapped(rows: Iterator[Row], names: tuple[str, ...]) -> list[Row]:
    """Looks inside a file that is one list of messages, or one object around the records."""
    listed = list(rows)
    if listed and all(_is_message(row.value) for row in listed):
        return [Row(listed[0].line, [row.value for row in listed])]
    if len(listed) == 1 and isinstance(whole := listed[0].value, dict):
        lists = [value for value in whole.values() if isinstance(value, list)]
        if len(lists) == 1 and not any(_key(key) in (*names, "body") for key in whole):
            return _unwrapped((Row(listed[0].line, value) for value in lists[0]), names)
    return listed


def _record(row: Row, names: tuple[str, ...]) -> PromptRecord:
    try:
        if not isinstance(row.value, dict):
            return PromptRecord(_prompt(row.value), row.line)
        fields = _fields(row.value)
        if isinstance(fields.get("body"), dict):  # A request of OpenAI's batch format.
            fields |= _fields(fields["body"])
        present = [name for name in _with_plurals(names) if name in fields]
        if not present:
            found = ", ".join(map(repr, row.value))[:200] or "nothing"
            raise InputError(
                f"no field named {_either(names)} (found {found}); name one with --field"
            )
        name = next((name for name in present if fields[name]), present[0])
        value = fields[name]
        if name == "messages" and isinstance(value, str):
            value = _embedded_json(value)
        elif name == "instruction" and name != names[0] and fields.get("input"):
            value = f"{value}\n\n{fields['input']}"  # Alpaca's layout.
        prompt = _prompt(value)
        if system := fields.get("system"):
            prompt = _prompt([{"role": "system", "content": system}, *as_messages(prompt)])
        label = next((fields[name] for name in ID_FIELDS if name in fields), None)
        return PromptRecord(
            prompt, row.line, label if isinstance(label, int | None) else str(label)
        )
    except InputError as error:
        raise InputError(f"line {row.line}: {error}") from None


def as_messages(prompt: Prompt) -> list[dict[str, Any]]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def _prompt(value: object) -> Prompt:
    if value is None or value == [] or (isinstance(value, str) and not value.strip()):
        raise InputError("the prompt is empty")
    if isinstance(value, str):
        return value
    if not isinstance(value, list):
        raise InputError(f"a prompt must be text or a list of messages, got {value!r:.80}")
    messages = []
    for number, item in enumerate(value, 1):
        if not _is_message(item):
            raise InputError(f"message {number} must be an object with a role, got {item!r:.80}")
        message = _fields(item)
        if (role := _key(str(message["role"]))) not in ROLES:
            raise InputError(f"message {number} has the role {role!r:.40}; use {_either(ROLES)}")
        messages.append(message | {"role": role})
    return messages


def _embedded_json(cell: str) -> object:
    try:
        return json.loads(cell) if cell.strip() else None
    except (ValueError, RecursionError):
        raise InputError(f"messages must be a JSON list, got {cell!r:.80}") from None


def _is_message(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    keys = set(map(_key, value))
    return "role" in keys and keys.isdisjoint(PROMPT_FIELDS)


def _fields(record: Mapping[str, Any]) -> dict[str, Any]:
    fields = {_key(key): value for key, value in record.items()}
    if len(fields) < len(record):
        raise InputError(f"two of the fields {', '.join(record):.200} have the same name")
    return fields


def _key(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def _with_plurals(names: tuple[str, ...]) -> tuple[str, ...]:
    return (*names, *(f"{name}s" for name in names))


def _either(names: tuple[str, ...]) -> str:
    return " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
