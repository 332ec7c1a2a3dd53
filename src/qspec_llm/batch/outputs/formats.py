"""How results are laid out in a file: as JSON Lines, or as a table."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from qspec_llm.batch.values import as_text, encodable

Result = Mapping[str, Any]

# JSON allows these unescaped, but some readers split lines at them and terminals obey others.
ESCAPES = {c: f"\\u{c:04x}" for c in (*range(127, 160), 0x2028, 0x2029)}
FORMULA = re.compile(r"[\t\r]|\s*[-=+@\uff0d\uff1d\uff0b\uff20]")
"""A spreadsheet would evaluate a cell that starts so. Some also take the full-width signs."""
NEGATIVE_NUMBER = re.compile(r"-[0-9]+([.,][0-9]+)?")


class JsonLines:
    """An entry is the bytes of one result with its newline, which here is one line."""

    header, newline = b"", b"\n"

    def encode(self, result: Result) -> bytes:
        text = json.dumps(result, ensure_ascii=False, default=as_text).translate(ESCAPES)
        return text.encode(errors="backslashreplace") + self.newline

    def entries(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        return iter(lines)

    def decode(self, entry: bytes) -> Result | None:
        """Returns None unless the entry is whole."""
        try:
            result = json.loads(entry)
        except (ValueError, RecursionError):
            return None
        return result if isinstance(result, dict) else None

    def is_unfinished(self, entry: bytes) -> bool:
        return not entry.endswith(b"\n") and self.decode(entry) is None

    def opening(self, question: Result) -> bytes:
        """Returns the bytes that an entry starts with, whatever the answer."""
        return self.encode(question).removesuffix(b"}\n") + b", "

    def holds(self, decoded: object, value: object) -> bool:
        """Whether `decode` gives this back for an entry that was written with `value`."""
        # As text too, since NaN does not equal itself and a date comes back as a string.
        return decoded == value or json.dumps(decoded) == json.dumps(value, default=as_text)


class DelimitedText:
    """CSV as in RFC 4180. Its last column is a hash, whose width shows that a row is whole."""

    newline = b"\r\n"

    def __init__(self, columns: Sequence[str], separator: str, last_width: int) -> None:
        self._columns, self._separator, self._last_width = columns, separator, last_width
        self._row_end = re.compile(rf"{separator}[0-9a-f]{{{last_width}}}\r?\n".encode())
        self.header = self._row(columns)

    def encode(self, result: Result) -> bytes:
        return self._row(map(result.get, self._columns))

    def entries(self, lines: Iterable[bytes]) -> Iterator[bytes]:
        """Groups lines into entries, the last of which may be cut short."""
        parts, quotes = [], 0
        for line in lines:
            parts.append(line)
            quotes += line.count(b'"')
            if quotes % 2 == 0:  # Otherwise the line ends inside a cell.
                yield b"".join(parts)
                parts = []
        if parts:
            yield b"".join(parts)

    def decode(self, entry: bytes) -> Result | None:
        csv.field_size_limit(max(csv.field_size_limit(), len(entry)))
        try:
            cells = next(csv.reader([entry.decode()], delimiter=self._separator, strict=True))
        except (ValueError, csv.Error):
            return None
        if len(cells) != len(self._columns) or len(cells[-1]) != self._last_width:
            return None
        return dict(zip(self._columns, cells, strict=True))

    def is_unfinished(self, entry: bytes) -> bool:
        if entry.count(b'"') % 2:
            # A stray quote would draw in the rows after it, which end as whole rows do.
            return not self._row_end.search(entry)
        return not entry.endswith(b"\n") and self.decode(entry) is None

    def opening(self, question: Result) -> bytes:
        leading = self._columns[: self._columns.index("text")]
        return self._row([*map(question.get, leading), "x"]).removesuffix(b"x" + self.newline)

    def holds(self, decoded: object, value: object) -> bool:
        return decoded == csv_cell(value)

    def _row(self, values: Iterable[object]) -> bytes:
        text = io.StringIO()
        csv.writer(text, delimiter=self._separator).writerow(map(csv_cell, values))
        return text.getvalue().encode()


ResultFormat = JsonLines | DelimitedText


def csv_cell(value: object) -> str:
    text = as_text(value)
    is_number = isinstance(value, int | float) or NEGATIVE_NUMBER.fullmatch(text)
    if FORMULA.match(text) and not is_number:
        text = f"'{text}"
    return encodable(text)


def is_guarded(text: str) -> bool:
    """Whether this is the cell that `csv_cell` makes of the text after its first character."""
    return text.startswith("'") and csv_cell(text[1:]) == text
