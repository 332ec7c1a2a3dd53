"""Text for a person at a terminal. Nothing but results goes to stdout."""

import os
import sys
from typing import TextIO

# A model can be led to write escape sequences, which a terminal would obey.
VISIBLE = {c: f"\\x{c:02x}" for c in (*range(32), *range(127, 160)) if chr(c) not in "\n\t"}
DIM, NORMAL = "\x1b[2m", "\x1b[22m"
SIZE_UNITS = ((10**9, "GB"), (10**6, "MB"))


def show(text: str, file: TextIO, *, dim: bool = False) -> None:
    """Writes text at once. A terminal and stderr get control characters spelled out."""
    if file.isatty() or file is sys.stderr:
        text = text.translate(VISIBLE)
    has_styles = not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    if text and dim and file.isatty() and has_styles:
        text = f"{DIM}{text}{NORMAL}"
    print(text, end="", file=file, flush=True)


def say(message: str, *, dim: bool = False) -> None:
    show(f"{message}\n", sys.stderr, dim=dim)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def table_text(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "".join("  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in rows)


def size_text(size: int) -> str:
    unit, name = next((pair for pair in SIZE_UNITS if size >= pair[0]), (10**3, "kB"))
    return f"{size / unit:,.1f} {name}"
