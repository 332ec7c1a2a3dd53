"""The rotary embedding, and the writing of keys and values to the cache."""

# mypy: disable-error-code="import-untyped, untyped-decorator"
import triton
import triton.language as tl

from qspec_llm.backends.cuda.kernels.layout import (
    HEADER_WORDS,
    PAGE,
    ROW_POSITION,
    ROW_SLOT,
    ROW_WORDS,
    ROWS,
)

HALF_MAX = tl.constexpr(65504.0)


@triton.jit
def rotations(
    tables: tl.tensor,
    frequencies: tl.tensor,
    turns: tl.tensor,
    PAIRS: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Fills `turns`, [rows, 2, PAIRS], with the cosines and sines that all layers share."""
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    pair = tl.arange(0, PADDED)[None, :]
    live = row < tl.load(tables + ROWS)
    position = tl.load(tables + HEADER_WORDS + row * ROW_WORDS + ROW_POSITION, live, 0)
    angle = position.to(tl.float32) * tl.load(frequencies + pair, pair < PAIRS, 0.0)
    tl.store(turns + 2 * row * PAIRS + pair, tl.cos(angle), pair < PAIRS)
    tl.store(turns + (2 * row + 1) * PAIRS + pair, tl.sin(angle), pair < PAIRS)


@triton.jit
def store_kv(
    tables: tl.tensor,
    source: tl.tensor,
    turns: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    rotary_scale: tl.tensor,
    query_scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`cache` is a layer's [pages, 2 * KV_HEADS, PAGE, DIM], the keys before the values.

    Queries go to their own buffer as 16-bit floats, already scaled for the softmax.
    """
    index = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    row, head = index // (HEADS + 2 * KV_HEADS), index % (HEADS + 2 * KV_HEADS)
    dim = tl.arange(0, PADDED)[None, :]
    live = row < tl.load(tables + ROWS)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    inside, turned = live & (dim < DIM), live & (dim < 2 * PAIRS) & ~is_value
    partner = tl.where(dim < PAIRS, dim + PAIRS, dim - PAIRS)
    x = tl.load(source + row * width + head * DIM + dim, inside, 0.0)
    other = tl.load(source + row * width + head * DIM + partner, turned, 0.0)
    if query_norm is not None or key_norm is not None:
        factor = 1 / tl.sqrt_rn(tl.sum(x * x, 1)[:, None] / DIM + eps)
        if query_norm is not None:
            x, other = _normed(x, other, factor, query_norm, is_query, dim, partner, DIM)
        if key_norm is not None:
            is_key = ~is_query & ~is_value
            x, other = _normed(x, other, factor, key_norm, is_key, dim, partner, DIM)
    turn = turns + 2 * row * PAIRS + dim % PAIRS
    cos, sin = tl.load(turn, turned, 0.0), tl.load(turn + PAIRS, turned, 0.0)
    x = tl.where(turned, (x * cos + tl.where(dim < PAIRS, -other, other) * sin) * rotary_scale, x)
    x = tl.where(is_query, x * query_scale, x)
    # NaN stays out of the cache: in a tile of rows, a weight of zero would not hide it.
    x = tl.where(is_query & (x != x), x, tl.maximum(tl.minimum(x, HALF_MAX), -HALF_MAX))
    halves = x.to(tl.float16)
    tl.store(queries + (row * HEADS + head) * DIM + dim, halves, inside & is_query)
    slot = tl.load(tables + HEADER_WORDS + row * ROW_WORDS + ROW_SLOT, live, 0).to(tl.int64)
    line = (slot // PAGE * (2 * KV_HEADS) + head - HEADS) * PAGE + slot % PAGE
    tl.store(cache + line * DIM + dim, halves, inside & ~is_query)


@triton.jit
def _normed(
    x: tl.tensor,
    other: tl.tensor,
    factor: tl.tensor,
    norm: tl.tensor,
    applies: tl.tensor,
    dim: tl.tensor,
    partner: tl.tensor,
    DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    x = tl.where(applies, x * (factor * tl.load(norm + dim, dim < DIM, 0.0)), x)
    return x, tl.where(applies, other * (factor * tl.load(norm + partner, dim < DIM, 0.0)), other)
