"""Reads Ollama's `keep_alive`: a number of seconds, or a duration as Go writes one."""

import math
import re
from typing import Annotated

from pydantic import AfterValidator, Field

from qspec_llm.core.params import MAX_COUNT

UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)"
PART = re.compile(f"({NUMBER})({'|'.join(UNITS)})", re.ASCII)
DURATION = re.compile(f"[+-]?(?:(?:{PART.pattern})+|{NUMBER})", re.ASCII)
MAX_LENGTH = 64


def seconds_of(given: float | str) -> float:
    """A time that is negative, or longer than any server runs, means for ever."""
    if isinstance(given, str):
        if not DURATION.fullmatch(given):
            raise ValueError('this must be seconds, or a duration such as "5m" or "1h30m"')
        parts = [float(number) * UNITS[unit] for number, unit in PART.findall(given)]
        given = math.copysign(sum(parts), -given.startswith("-")) if parts else float(given)
    return given if 0 <= given <= MAX_COUNT else math.inf


KeepAlive = Annotated[
    float | Annotated[str, Field(max_length=MAX_LENGTH)], AfterValidator(seconds_of)
]
"""Once it is read, it is seconds."""
