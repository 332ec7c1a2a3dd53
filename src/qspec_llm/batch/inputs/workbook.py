"""Reads a sheet of an Excel workbook as a table, with the values that Excel shows."""

import io
import logging
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, time
from itertools import islice
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.styles.numbers import is_datetime
from openpyxl.utils import get_column_letter, range_boundaries
from openpyxl.utils.escape import unescape

from qspec_llm.batch.inputs.options import InputOptions
from qspec_llm.batch.inputs.records import Row
from qspec_llm.batch.inputs.tables import HEADER_LINES, Table, find_header
from qspec_llm.batch.values import as_text
from qspec_llm.core import text_files
from qspec_llm.core.errors import InputError

log = logging.getLogger(__name__)

MERGED = re.compile(rb"""mergeCell\s+ref=["']([A-Z]+[0-9]+:[A-Z]+[0-9]+)""")
FORMULA = re.compile(rb"<(\w+:)?f[ />]")
PADDED = re.compile(r"00+(-0+)*")
"""Matches the number formats that show an id or a postal code with its leading zeros."""
EXACT_DIGITS = 15
"""Excel rounds a longer number, which would change an id."""
MAX_CELLS = 1 << 26
"""A row is as wide as its last cell, so a small file could otherwise fill any memory."""


class _Unusable(str):
    """The text of a cell that has no value: an error such as #N/A, or blank for a formula."""


def read_workbook(path: Path, data: bytes, options: InputOptions) -> Table:
    with open_workbook(path, data) as book:
        sheet = _choose_sheet(path, book, options)
        where = f"{path}, sheet {sheet.title!r}"
        rows = list(_filled_rows(sheet))
        # In the mode that streams a sheet, the library tells of neither merged cells nor formulas.
        with sheet._get_source() as source:
            markup = source.read()
        if FORMULA.search(markup):
            with open_workbook(path, data, formulas=True) as other:
                _mark_uncomputed(where, rows, sheet, other[sheet.title])
    merged = _fill_merged(rows, markup)
    head = _as_names(rows[:HEADER_LINES])
    if (place := find_header(head, options.is_wanted)) is None:
        fullest = max(head, key=lambda cells: sum(map(bool, cells)), default=[])
        raise InputError(f"{where}: {options.no_header(filter(None, fullest))}")
    names = head[place]
    wanted = [column for column, name in enumerate(names) if options.is_wanted(name)]
    # In a header of two rows, the lower one names the columns that the upper one only groups.
    while place + 1 < len(head) and (rows[place + 1].line, wanted[0]) in merged:
        place += 1
        names = [lower or upper for upper, lower in zip(names, head[place], strict=True)]
    names += [""] * (max(len(row.value) for row in rows) - len(names))
    body = [_checked(row, wanted) for row in rows[place + 1 :]]
    return Table(Row(rows[place].line, names), body, options.is_wanted)


@contextmanager
def open_workbook(path: Path, data: bytes, *, formulas: bool = False) -> Iterator[Any]:
    """Sheets are parsed as they are read, so damage may come to light anywhere in the block."""
    if data.startswith(text_files.OFFICE):
        raise InputError(
            f"{path} is protected by a password, or is in Excel's old .xls format; "
            "save it as .xlsx with no password"
        )
    if path.name.startswith("~$"):
        raise InputError(f"{path} is the lock file that Excel keeps for {path.name[2:]}")
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            # A member is never read past the size that it declares.
            if sum(part.file_size for part in archive.infolist()) > text_files.MAX_FILE_BYTES:
                limit = text_files.MAX_FILE_BYTES >> 20
                raise InputError(f"{path} unpacks to more than the limit of {limit} MiB; split it")
            if not any(name.endswith("workbook.xml") for name in archive.namelist()):
                raise InputError(
                    f"{path} is a ZIP archive or an office document, but no Excel workbook; "
                    "save it as .xlsx, CSV or JSON Lines"
                )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They are about charts, styles and the like.
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=not formulas)
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # Some writers declare too few rows.
            yield book
    except (InputError, MemoryError):
        raise
    except Exception as error:  # The library passes on whatever its parsers raise.
        raise InputError(
            f"{path} is cut short, damaged or no workbook ({error!s:.200}); save or copy it again"
        ) from None


def cell_value(cell: Any) -> Any:
    value = cell.value
    if isinstance(value, str):
        return _Unusable(value) if cell.data_type == "e" else unescape(value)
    if isinstance(value, datetime) and value.time() == time():
        return value.date() if is_datetime(cell.number_format.lower()) == "date" else value
    if isinstance(value, int | float) and value >= 0 and value == int(value):
        layout = re.sub(r'[\\"]', "", cell.number_format)
        if PADDED.fullmatch(layout) and len(str(int(value))) <= layout.count("0"):
            digits = iter(str(int(value)).zfill(layout.count("0")))
            return "".join(next(digits) if mark == "0" else mark for mark in layout)
    if isinstance(value, float) and value.is_integer() and abs(value) < 10**EXACT_DIGITS:
        return int(value)  # Excel shows 7 for the 7.0 that some programs write.
    return "" if value is None else value


def _choose_sheet(path: Path, book: Any, options: InputOptions) -> Any:
    if options.sheet is not None:
        for sheet in book.worksheets:
            if sheet.title.strip().casefold() == options.sheet.strip().casefold():
                return sheet
        raise InputError(
            f"{path} has no sheet {options.sheet!r:.80}; it has {_titles(book.worksheets)}"
        )
    visible = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
    heads = {sheet: _as_names(list(islice(_filled_rows(sheet), HEADER_LINES))) for sheet in visible}
    filled = [sheet for sheet, head in heads.items() if head]
    if not filled:
        raise InputError(f"{path} is empty")
    fitting = [s for s in filled if find_header(heads[s], options.is_wanted) is not None] or filled
    if len(fitting) > 1:
        advice = options.way_out("--sheet", "choose one with {}", "save one of them by itself")
        raise InputError(f"{path} has several sheets of data ({_titles(fitting)}); {advice}")
    if len(filled) > 1:
        log.warning("Reading the sheet %s, which alone has the prompts' column", _titles(fitting))
    return fitting[0]


def _filled_rows(sheet: Any) -> Iterator[Row]:
    count = 0
    for number, cells in enumerate(sheet.iter_rows(), 1):
        if (count := count + len(cells) + 1) > MAX_CELLS:
            raise InputError(f"the sheet {sheet.title!r} spans over {MAX_CELLS} cells; split it")
        values = [v.strip() if type(v) is str else v for v in map(cell_value, cells)]
        while values and values[-1] == "":
            values.pop()
        if values:
            yield Row(number, values)


def _mark_uncomputed(where: str, rows: list[Row], values: Any, formulas: Any) -> None:
    """Finds the formulas that a program wrote, and that no spreadsheet has worked out since."""
    by_line, names = {row.line: row for row in rows}, []
    for shown, written in zip(values.iter_rows(), formulas.iter_rows(), strict=True):
        for value, cell in zip(shown, written, strict=True):
            # A formula whose value is empty text has the type "str".
            if cell.data_type == "f" and value.value is None and value.data_type == "n":
                row = by_line.setdefault(cell.row, Row(cell.row, []))
                _set_cell(row, cell.column - 1, _Unusable())
                names.append(cell.coordinate)
    rows[:] = map(by_line.__getitem__, sorted(by_line))
    if names:
        message = "%s: %d formulas have no saved value and count as blank, the first in %s"
        log.warning(message, where, len(names), names[0])


def _fill_merged(rows: list[Row], markup: bytes) -> set[tuple[int, int]]:
    """Gives each row the cells that are merged down into it. Returns their lines and columns."""
    places, filled = {row.line: place for place, row in enumerate(rows)}, set()
    for area in MERGED.findall(markup):
        left, top, _, bottom = (bound or 0 for bound in range_boundaries(area.decode()))
        if top not in places or left > len(rows[place := places[top]].value):
            continue
        value = rows[place].value[left - 1]
        while (place := place + 1) < len(rows) and rows[place].line <= bottom:
            if (rows[place].line, left - 1) in filled:
                break  # Areas that overlap would otherwise take quadratic time.
            _set_cell(rows[place], left - 1, value)
            filled.add((rows[place].line, left - 1))
    return filled


def _set_cell(row: Row, column: int, value: object) -> None:
    row.value.extend([""] * (column + 1 - len(row.value)))
    row.value[column] = value


def _checked(row: Row, wanted: list[int]) -> Row:
    """A row whose prompt would be made from a cell with no value gets an error."""
    for column in wanted:
        if column < len(row.value) and isinstance(cell := row.value[column], _Unusable):
            unsaved = (
                "a formula with no saved value; open the workbook in a spreadsheet and save it"
            )
            cause = f"the error {cell}" if cell else unsaved
            return row._replace(error=f"{get_column_letter(column + 1)}{row.line} holds {cause}")
    return row


def _as_names(rows: list[Row]) -> list[list[str]]:
    width = max((len(row.value) for row in rows), default=0)
    return [[*map(as_text, row.value), *[""] * (width - len(row.value))] for row in rows]


def _titles(sheets: list[Any]) -> str:
    return ", ".join(repr(sheet.title) for sheet in sheets)[:300]
