"""Turns a job's stored results into the records that were asked, and refuses what is none."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from qspec_llm.batch.inputs.field_names import field_key
from qspec_llm.batch.inputs.files import naming
from qspec_llm.batch.inputs.prompts import PromptRecord
from qspec_llm.batch.inputs.records import Row
from qspec_llm.batch.inputs.results import read_results
from qspec_llm.batch.made_with import MadeWith, long_values
from qspec_llm.batch.outputs.columns import VERIFYING_KEYS, added_columns
from qspec_llm.batch.outputs.formats import Result, is_guarded
from qspec_llm.batch.scoring import column_of
from qspec_llm.batch.values import as_text, canonical_text, encodable, is_blank
from qspec_llm.core.errors import InputError
from qspec_llm.core.prompts import Prompt
from qspec_llm.engine.sampling import MIN_TEMPERATURE

NEEDED_KEYS = ("index", "text", "finish_reason", "prompt_tokens", "completion_tokens")


class StoredResult(NamedTuple):
    values: Result
    place: int
    """This is its `index`."""
    made_with: MadeWith
    record: PromptRecord
    """Its line is that of the results. It has an error if it was never put to the model."""

    @property
    def is_unseeded(self) -> bool:
        params = self.made_with.params
        return params.temperature >= MIN_TEMPERATURE and params.seed is None

    @property
    def added(self) -> dict[str, str]:
        form = self.made_with.params.structured_outputs
        if self.made_with.probabilities and form:
            return added_columns(list(map(column_of, form.choice or ())))
        return added_columns(self.made_with.json_keys)


class StoredJob:
    """Every result is read and checked here, before any work."""

    def __init__(self, path: Path) -> None:
        self.path, self._file = path, read_results(path)
        self.holds = self._file.holds
        if not self._file.rows:
            raise InputError(f"{path} holds no results of qspec generate")
        self._known: dict[str, MadeWith] = {}
        with naming(path):
            for row in self._file.rows:
                _check_keys(row)
            self.results = list(map(self._result, self._file.rows))

    @cached_property
    def _settings(self) -> dict[str, dict[str, Any]]:
        """Maps the text of each `made_with` that is an object to that. Most rows have the same."""
        texts = {as_text(row.value["made_with"]) for row in self._file.rows}
        return {text: found for text in texts if isinstance(found := _parsed(text), dict)}

    @cached_property
    def _long_values(self) -> dict[str, Any]:
        return long_values(self._settings.values())

    def _result(self, row: Row) -> StoredResult:
        values, text = row.value, as_text(row.value["made_with"])
        try:
            if text not in self._settings:
                raise InputError("made_with is no JSON object; the result is cut short or changed")
            if text not in self._known:
                self._known[text] = MadeWith.read(self._settings[text], self._long_values)
            made_with = self._known[text]
            if not (index := canonical_text(values["index"])).isdecimal() or len(index) > 18:
                raise InputError(f"index must be a whole number, got {index!r:.80}")
            error = None
            if values.get("error") and canonical_text(values["prompt_tokens"]) == "0":
                error = str(values["error"])
            record = PromptRecord(
                self._prompt(values, made_with, needed=not error),
                row.line,
                sampling=made_with.sampling,
                conversation=made_with.conversation,
                error=error,
                template_time=made_with.template_time,
                prediction=encodable(as_text(values["text"])),
            )
        except InputError as error:
            raise InputError(f"line {row.line}: {error}") from None
        return StoredResult(values, int(index), made_with, record)

    def _prompt(self, values: Result, made_with: MadeWith, needed: bool) -> Prompt:
        column = made_with.prompt_column
        if (stored := values.get(column)) in (None, ""):
            if needed:
                raise InputError(f"the result lacks its {column!r:.80}, so it cannot be verified")
            return ""
        if field_key(column) == "messages":
            messages = _parsed(stored) if isinstance(stored, str) else stored
            if not isinstance(messages, list):
                raise InputError(f"{column} must be a JSON list, got {stored!r:.80}")
            return messages
        text = as_text(stored)
        is_ours = self._file.is_delimited and is_guarded(text) and not made_with.own_apostrophe
        return text[1:] if is_ours else text


def _check_keys(row: Row) -> None:
    values = row.value if isinstance(row.value, dict) else {}
    lacking = [key for key in NEEDED_KEYS if key not in values]
    lacking += [key for key in VERIFYING_KEYS if is_blank(values.get(key))]
    if not lacking:
        return
    cause = f"the result lacks {' and '.join(lacking)}, so it cannot be verified"
    if values.keys() >= {"custom_id", "response"}:
        cause = "this is a result of qspec run-batch; only those of qspec generate can be verified"
    elif "settings" not in values and len(lacking) > len(VERIFYING_KEYS):
        cause = f"this is not a result of qspec generate: it lacks {', '.join(lacking)}"
    elif "made_with" not in values and "fingerprint" not in values:
        cause += "; a job that QSpec 0.1.0 began has neither, and must be run again"
    raise InputError(f"line {row.line}: {cause}")


def _parsed(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None
