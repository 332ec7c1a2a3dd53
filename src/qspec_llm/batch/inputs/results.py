"""Reads the results of `qspec generate` back, exactly as they were written."""

import csv
import io
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from qspec_llm.batch.inputs.files import binary_table, naming
from qspec_llm.batch.inputs.records import Row, json_rows
from qspec_llm.batch.outputs.formats import JsonLines, csv_cell
from qspec_llm.batch.outputs.whole_files import TypedLines
from qspec_llm.batch.values import is_blank, tables_extra
from qspec_llm.core.errors import InputError
from qspec_llm.core.text_files import decode_text, read_bytes

SEPARATORS = ",\t;"


class StoredResults(NamedTuple):
    rows: list[Row]
    holds: Callable[[object, object], bool]
    """Tells whether a stored value is what this format makes of the second."""
    is_delimited: bool = False


def read_results(path: Path) -> StoredResults:
    """A file is known by its contents, since a job may have written to a pipe or under any name."""
    data = read_bytes(path, unzip=True)
    is_json = data.lstrip().startswith(b"{")  # The first releases wrote that under any name.
    match None if is_json else binary_table(path, data):
        case "workbook":
            return StoredResults(list(_sheet_rows(path, data)), TypedLines().holds)
        case "parquet":
            with tables_extra("Parquet files"):
                from qspec_llm.batch.inputs.parquet import read_parquet
            return StoredResults(read_parquet(path, data), TypedLines().holds)
    try:
        # The reader of prompts would tidy the line ends inside cells, which are part of an answer.
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        text = decode_text(path, data)  # It names the place.
    with naming(path):
        if text.lstrip().startswith(("{", "[")):
            return StoredResults(list(json_rows(text)), JsonLines().holds)
        return StoredResults(list(_csv_rows(text)), _is_cell_of, is_delimited=True)


def _is_cell_of(stored: object, value: object) -> bool:
    return (stored or "") == csv_cell(value)


def _csv_rows(text: str) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))

    def reader(separator: str) -> "csv.DictReader[str]":
        return csv.DictReader(io.StringIO(text, newline=""), delimiter=separator, restval="")

    rows, line = max(map(reader, SEPARATORS), key=lambda r: "text" in (r.fieldnames or ())), 1
    try:
        line = rows.line_num + 1
        for cells in rows:
            if any(cells.values()):
                yield Row(line, cells)
            line = rows.line_num + 1
    except csv.Error as error:
        raise InputError(f"line {line}: {error}") from None


def _sheet_rows(path: Path, data: bytes) -> Iterator[Row]:
    with tables_extra("workbooks"):
        from qspec_llm.batch.inputs.workbook import cell_value, open_workbook
    with open_workbook(path, data) as book:
        rows = (list(map(cell_value, cells)) for cells in book.worksheets[0].iter_rows())
        names = next(rows, [])
        for line, cells in enumerate(rows, 2):
            if not all(map(is_blank, cells)):
                yield Row(line, dict.fromkeys(names, "") | dict(zip(names, cells, strict=False)))
