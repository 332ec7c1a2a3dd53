"""Tells what kind of file holds the prompts, and splits it into rows."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Literal

from qspec_llm.batch.inputs.delimited import first_cells, read_table
from qspec_llm.batch.inputs.field_names import field_key
from qspec_llm.batch.inputs.options import PROMPT_FIELDS, TURNS, InputOptions
from qspec_llm.batch.inputs.records import Row, json_rows, json_rows_or_errors, unfenced
from qspec_llm.batch.values import tables_extra
from qspec_llm.core.errors import InputError
from qspec_llm.core.text_files import OFFICE, PARQUET, ZIP, read_bytes

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv")
TEXT_SUFFIXES = (".txt", ".text", ".md")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")


def read_rows(path: Path, options: InputOptions) -> Iterable[Row] | str:
    """Returns the text itself if it is plain. An error from iterating does not name the file."""
    data, suffix = read_bytes(path, unzip=True), inner_suffix(path)
    if not data:
        raise InputError(f"{path} is empty")
    kind = binary_table(path, data)
    is_workbook, is_parquet = kind == "workbook", kind == "parquet"
    if options.sheet is not None and not is_workbook:
        raise InputError(f"{path} is no workbook, so it has no sheet {options.sheet!r:.80}")
    if options.encoding is not None and (is_workbook or is_parquet):
        raise InputError(f"{path} is no text file, so it needs no --encoding")
    if is_workbook:
        with tables_extra("workbooks"):
            from qspec_llm.batch.inputs.workbook import read_workbook
        return read_workbook(path, data, options)
    if is_parquet:
        with tables_extra("Parquet files"):
            from qspec_llm.batch.inputs.parquet import read_parquet
        return read_parquet(path, data)
    text = options.decode(path, data)
    if not text or text.isspace():
        raise InputError(f"{path} is empty")
    with naming(path):
        return _text_rows(text, suffix, options)


def binary_table(path: Path, data: bytes) -> Literal["workbook", "parquet"] | None:
    """A pipe has no name, and a file that is cut short may have nothing else."""
    if data.startswith((ZIP, OFFICE)) or inner_suffix(path) in WORKBOOK_SUFFIXES:
        return "workbook"
    return "parquet" if data.startswith(PARQUET) or inner_suffix(path) == ".parquet" else None


def inner_suffix(path: Path) -> str:
    """Returns the suffix that says what a file holds, such as .csv for reviews.CSV.gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def naming(path: Path, kind: type[InputError] = InputError) -> Iterator[None]:
    """Puts the file's name in front of an error that starts with a line."""
    try:
        yield
    except kind as error:
        raise InputError(f"{path}, {error}") from None


def is_message(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    keys = set(map(field_key, value))
    return "role" in keys and keys.isdisjoint(PROMPT_FIELDS)


def _text_rows(text: str, suffix: str, options: InputOptions) -> Iterable[Row] | str:
    if suffix in TABLE_SUFFIXES + JSON_SUFFIXES:
        text = unfenced(text)
    looks_like_json = suffix not in TABLE_SUFFIXES and re.match(r'\s*(\{\s*"|\[\s*["{\[])', text)
    if suffix in JSON_SUFFIXES or (
        looks_like_json and (options.needs_fields or _is_json(suffix, text))
    ):
        rows = iter(json_rows_or_errors(text)) if options.skip_errors else json_rows(text)
        return _unwrapped(rows, options.names)
    # A pipe has no name to tell a table by.
    if suffix not in TABLE_SUFFIXES and not options.needs_fields:
        return text
    if table := read_table(text, options.is_wanted, is_tsv=suffix == ".tsv"):
        return table
    raise InputError(f"line 1: {options.no_header(first_cells(text))}")


def _is_json(suffix: str, text: str) -> bool:
    """In a file named as text, only JSON from end to end counts: a prompt may start with some."""
    try:
        return suffix not in TEXT_SUFFIXES or bool(list(json_rows(text)))
    except InputError:
        return False


def _unwrapped(rows: Iterator[Row], names: tuple[str, ...]) -> Iterator[Row]:
    """Looks inside a file that is one list of messages, or one object around the records."""
    listed = list(islice(rows, 2))
    if listed and is_message(listed[0].value):
        listed += rows
        if all(is_message(row.value) for row in listed):
            return iter([Row(listed[0].line, [row.value for row in listed])])
    if len(listed) == 1 and isinstance(whole := listed[0].value, dict):
        lists = [value for value in whole.values() if isinstance(value, list)]
        if len(lists) == 1 and not any(field_key(key) in (*names, "body", TURNS) for key in whole):
            return _unwrapped((Row(listed[0].line, value) for value in lists[0]), names)
    return chain(listed, rows)
