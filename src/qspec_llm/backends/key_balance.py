"""Evens out the channels of keys before they are rounded to 8 bits.

A few channels can be hundreds of times the others, through a bias (Qwen2.5) or a norm's weight
(Qwen3). Both are in the checkpoint, so no calibration is needed.
"""

from typing import NamedTuple

import numpy as np

from qspec_llm.core.matrix import Floats, Weights
from qspec_llm.core.ops import Attend, Linear, StoreKV
from qspec_llm.core.program import Program

SLOW_FREQUENCY = 1 / 32768
"""A channel that turns by less than this at each position keeps its bias all but unchanged."""
USUAL_POSITION = 4096
LEAST_SIZE = 0.05
"""No channel counts as less than this share of the median, since a norm's weight may be zero."""


class KeyBalance(NamedTuple):
    """The cache holds `(key - shift) / sizes`, and queries are multiplied by `sizes`."""

    shift: Floats
    """This [KV heads, dim] is the same for every position, so the softmax does not see it."""
    sizes: Floats


def key_balance(op: StoreKV, program: Program, weights: Weights) -> KeyBalance:
    cache = program.caches[op.cache]
    shape = (cache.kv_heads, cache.head_dim)
    frequencies = np.array(op.rope.frequencies if op.rope else (), np.float32)
    half, shift = len(frequencies), np.zeros(shape, np.float32)
    queries = keys = np.ones(shape, np.float32)  # Mean squares.
    if op.key_norm and op.query_norm:
        queries, keys = (
            keys * np.square(program.norm_weight(weights, name, cache.head_dim))
            for name in (op.query_norm, op.key_norm)
        )
    elif not op.key_norm and (bias := _bias(op, program, weights)) is not None:
        heads = bias.reshape(-1, cache.head_dim)
        own = heads[op.heads : op.heads + cache.kv_heads]
        speeds = np.pad(np.tile(frequencies, 2), (0, cache.head_dim - 2 * half))
        # A sink's score would not move with the others, so beside one nothing is taken off.
        has_sinks = any(isinstance(other, Attend) and other.sinks for other in program.ops)
        slow = speeds < (0 if has_sinks else SLOW_FREQUENCY)
        shift = own * slow
        shift[:, : 2 * half] *= op.rope.scale if op.rope else 1
        keys = keys + np.square(own * np.where(slow, speeds * USUAL_POSITION, 1))
        queries = queries + np.square(heads[: op.heads]).reshape(len(own), -1, shape[1]).mean(1)
    # This split of a channel's size between the two gives a score the least rounding error.
    sizes = np.sqrt(np.sqrt(_evened(keys, half) / _evened(queries, half)))
    return KeyBalance(shift.astype(np.float32), sizes.astype(np.float32))


def _bias(op: StoreKV, program: Program, weights: Weights) -> Floats | None:
    """Returns the bias of the linear op that writes the queries, keys and values."""
    before = program.ops[program.ops.index(op) - 1]
    if not isinstance(before, Linear) or before.target != op.source or not before.biases:
        return None
    bias: Floats = np.concatenate(list(map(weights.vector, before.biases, before.outputs)))
    return bias * np.float32(before.scale)


def _evened(squares: Floats, half: int) -> Floats:
    """The two channels that turn into each other are of one size."""
    squares = squares.copy()
    squares[:, : 2 * half] = np.tile((squares[:, :half] + squares[:, half : 2 * half]) / 2, 2)
    least = LEAST_SIZE * LEAST_SIZE * float(np.median(squares))
    floored: Floats = np.maximum(squares, max(least, 1e-20))
    return floored
