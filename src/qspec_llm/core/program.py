"""A model as a flat list of ops, with the buffers, caches and states that they use."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from qspec_llm.core import ops
from qspec_llm.core.errors import ModelError
from qspec_llm.core.matrix import Floats, Weights
from qspec_llm.core.ngrams import NgramTable
from qspec_llm.core.ops import (
    Buffer,
    Embed,
    Experts,
    HiddenStatesOut,
    Linear,
    Op,
    Rope,
    Scatter,
    StoreKV,
)
from qspec_llm.core.rows import UNCOMMITTED_ROWS

FLOAT_BYTES = 4
CACHE_SCALE_BYTES = 2
"""A cached key or value is integers and one scale."""
LAST_STREAMS = -1
"""Among the layers whose hidden states are asked for, this is all the streams after the last."""


class Cache(NamedTuple):
    """The keys and values of one layer, which later layers may read too."""

    kv_heads: int
    head_dim: int
    window: int = 0
    """A row sees this many positions, its own included; 0 for all."""
    bits: int = 16

    @property
    def token_bytes(self) -> int:
        return 2 * self.kv_heads * (self.head_dim * self.bits // 8 + CACHE_SCALE_BYTES)


class State(NamedTuple):
    """What one recurrent layer holds for a sequence, however long that is."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int

    @property
    def channels(self) -> int:
        """The convolution has a channel for each column of the queries, keys and values."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def bytes(self) -> int:
        """This counts the state, and the inputs of the rows that are not yet committed."""
        head = self.key_dim * self.value_dim + UNCOMMITTED_ROWS * (self.key_dim + self.value_dim)
        inputs = (UNCOMMITTED_ROWS + self.taps) * self.channels
        return FLOAT_BYTES * (self.value_heads * head + inputs)


@dataclass(frozen=True, kw_only=True)
class Program:
    ops: tuple[Op, ...]
    widths: tuple[int, ...]
    """Each buffer has this many columns."""
    layers: int
    caches: tuple[Cache, ...]
    states: tuple[State, ...] = ()
    eps: float
    norm_offset: float = 0.0
    """This is added to the stored weight of every norm but a delta net's own."""
    max_positions: int
    streams: int = 1
    """`Buffer.HIDDEN` holds this many residual streams side by side."""
    head: "Program | None" = None
    """The model's own MTP head reads the hidden states that `HiddenStatesOut` gives."""

    @property
    def vocab(self) -> int:
        return self.widths[Buffer.LOGITS]

    @property
    def hidden_size(self) -> int:
        return self.widths[Buffer.HIDDEN] // self.streams

    @property
    def hidden_states_width(self) -> int:
        """The width of the rows that a segment gets by `output_hidden_states`."""
        outputs = (op for op in self.ops if isinstance(op, HiddenStatesOut))
        return sum(self.widths[buffer] for op in outputs for buffer in op.buffers)

    @property
    def kv_bytes_per_token(self) -> int:
        return sum(cache.token_bytes for cache in self.caches)

    @property
    def window_bytes_per_token(self) -> int:
        """The part of `kv_bytes_per_token` that is needed only inside `window`."""
        return sum(cache.token_bytes for cache in self.caches if cache.window)

    @property
    def window(self) -> int:
        """This is the widest sliding window, or 0 if no cache has one."""
        return max((cache.window for cache in self.caches), default=0)

    @property
    def state_bytes(self) -> int:
        convolutions = (op for op in self.ops if isinstance(op, ops.ShortConv))
        inputs = sum((UNCOMMITTED_ROWS + c.reach + 1) * self.widths[c.target] for c in convolutions)
        return sum(state.bytes for state in self.states) + FLOAT_BYTES * inputs

    @property
    def page_lists(self) -> tuple[int, int]:
        """The leading shape of a `PageTable`. Some caches may have fewer heads."""
        return len(self.caches), max((cache.kv_heads for cache in self.caches), default=1)

    @property
    def ropes(self) -> list[Rope]:
        stores = (op for op in self.ops if isinstance(op, StoreKV))
        return list(dict.fromkeys(op.rope for op in stores if op.rope))

    @property
    def ngram_tables(self) -> list[NgramTable]:
        """These stay on disk, and are not among `matrices`."""
        return [table for op in self.ops if isinstance(op, ops.EmbedNgrams) for table in op.tables]

    def with_cache_bits(self, bits: int) -> Self:
        kept = {op.indexer.cache for op in self.ops if isinstance(op, ops.Attend) and op.indexer}
        caches = tuple(c if i in kept else c._replace(bits=bits) for i, c in enumerate(self.caches))
        return replace(self, caches=caches, head=self.head and self.head.with_cache_bits(bits))

    def with_hidden_layers(self, layers: Sequence[int]) -> Self:
        """Returns the same model, made to output these layers' hidden states side by side.

        They are numbered as transformers' `hidden_states`: layer i is the residual stream that
        enters layer i, and `self.layers` is what leaves the final norm. Of several streams, a layer
        gives the mean.
        """
        least = LAST_STREAMS if self.streams > 1 else 0
        if not layers or not all(least <= layer <= self.layers for layer in layers):
            raise ModelError(
                f"the drafter reads the hidden states of layers {list(layers)}, and the model has "
                f"those of 0 to {self.layers}"
            )
        if list(layers) == [self.layers]:
            return self
        inner = sorted(set(layers) - {self.layers, LAST_STREAMS})
        buffers = {layer: len(self.widths) + index for index, layer in enumerate(inner)}
        outputs = buffers | {LAST_STREAMS: Buffer.HIDDEN}
        whole_row = (ops.Span(Buffer.HIDDEN, 0, self.hidden_size),)
        listed: list[Op] = []
        layer = 0
        for op in self.ops:
            if isinstance(op, ops.PickRows):
                op = ops.PickRows(op.buffers + tuple(buffers[i] for i in inner if i < layer))
            elif isinstance(op, HiddenStatesOut):
                op = replace(op, layers=tuple(outputs.get(i, op.source) for i in layers))
            listed.append(op)
            # A layer has one of these, and has not yet added to the residual stream there.
            convolves = isinstance(op, ops.ShortConv) and op.gated
            if convolves or isinstance(op, ops.Attend | ops.DeltaNet):
                if layer in buffers and self.streams > 1:
                    listed.append(ops.MixStreams(Buffer.HIDDEN, buffers[layer], None))
                elif layer in buffers:
                    listed.append(ops.Gather(whole_row, buffers[layer]))
                layer += 1
        return replace(
            self, ops=tuple(listed), widths=self.widths + (self.hidden_size,) * len(inner)
        )

    def cache_bytes(self, tokens: int) -> int:
        """What a sequence of this length holds, and what a pass reads for it."""
        held = (c.token_bytes * min(tokens, c.window or tokens) for c in self.caches)
        return sum(held) + self.state_bytes

    def norm_weight(self, weights: Weights, name: str, length: int) -> Floats:
        return weights.vector(name, length) + self.norm_offset

    def scatter_ids(self, weights: Weights, op: Scatter) -> NDArray[np.int32]:
        ids, limit = weights.vector(op.ids, self.widths[op.source]), self.widths[op.target]
        if not ((ids >= 0) & (ids < limit)).all():
            raise ModelError(f"{op.ids} names token ids outside the model's vocabulary of {limit}")
        return ids.astype(np.int32)

    def linears(self) -> Iterator[Linear]:
        """Yields every linear op, including those inside experts."""
        for op in self.ops:
            if isinstance(op, Linear):
                yield op
            elif isinstance(op, Experts):
                yield from (linear for pair in op.experts for linear in pair)

    def delicate_matrices(self) -> set[str]:
        own = {name for op in self.linears() if op.delicate for name in op.weights}
        return own | (self.head.delicate_matrices() if self.head else set())

    def table_shape(self, op: Embed) -> tuple[int, int]:
        return len(op.tokens or range(self.vocab)), self.widths[op.target]

    def matrices(self) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of every matrix, the head's included, by name."""
        shapes = {op.weights: self.table_shape(op) for op in self.ops if isinstance(op, Embed)}
        for op in self.linears():
            for name, outputs in zip(op.weights, op.outputs, strict=True):
                shapes[name] = (outputs, self.widths[op.source])
        return shapes | (self.head.matrices() if self.head else {})

    def vectors(self) -> dict[str, int]:
        """The length of every norm weight, bias and the like, the head's included, by name."""
        lengths: dict[str | None, int] = {}
        for linear in self.linears():
            lengths.update(zip(linear.biases, linear.outputs, strict=False))
            lengths[linear.norm] = self.widths[linear.source]
        for op in self.ops:
            match op:
                case StoreKV():
                    lengths[op.query_norm] = lengths[op.key_norm] = self.caches[op.cache].head_dim
                case ops.Norm():
                    lengths[op.weight] = op.group or self.widths[op.source]
                case ops.NormStreams():
                    lengths[op.weight] = self.widths[op.source]
                case HiddenStatesOut():
                    lengths[op.norm] = self.widths[op.source]
                case ops.Scale(factor=str(name)):
                    lengths[name] = 1
                case Scatter():
                    lengths[op.ids] = self.widths[op.source]
                case Experts():
                    lengths[op.scales] = lengths[op.choice_bias] = len(op.experts)
                case ops.Attend():
                    lengths[op.sinks] = op.heads
                    if index := op.indexer:
                        dim = self.caches[index.cache].head_dim
                        lengths[index.query_norm] = lengths[index.key_norm] = dim
                case ops.ShortConv():
                    lengths[op.weights] = self.widths[op.target] * op.taps
                    lengths[op.bias] = self.widths[op.target]
                case ops.DeltaNet():
                    state = self.states[op.state]
                    lengths[op.taps] = state.channels * state.taps
                    lengths[op.log_decay] = lengths[op.decay_bias] = state.value_heads
                    lengths[op.norm] = state.value_dim
        own = {name: length for name, length in lengths.items() if name}
        return own | (self.head.vectors() if self.head else {})
