"""Decodes a text file, however an editor or a spreadsheet saved it."""

import codecs
import gzip
import io
import re
import zlib
from pathlib import Path

from qspec_llm.core.errors import InputError

MAX_FILE_BYTES = 1 << 30
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
GZIP = b"\x1f\x8b"
FOREIGN = {
    b"PK\x03\x04": "a ZIP archive or an office document",
    b"\xd0\xcf\x11\xe0": "an office document",
    GZIP: "compressed with gzip",
    b"PAR1\x15": "a Parquet file",
    b"%PDF-": "a PDF",
}


def read_text_file(path: Path, *, unzip: bool = False) -> str:
    """The text with no byte-order mark, and with every line ending in a plain newline."""
    data = _read(path)
    if unzip and data.startswith(GZIP):
        data = _unzipped(path, data)
    for signature, kind in FOREIGN.items():
        if data.startswith(signature):
            raise InputError(f"{path} is {kind}; save it as plain text, CSV or JSON Lines")
    encoding = _encoding(data)
    try:
        text = _plain_lines(data.decode(encoding))
    except UnicodeDecodeError as error:
        # Legacy code pages cannot be told apart, and a wrong guess would change the text.
        line = _plain_lines(data[: error.start].decode(encoding)).count("\n") + 1
        raise InputError(
            f"{path}, line {line}: byte 0x{data[error.start]:02x} is not valid "
            f"{encoding.upper()}; save the file as UTF-8"
        ) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{path}, line {line}: a NUL character; this is not a text file")
    return text


def _read(path: Path) -> bytes:
    try:
        # A pipe has no size until it has been read.
        if path.stat().st_size <= MAX_FILE_BYTES:
            with path.open("rb") as file:
                if len(data := file.read(MAX_FILE_BYTES + 1)) <= MAX_FILE_BYTES:
                    return data
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    raise InputError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB; split it")


def _unzipped(path: Path, data: bytes) -> bytes:
    try:
        data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_FILE_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file: {error}") from None
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{path} unpacks to more than the limit of {MAX_FILE_BYTES >> 20} MiB")
    return data


def _encoding(data: bytes) -> str:
    for mark, encoding in MARKS:
        if data.startswith(mark):
            return encoding
    # UTF-16 with no mark shows itself by the zero half of each ASCII character.
    start = data[:4096]
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if abs(even - odd) > len(start) / 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def _plain_lines(text: str) -> str:
    # Files that were joined end to end have a mark at each seam. DOS ends a file with Ctrl-Z.
    return re.sub(r"(?m)^\ufeff+", "", re.sub(r"\r\r\n|\r\n?", "\n", text)).removesuffix("\x1a")
