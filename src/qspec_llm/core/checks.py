"""Checks on values that users pass in."""

import contextlib
import math
from collections.abc import Collection
from numbers import Integral, Real

from qspec_llm.core.errors import InputError


def integer(name: str, value: object, low: int, high: int = 2**31 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise InputError(f"{name} must be an integer from {low} to {high}, got {value!r:.80}")
    return int(value)


def number(name: str, value: object, low: float, high: float, *, above: bool = False) -> float:
    """With `above`, `low` itself is refused."""
    result = math.nan
    if isinstance(value, Real) and not isinstance(value, bool):
        with contextlib.suppress(OverflowError):
            result = float(value)
    if not low <= result <= high or (above and result == low):
        bounds = f"above {low:g} and at most {high:g}" if above else f"from {low:g} to {high:g}"
        raise InputError(f"{name} must be a number {bounds}, got {value!r:.80}")
    return result


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be True or False, got {value!r:.80}")
    return value


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, got {value!r:.80}")
    return value
