"""What the ops that look at other positions mean: attention, and the gated delta net."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from qspec_llm.backends.key_balance import KeyBalance, key_balance
from qspec_llm.backends.reference.linear import activate, inverse_rms
from qspec_llm.core.matrix import Floats, Weights, butterflies
from qspec_llm.core.ops import Activation, Attend, DeltaNet, Rope, StoreKV
from qspec_llm.core.program import Cache, Program, State
from qspec_llm.core.rows import PAGE_TOKENS, SCORED_ROWS, Segment, pages_for

HALF_MAX = 65504
BYTE_LIMIT, LEAST_SCALE = 127, np.float32(1e-20)
HEAD_PADDING = 16
"""A key is rotated in the largest blocks that fit once it is padded to a multiple of this."""
LENGTH_EPS = 1e-6
"""Added to the squared length of a delta net's queries and keys."""

Pool = NDArray[np.floating]
"""One cache: [keys and values, KV heads, tokens, dim]."""


def new_pool(cache: Cache, pages: int) -> Pool:
    """An 8-bit cache is held as the floats that its codes stand for."""
    kind = np.float16 if cache.bits == 16 else np.float32
    return np.zeros((2, cache.kv_heads, pages * PAGE_TOKENS, cache.head_dim), kind)


def store_kv(
    op: StoreKV, program: Program, weights: Weights, pool: Pool, segment: Segment, qkv: Floats
) -> None:
    """`qkv` holds the segment's last rows."""
    cache = program.caches[op.cache]
    heads = qkv.reshape(len(qkv), -1, cache.head_dim)
    queries, keys, values = np.split(heads, [op.heads, op.heads + cache.kv_heads], axis=1)
    positions = np.arange(segment.end)[-len(qkv) :]
    for x, norm in ((queries, op.query_norm), (keys, op.key_norm)):
        if norm:
            x *= inverse_rms(x, program.eps) * program.norm_weight(weights, norm, cache.head_dim)
        if op.rope:
            rotate(op.rope, x, positions)
    if op.queries_only:
        return
    if op.value_norm:
        values = values * inverse_rms(values, program.eps)
    keys, values = np.clip([keys, values], -HALF_MAX, HALF_MAX)
    if cache.bits == 8:
        keys, values = _rounded_keys(keys, key_balance(op, program, weights)), _rounded(values)
    pool[:, :, slots_of(cache, segment)[positions]] = np.swapaxes([keys, values], 1, 2)


def rotate(rope: Rope, x: Floats, positions: NDArray[np.int64]) -> None:
    """Rotates [positions, heads, dim] in place."""
    frequencies, half = np.array(rope.frequencies, np.float32), len(rope.frequencies)
    angles = positions.astype(np.float32)[:, None, None] * frequencies
    cos, sin, a, b = np.cos(angles), np.sin(angles), x[..., :half], x[..., half : 2 * half]
    x[..., : 2 * half] = np.dstack([a * cos - b * sin, b * cos + a * sin]) * rope.scale


def _rounded(x: Floats) -> Floats:
    """To bytes with one scale, which is the next bfloat16 up from the one that would just fit."""
    fitting = np.maximum(np.abs(x).max(axis=-1, keepdims=True) / BYTE_LIMIT, LEAST_SCALE)
    scale = ((fitting.view(np.uint32) | 0xFFFF) + 1).view(np.float32)
    rounded: Floats = np.rint(x / scale) * scale
    return rounded


def _rounded_keys(keys: Floats, balance: KeyBalance) -> Floats:
    """Keys are balanced and rotated first. A kernel undoes that on the queries' side."""
    dim = keys.shape[-1]
    even = np.pad(
        (keys - balance.shift) / balance.sizes, [(0, 0), (0, 0), (0, -dim % HEAD_PADDING)]
    )
    block = even.shape[-1] & -even.shape[-1]
    restored = butterflies(_rounded(butterflies(even, block)), block) / np.float32(block)
    return restored[..., :dim] * balance.sizes + balance.shift


def attend(
    op: Attend,
    cache: Cache,
    pool: Pool,
    segment: Segment,
    qkv: Floats,
    step: int,
    sinks: Floats | None,
    chosen: NDArray[np.bool_] | None,
) -> Floats:
    """`step` rows attend together. Only with one is a row independent of its neighbours.

    `chosen` is [rows, positions], from an indexer.
    """
    rows, kv_heads = len(qkv), cache.kv_heads
    queries = qkv[:, : op.heads * cache.head_dim].reshape(rows, kv_heads, -1, cache.head_dim)
    queries = queries.transpose(1, 2, 0, 3)  # [KV head, head in its group, row, dim]
    positions, start = np.arange(segment.end), segment.end - rows
    keys, values = pool[:, :, None, slots_of(cache, segment)].astype(np.float32)
    if cache.window:  # Pages behind it may have been freed, and hold anything.
        values[:, :, : max(start - cache.window + 1, 0)] = 0
    listed = listed_tokens(op.cache, kv_heads, segment)

    out = np.empty_like(queries)
    mass = np.zeros((kv_heads, pages_for(len(positions)) * PAGE_TOKENS), np.float32)
    for first in range(0, rows, step):
        chunk = slice(first, min(rows, first + step))
        end = start + chunk.stop if op.causal else segment.end
        age = positions[start:][chunk, None] - positions[:end]
        visible = listed[:, None, None, :end] & (age < (cache.window or end))
        visible = visible & ((age >= 0) | (not op.causal))
        visible &= (positions[:end] >= op.first) | (age == 0)
        if chosen is not None:
            visible &= chosen[chunk, :end]
        scores = queries[:, :, chunk] @ keys[:, :, :end].swapaxes(2, 3) / op.divisor
        scores = np.where(visible, scores, np.float32(-np.inf))
        sink = np.float32(-np.inf) if sinks is None else sinks.reshape(kv_heads, -1, 1, 1)
        highest = np.maximum(scores.max(axis=-1, keepdims=True), sink)
        weights = np.exp(scores - highest)
        weights /= weights.sum(axis=-1, keepdims=True) + np.exp(sink - highest)
        out[:, :, chunk] = weights @ values[:, :, :end]
        mass[:, :end] += weights[:, :, max(0, rows - SCORED_ROWS - first) :].sum(axis=(1, 2))
    if isinstance(segment.scores, np.ndarray):
        segment.scores[op.cache, :kv_heads] += mass.reshape(kv_heads, -1, PAGE_TOKENS).sum(axis=-1)
    return out.transpose(2, 0, 1, 3).reshape(rows, -1)


def listed_tokens(cache: int, kv_heads: int, segment: Segment) -> NDArray[np.bool_]:
    """Marks the positions in each KV head's view."""
    own = np.arange(segment.end) // PAGE_TOKENS
    listed = np.tile(own >= segment.tail, (kv_heads, 1))
    if isinstance(segment.blocks, np.ndarray):
        for head, pages in enumerate(segment.blocks[cache, :kv_heads]):
            listed[head] |= np.isin(own, pages)
    return listed


def slots_of(cache: Cache, segment: Segment) -> NDArray[np.int64]:
    """Returns where each position up to the segment's end is in the pool."""
    positions = np.arange(segment.end)
    table = segment.window_pages if cache.window and segment.window_pages else segment.pages
    pages = np.array(table, np.int64)[positions // PAGE_TOKENS]
    return pages * PAGE_TOKENS + positions % PAGE_TOKENS


@dataclass(frozen=True)
class Moment:
    """A recurrent layer before one position."""

    state: Floats
    """[value heads, key dim, value dim]"""
    inputs: Floats
    """The rows that the convolution still sees."""


Slots = dict[int, dict[int, Moment]]
"""Each slot holds the moment before each position at which a pass may start."""


def delta_net(
    op: DeltaNet, program: Program, weights: Weights, slots: Slots, segment: Segment, *rows: Floats
) -> Floats:
    """`rows` are the segment's part of the op's source and of its rates."""
    shape, (source, rates) = program.states[op.state], rows
    known = (
        slots[segment.restore if segment.restore >= 0 else segment.state] if segment.start else {}
    )
    moment = known[segment.start] if segment.start else _first_moment(shape)
    committed = segment.end if segment.committed < 0 else segment.committed
    moments = {p: m for p, m in known.items() if committed <= p < segment.start}

    taps = weights.vector(op.taps, shape.channels * shape.taps).reshape(-1, shape.taps).T
    strengths, fading = np.split(rates, 2, axis=1)
    strengths = activate(Activation.SIGMOID, strengths)
    fading = np.logaddexp(fading + weights.vector(op.decay_bias, shape.value_heads), np.float32(0))
    decays = np.exp(-np.exp(weights.vector(op.log_decay, shape.value_heads)) * fading)
    outputs = np.empty((len(source), shape.value_heads, shape.value_dim), np.float32)
    for row, position in enumerate(range(segment.start, segment.end + 1)):
        if position >= committed:
            moments[position] = moment
        slots.update({slot: {at: moment} for at, slot in segment.saves if at == position})
        if position < segment.end:
            inputs = np.vstack([moment.inputs, source[row, : shape.channels]])
            mixed = activate(Activation.SILU, (inputs * taps).sum(axis=0))
            state, outputs[row] = _step(shape, moment.state, mixed, strengths[row], decays[row])
            moment = Moment(state, inputs[1:])
    slots[segment.state] = moments
    outputs *= inverse_rms(outputs, program.eps) * weights.vector(op.norm, shape.value_dim)
    return outputs.reshape(len(source), -1) * activate(op.gate, source[:, shape.channels :])


def _first_moment(shape: State) -> Moment:
    state = np.zeros((shape.value_heads, shape.key_dim, shape.value_dim), np.float32)
    return Moment(state, np.zeros((shape.taps - 1, shape.channels), np.float32))


def _step(
    shape: State, state: Floats, mixed: Floats, strength: Floats, decay: Floats
) -> tuple[Floats, Floats]:
    """The next state, and each value head's output."""
    width = 2 * shape.key_heads * shape.key_dim
    both = mixed[:width].reshape(2, shape.key_heads, 1, shape.key_dim)
    both = both / np.sqrt(np.square(both).sum(axis=-1, keepdims=True) + LENGTH_EPS)
    query, key = both.repeat(shape.value_heads // shape.key_heads, axis=1)
    value = mixed[width:].reshape(shape.value_heads, 1, shape.value_dim)
    state = state * decay[:, None, None]
    state += key.swapaxes(1, 2) * ((value - key @ state) * strength[:, None, None])
    return state, (query @ state)[:, 0] / shape.key_dim**0.5
