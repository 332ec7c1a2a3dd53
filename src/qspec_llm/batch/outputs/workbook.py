"""Writes results as an Excel workbook, in which text stays text."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from datetime import date, time, timedelta
from decimal import Decimal
from itertools import chain
from typing import Any, BinaryIO

import openpyxl
from openpyxl.cell import WriteOnlyCell

from qspec_llm.batch.inputs.workbook import EXACT_DIGITS, cell_value, open_workbook
from qspec_llm.batch.outputs.formats import Result
from qspec_llm.batch.outputs.whole_files import START_AGAIN, TypedTable
from qspec_llm.batch.values import canonical_text
from qspec_llm.core.errors import InputError
from qspec_llm.core.text_files import read_bytes

MAX_ROWS, MAX_COLUMNS, MAX_CELL_LENGTH = 1_048_576, 16_384, 32_767
FIRST_YEAR = 1901
"""Excel has no dates before 1900, and takes that for a leap year."""
NEEDS_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})")
"""Matches what XML cannot hold or would change, and text that looks like the escape for it."""
OTHER_FORMATS = "CSV, JSON Lines and Parquet have no such limit"


class WorkbookOutput(TypedTable):
    first_line = 2
    further_cells: Callable[[int], Result] = staticmethod(lambda index: {})
    """Gives a result's cells beside its question that are known before the work."""

    def check_writable(self) -> None:
        for name in (f"~${self.path.name}", f".~lock.{self.path.name}#"):
            if (lock := self.path.with_name(name)).exists():
                raise InputError(
                    f"{self.path} is locked, as it is open in a spreadsheet; close it there, or "
                    f"else delete {lock}"
                )
        if self._total >= MAX_ROWS or len(self.columns) > MAX_COLUMNS:
            raise InputError(
                f"cannot write {self.path}: a sheet holds {MAX_ROWS - 1} results of {MAX_COLUMNS} "
                f"columns; {OTHER_FORMATS}"
            )
        try:
            for index in range(self._total):
                for column, value in {**self._question(index), **self.further_cells(index)}.items():
                    _cell_text(value, column, index + self.first_line)
        except InputError as error:
            raise InputError(f"cannot write {self.path}: {error}") from None

    def _read_rows(self) -> Iterator[Sequence[Any]]:
        with open_workbook(self.path, read_bytes(self.path)) as book:
            rows = ([*map(cell_value, cells)] for cells in book.worksheets[0].iter_rows())
            # Writing the file again would lose whatever has been added to it.
            added = InputError(f"{self.path} holds more than this job's results; {START_AGAIN}")
            if len(book.sheetnames) > 1:
                raise added
            for row in rows:
                if any(cell != "" for cell in row[len(self.columns) :]):
                    raise added
                if any(cell != "" for cell in row):
                    yield row[: len(self.columns)]

    def _write_rows(self, target: BinaryIO, rows: Iterator[list[Any]]) -> None:
        book = openpyxl.Workbook(write_only=True)
        sheet = book.create_sheet("Results")
        sheet.freeze_panes = "A2"
        try:
            for number, row in enumerate(chain([self.columns], rows), 1):
                named = zip(row, self.columns, strict=True)
                sheet.append([_cell(sheet, value, column, number) for value, column in named])
        finally:
            book.save(target)  # Only this removes the library's temporary file.


def _cell(sheet: Any, value: object, column: str, row: int) -> object:
    if value is None or value == "":
        return None
    if isinstance(value, bool) or _is_plain_time(value):
        return value
    cell = WriteOnlyCell(sheet, _cell_text(value, column, row))
    # Left to itself the library would take "=A1" for a formula, and drop a number's last digit.
    cell.data_type = "n" if _is_exact_number(value) else "s"
    return cell


def _cell_text(value: object, column: str, row: int) -> str:
    text = NEEDS_ESCAPE.sub(lambda found: f"_x{ord(found[0]):04X}_", canonical_text(value))
    if (length := len(text.encode("utf-16-le")) // 2) > MAX_CELL_LENGTH:
        raise InputError(
            f"{column!r:.80} in row {row} is too long for a cell, with {length} characters where "
            f"Excel takes {MAX_CELL_LENGTH}; {OTHER_FORMATS}"
        )
    return text


def _is_exact_number(value: object) -> bool:
    if isinstance(value, Decimal):
        return len(value.normalize().as_tuple().digits) <= EXACT_DIGITS and value.is_finite()
    if isinstance(value, int):
        return len(str(abs(value))) <= EXACT_DIGITS
    return isinstance(value, float) and math.isfinite(value)


def _is_plain_time(value: object) -> bool:
    """Whether a cell can hold this date or time, which has no zone and counts milliseconds."""
    microseconds = getattr(value, "microsecond", 0) or getattr(value, "microseconds", 0)
    return bool(
        isinstance(value, date | time | timedelta)
        and getattr(value, "tzinfo", None) is None
        and getattr(value, "year", FIRST_YEAR) >= FIRST_YEAR
        and not microseconds % 1000
        and not getattr(value, "nanosecond", 0)
    )
