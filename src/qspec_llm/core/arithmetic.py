"""Python's part of the one arithmetic, which csrc/arithmetic.h states.

NumPy's and `math`'s exponentials, logarithms and powers, `**` among them, give other last bits on
other processors, and so does any sum that BLAS takes. What leads to an answer uses these functions
instead, beside +, -, *, /, `sqrt` and `math.fsum`, which IEEE 754 defines to the bit.
"""

import decimal
import math
from collections.abc import Callable, Iterable
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

VERSION = 1
"""Any change that gives a model other tokens or log-probabilities on a CPU raises this."""
DIGITS = 25
"""`decimal` computes with integers, and these are more digits than a double has."""
Doubles = NDArray[np.float64]


@overload
def exp(x: float) -> float: ...
@overload
def exp(x: NDArray[Any]) -> Doubles: ...
def exp(x: float | NDArray[Any]) -> float | Doubles:
    return _each(_context().exp, x)


@overload
def log(x: float) -> float: ...
@overload
def log(x: NDArray[Any]) -> Doubles: ...
def log(x: float | NDArray[Any]) -> float | Doubles:
    """Gives NaN for a negative number, as NumPy does."""
    return _each(_context().ln, x)


@overload
def power(base: float, exponent: float) -> float: ...
@overload
def power(base: float, exponent: NDArray[Any]) -> Doubles: ...
def power(base: float, exponent: float | NDArray[Any]) -> float | Doubles:
    """The base must be positive."""
    context = _context()
    logarithm = context.ln(decimal.Decimal.from_float(base))
    return _each(lambda x: context.exp(context.multiply(x, logarithm)), exponent)


def length(vector: Iterable[float]) -> float:
    """Returns the Euclidean length."""
    return math.sqrt(math.fsum(x * x for x in map(float, vector)))


def _context() -> decimal.Context:
    return decimal.Context(DIGITS, decimal.ROUND_HALF_EVEN, Emin=-999, Emax=999, traps=[])


def _each(
    function: Callable[[decimal.Decimal], decimal.Decimal], x: float | NDArray[Any]
) -> float | Doubles:
    def one(value: float) -> float:
        return float(function(decimal.Decimal.from_float(float(value))))

    if isinstance(x, np.ndarray):
        return np.array(list(map(one, x.flat)), np.float64).reshape(x.shape)
    return one(x)
