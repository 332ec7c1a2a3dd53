"""The values that the cells of workbooks and Parquet files hold, as text."""

import base64
import json
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, time
from decimal import Decimal

from qspec_llm.core.errors import InputError


def is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def as_text(value: object) -> str:
    """Returns a value as a CSV file would hold it. A list or an object becomes JSON."""
    if value is None:
        return ""  # What a blank cell becomes when a table is saved as JSON.
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if not isinstance(value, int | float | list | tuple | dict):
        return str(value)
    try:
        return json.dumps(value, ensure_ascii=False, default=as_text)
    except RecursionError:
        raise InputError("a field nests too deeply") from None


def prompt_text(value: object) -> str:
    """Some writers of Parquet store text as plain bytes. No model could read those in base64."""
    if not isinstance(value, bytes):
        return as_text(value)
    try:
        return value.decode()
    except UnicodeDecodeError:
        raise InputError("a field of the prompt holds bytes that are not UTF-8 text") from None


def encodable(text: str) -> str:
    """Spells out a lone surrogate, which JSON can hold and UTF-8 cannot."""
    return text.encode(errors="backslashreplace").decode()


def canonical_text(value: object) -> str:
    """Returns text that stays the same when a workbook gives 2.0 back as 2, or a date as a time."""
    if isinstance(value, Decimal) and Decimal(repr(float(value))) == value:
        value = float(value)
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, datetime) and value.timetz() == time():
        value = value.date()
    return encodable(as_text(value))


@contextmanager
def tables_extra(kind: str) -> Iterator[None]:
    """Goes around the import of a module that needs openpyxl or pyarrow."""
    try:
        yield
    except ImportError:
        raise InputError(
            f"{kind} need the tables extra; in QSpec's folder, run: pip install '.[tables]'"
        ) from None
