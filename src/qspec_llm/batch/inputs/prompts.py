"""Reads a file of prompts: plain text, JSON, or a table with a header."""

import json
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import Any, Self

from qspec_llm.batch.inputs.field_names import by_key, either, field_key, found, with_body
from qspec_llm.batch.inputs.files import is_message, naming, read_rows
from qspec_llm.batch.inputs.options import TURNS, InputOptions
from qspec_llm.batch.inputs.records import Row
from qspec_llm.batch.inputs.template import PromptTemplate
from qspec_llm.batch.values import is_blank, prompt_text
from qspec_llm.core.collector import collector_paused
from qspec_llm.core.errors import InputError
from qspec_llm.core.prompts import Prompt, as_messages

log = logging.getLogger(__name__)

ID_FIELDS = ("id", "custom_id", "task_id", "question_id")
ROLES = ("system", "developer", "user", "assistant", "tool")
SKIP_HINT = ". With {} the other records go on"


class ErrorKind(StrEnum):
    """The reasons why a record gets no usable answer. Its error starts with one of them."""

    BLANK = "blank"
    MALFORMED = "malformed"
    TOO_LONG = "too long"
    NOT_JSON = "not JSON"


@dataclass(frozen=True, slots=True)
class PromptRecord:
    prompt: Prompt
    line: int
    """The record starts on this line of its file."""
    id: str | int | None = None
    fields: Mapping[str, Any] | None = None
    """The fields are as the file has them, or None for a record that is only text or messages."""
    columns: tuple[str, ...] = ()
    """If the record is a row of a table, these are the table's columns."""
    sampling: Mapping[str, Any] | None = None
    """The record's own keywords for SamplingParams."""
    conversation: Mapping[str, Any] | None = None
    """The record's own keywords for Conversation."""
    error: str | None = None
    """A record with an error is not answered. If it could not be read, its prompt is empty."""
    template_time: str | None = None
    """A chat template that asks for the date gets this one, in ISO form."""
    prediction: str = ""
    """The answer is expected to be this text, which is therefore drafted."""

    def failed(self, kind: ErrorKind, cause: object) -> Self:
        return replace(self, error=f"{kind}: line {self.line}: {cause}")


# Records make no cycles, but enough of them would have every object in the process walked.
@collector_paused()
def read_prompts(path: Path, options: InputOptions | None = None) -> list[PromptRecord]:
    options = options or InputOptions()
    rows = read_rows(path, options)
    if isinstance(rows, str):
        lines = enumerate(map(str.strip, rows.split("\n")), 1)
        rows = (Row(number, line) for number, line in lines if line)
    with naming(path):
        records = [_record(row, options) for row in rows]
    if not records:
        raise InputError(f"{path} holds no prompts")
    # If no record can be read, the flags are wrong and not the records.
    if all(str(record.error).startswith(ErrorKind.MALFORMED) for record in records):
        raise InputError(f"{path}, {str(records[0].error).partition(': ')[2]}")
    if any(record.prompt == _first_turn(record.fields or {}) for record in records):
        log.warning("Using only the first of each record's %s in %s", TURNS, path)
    return records


def read_documents(path: Path, field: str | None = None) -> list[Prompt]:
    """Reads like `read_prompts`, except that plain text is one document and not one a line."""
    options = InputOptions(field, flags=["--field"])
    rows = read_rows(path, options)
    if isinstance(rows, str):
        lines = "\n".join(line.rstrip() for line in rows.split("\n"))
        return [re.sub(r"\n{3,}", "\n\n", lines).strip("\n")]
    with naming(path):
        return [_record(row, options).prompt for row in rows]


def _record(row: Row, options: InputOptions) -> PromptRecord:
    label, fields = None, row.value if isinstance(row.value, dict) else None
    try:
        keyed = with_body(fields or {})
        label = next((keyed[name] for name in ID_FIELDS if name in keyed), None)
        label = label if isinstance(label, int | None) else str(label)
        if row.error:
            raise InputError(row.error)
        if fields is None:
            return _plain_record(row, options.template)
        if options.template and _is_blank(keyed, options.template):
            record = PromptRecord(
                options.template.fill(fields), row.line, label, fields, row.columns
            )
            return record.failed(ErrorKind.BLANK, "the template's fields are all blank")
        return PromptRecord(_full_prompt(row, keyed, options), row.line, label, fields, row.columns)
    except InputError as error:
        if options.skip_errors:
            record = PromptRecord("", row.line, label, fields, row.columns)
            return record.failed(ErrorKind.MALFORMED, error)
        hint = options.way_out("--skip-errors", SKIP_HINT, "")
        raise InputError(f"line {row.line}: {error}{hint}") from None


def _plain_record(row: Row, template: PromptTemplate | None) -> PromptRecord:
    prompt = _prompt(row.value)
    if template is None:
        return PromptRecord(prompt, row.line)
    if not isinstance(prompt, str):
        raise InputError("a list of messages has no fields to fill the template with")
    return PromptRecord(template.fill_plain(prompt), row.line, fields={"text": prompt})


def _is_blank(fields: Mapping[str, Any], template: PromptTemplate) -> bool:
    """Whether an answer would be to the template's own words alone."""
    return all(key in fields and is_blank(fields[key]) for key in template.keys)


def _full_prompt(row: Row, fields: Mapping[str, Any], options: InputOptions) -> Prompt:
    template = options.template
    value = template.fill(row.value) if template else _prompt_field(row, fields, options)
    if row.columns and not isinstance(value, list | dict):
        value = prompt_text(value)  # A number or a date is what it would be in CSV.
    prompt = _prompt(value)
    if (system := fields.get("system")) and not (template and "system" in template.keys):
        return _prompt([{"role": "system", "content": system}, *as_messages(prompt)])
    return prompt


def _prompt_field(row: Row, fields: Mapping[str, Any], options: InputOptions) -> object:
    """Returns the value of the first of the options' fields that is filled in."""
    present = [name for name in options.spellings if name in fields]
    takes_turns = options.names == (TURNS,) or not (present or options.field)
    if takes_turns and (turn := _first_turn(fields)):
        return turn
    if not present:
        rename = "rename the one that holds the prompts"
        raise InputError(
            f"no field named {either(options.names)} ({found(row.value)}); "
            + options.way_out("--field", "name one with {}", rename)
        )
    name = next((name for name in present if fields[name] not in (None, "", [])), present[0])
    value = fields[name]
    if name == "messages" and isinstance(value, str):
        return _embedded_json(value)
    if name == "instruction" and not options.field and fields.get("input"):
        return f"{value}\n\n{fields['input']}"  # Alpaca's layout.
    return value


def _prompt(value: object) -> Prompt:
    if value is None or value == [] or (isinstance(value, str) and not value.strip()):
        raise InputError("the prompt is empty")
    if isinstance(value, str):
        return value
    if not isinstance(value, list):
        raise InputError(f"a prompt must be text or a list of messages, got {value!r:.80}")
    messages = []
    for number, item in enumerate(value, 1):
        if not is_message(item):
            raise InputError(f"message {number} must be an object with a role, got {item!r:.80}")
        message = by_key(item)
        if (role := field_key(str(message["role"]))) not in ROLES:
            raise InputError(f"message {number} has the role {role!r:.40}; use {either(ROLES)}")
        messages.append(message | {"role": role})
    return messages


def _embedded_json(cell: str) -> object:
    try:
        return json.loads(cell) if cell.strip() else None
    except (ValueError, RecursionError):
        raise InputError(f"messages must be a JSON list, got {cell!r:.80}") from None


def _first_turn(fields: Mapping[str, Any]) -> str | None:
    turns = fields.get(TURNS)
    return turns[0] if isinstance(turns, list) and turns and isinstance(turns[0], str) else None
