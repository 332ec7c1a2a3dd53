"""Kernels that change or move one row at a time."""

# mypy: disable-error-code="import-untyped, untyped-decorator"
import math

import triton
import triton.language as tl

from qspec_llm.core.ops import Activation

SILU, GELU, SIGMOID = (tl.constexpr(int(Activation[name])) for name in ("SILU", "GELU", "SIGMOID"))
GELU_GAIN = tl.constexpr(2 * (2 / math.pi) ** 0.5)


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    inner = GELU_GAIN * (x + 0.044715 * x * x * x) if ACTIVATION == GELU else x
    below = 1 + tl.exp(tl.minimum(-inner, 80.0))
    return 1 / below if ACTIVATION == SIGMOID else x / below


@triton.jit(do_not_specialize=["groups"])
def norm(
    source: tl.tensor,
    weight: tl.tensor,
    target: tl.tensor,
    groups: tl.tensor,
    eps: tl.tensor,
    ADDS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Source and target are [groups, WIDTH]."""
    group, column = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None], tl.arange(0, PADDED)
    at, inside = group * WIDTH + column[None, :], (group < groups) & (column < WIDTH)[None, :]
    x = tl.load(source + at, inside, 0.0)
    x *= 1 / tl.sqrt_rn(tl.sum(x * x, 1)[:, None] / WIDTH + eps)
    x *= tl.load(weight + column, column < WIDTH, 0.0)[None, :]
    if ADDS:
        x += tl.load(target + at, inside, 0.0)
    tl.debug_barrier()  # A value may be held by several warps; all read before one writes.
    tl.store(target + at, x, inside)


@triton.jit(do_not_specialize=["count"])
def gate(
    source: tl.tensor,
    target: tl.tensor,
    count: tl.tensor,
    source_width: tl.tensor,
    width: tl.tensor,
    ONE_COLUMN: tl.constexpr,
    ACTIVATION: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    at = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    read = at // width if ONE_COLUMN else at // width * source_width + at % width
    gates = activate(tl.load(source + read, at < count, 0.0), ACTIVATION)
    tl.store(target + at, tl.load(target + at, at < count, 0.0) * gates, at < count)


@triton.jit(do_not_specialize=["count"])
def scale(
    target: tl.tensor, count: tl.tensor, factor: tl.tensor, CAPS: tl.constexpr, CHUNK: tl.constexpr
) -> None:
    """With CAPS, the factor is a soft cap."""
    at = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    x = tl.load(target + at, at < count, 0.0)
    if CAPS:
        # Past the sigmoid's clamp, NaN would be lost.
        x = tl.where(x == x, 2 * activate(2 * x / factor, SIGMOID) - 1, x)
    tl.store(target + at, x * factor, at < count)


@triton.jit(do_not_specialize=["count"])
def gather(
    source: tl.tensor,
    moves: tl.tensor,
    target: tl.tensor,
    count: tl.tensor,
    columns: tl.tensor,
    source_width: tl.tensor,
    width: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    """`moves` is [2, columns]: where each column is taken from, and where it goes."""
    at = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    row, move = at // columns, moves + at % columns
    x = tl.load(source + row * source_width + tl.load(move), at < count, 0.0)
    tl.store(target + row * width + tl.load(move + columns), x, at < count)
