"""The NumPy back end. It is slow, and it defines what every op means."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from qspec_llm.backends.reference import indexer, positions, streams
from qspec_llm.backends.reference.linear import activate, gated, inverse_rms, linear
from qspec_llm.backends.reference.sampling import choose_rows
from qspec_llm.backends.reference.short_conv import PastInputs, short_conv
from qspec_llm.core import ops
from qspec_llm.core.matrix import Floats, Matrix, Weights
from qspec_llm.core.ngrams import NgramEmbeddings
from qspec_llm.core.ops import Buffer, Epilogue, Linear, Op
from qspec_llm.core.program import Program
from qspec_llm.core.rows import NO_HINT, PassResult, Segment

SIGMOID_SUM_EPS = 1e-6


@dataclass
class Memory:
    """What lasts from pass to pass, by the number of each cache and state. It is made on use."""

    pages: int = 0
    window_pages: int = 0
    pools: dict[int, positions.Pool] = field(default_factory=dict)
    states: dict[int, positions.Slots] = field(default_factory=dict)
    convolutions: dict[ops.ShortConv, PastInputs] = field(default_factory=dict)


@dataclass
class PassInputs:
    segments: list[Segment]
    bits: int
    memory: Memory = field(default_factory=Memory)
    buffers: dict[int, Floats] = field(default_factory=dict)
    counts: list[int] | None = None
    """How many of each segment's last rows are left, once some have been dropped."""
    hidden_states: list[Floats] = field(default_factory=list)
    first_plane: bool = False

    def rows(self) -> Iterator[tuple[Segment, slice]]:
        """Yields each segment that has rows left, and where they are."""
        first, counts = 0, self.counts or [len(segment.tokens) for segment in self.segments]
        for segment, count in zip(self.segments, counts, strict=True):
            if count:
                yield segment, slice(first, first := first + count)

    def hints(self) -> NDArray[np.int64]:
        """Returns the hint of each row that is left."""
        each = ((s.hints or [NO_HINT] * len(s.tokens))[r.start - r.stop :] for s, r in self.rows())
        return np.array([hint for hints in each for hint in hints], np.int64)

    def keep(self, buffers: tuple[int, ...], with_hidden: bool) -> None:
        def count(segment: Segment) -> int:
            whole = with_hidden and segment.output_hidden_states
            return len(segment.tokens) if whole else segment.outputs

        left = [i for s, rows in self.rows() for i in range(rows.stop - count(s), rows.stop)]
        self.buffers = {buffer: self.buffers[buffer][left] for buffer in buffers}
        self.counts = list(map(count, self.segments))


class Interpreter:
    """Runs one op at a time, reading weights as it needs them."""

    attention_rows = 1

    def __init__(self, program: Program, weights: Weights) -> None:
        self.program = program
        self.weights = weights

    def execute(self, op: Op, state: PassInputs) -> None:
        buffers = state.buffers
        match op:
            case ops.Embed():
                self._embed(op, state)
            case ops.EmbedNgrams():
                buffers[op.target] = self._ngrams.rows(state.segments)
            case (
                ops.NormStreams() | ops.MixStreams() | ops.SpreadOverStreams() | ops.MatchStreams()
            ):
                buffers[op.target] = streams.run(op, self.program, self.weights, buffers)
            case ops.ScaleByPosition():
                for segment, own in state.rows():
                    steps = np.arange(segment.end)[own.start - own.stop :, None] // op.step
                    buffers[op.target][own, : op.columns] *= 1 + op.gain * np.log1p(steps)
            case ops.HiddenStatesIn():
                buffers[op.target] = np.concatenate(
                    [np.asarray(s.input_hidden_states) for s in state.segments]
                )
            case ops.Linear():
                y = self.multiply(op, buffers[op.source], state)
                if op.biases:
                    y += np.concatenate(list(map(self.weights.vector, op.biases, op.outputs)))
                y *= op.scale
                if op.epilogue == Epilogue.GATED:
                    y = gated(op.activation, *np.split(y, 2, axis=1))
                write(buffers, op, y)
            case ops.Experts():
                self._experts(op, state)
            case ops.StoreKV() | ops.Attend() | ops.DeltaNet():
                self._across_positions(op, state)
            case ops.ShortConv():
                slots, source = state.memory.convolutions.setdefault(op, {}), buffers[op.source]
                parts = [short_conv(op, self.weights, slots, s, source[r]) for s, r in state.rows()]
                buffers[op.target] = np.concatenate(parts)
            case ops.Norm():
                write(buffers, op, self.normed(buffers[op.source], op.weight, op.group))
            case ops.Gate():
                gates = activate(op.activation, buffers[op.source])
                share = buffers[op.target].shape[1] // gates.shape[1]
                buffers[op.target] = buffers[op.target] * gates.repeat(share, axis=1)
            case ops.Scale(factor=str(name)):
                buffers[op.target] = buffers[op.target] * self.weights.vector(name, 1)
            case ops.Scale():
                buffers[op.target] = buffers[op.target] * np.float32(op.factor)
            case ops.SoftCap():
                buffers[op.target] = np.tanh(buffers[op.target] / op.cap) * op.cap
            case ops.Gather():
                spans = [buffers[s.buffer][:, s.first : s.first + s.columns] for s in op.spans]
                buffers[op.target] = np.concatenate(spans, axis=1)
            case ops.Scatter():
                shape = len(buffers[op.source]), self.program.widths[op.target]
                spread = buffers[op.target] = np.full(shape, -np.inf, np.float32)
                spread[:, self.program.scatter_ids(self.weights, op)] = buffers[op.source]
            case ops.Boost():
                hints, target = state.hints(), buffers[op.target]
                (rows,) = np.nonzero(hints != NO_HINT)
                added, floor = buffers[op.source][rows, :2].T
                target[rows, hints[rows]] = np.maximum(target[rows, hints[rows]] + added, floor)
            case ops.PickRows():
                state.keep(op.buffers, with_hidden=True)
            case ops.HiddenStatesOut():
                self._hidden_states_out(op, state)

    def matrix(self, name: str, shape: tuple[int, int]) -> Matrix:
        return self.weights.matrix(name, shape)

    def table_rows(self, name: str, shape: tuple[int, int], rows: NDArray[np.int64]) -> Floats:
        return self.matrix(name, shape).take_rows(rows).dequantize()

    def multiply(self, op: Linear, x: Floats, state: PassInputs) -> Floats:
        program, width = self.program, x.shape[1]
        norm = program.norm_weight(self.weights, op.norm, width) if op.norm else None
        parts = []
        for name, outputs in zip(op.weights, op.outputs, strict=True):
            matrix = self.matrix(name, (outputs, width))
            read = matrix.first_plane() if state.first_plane else matrix
            parts.append(linear(x, read, norm, program.eps, state.bits))
        return np.concatenate(parts, axis=1)

    def normed(self, x: Floats, weight: str | None, group: int | None = None) -> Floats:
        if weight is None:
            return x
        width = group or x.shape[1]
        groups = x.reshape(-1, width)
        groups = groups * inverse_rms(groups, self.program.eps)
        return (groups * self.program.norm_weight(self.weights, weight, width)).reshape(x.shape)

    def route(self, op: ops.Experts, scores: Floats) -> tuple[NDArray[np.int64], Floats]:
        """Each row's experts, best first, and their shares of its output."""
        if op.sigmoid:
            weights = scores = activate(ops.Activation.SIGMOID, scores)
        else:
            weights = np.exp(scores - scores.max(axis=1, keepdims=True))
        if op.choice_bias:
            scores = scores + self.weights.vector(op.choice_bias, len(op.experts))
        chosen = np.argsort(-scores, axis=1, kind="stable")[:, : op.active]
        shares = np.take_along_axis(weights, chosen, axis=1)
        if not op.sigmoid:
            shares /= (shares if op.among_chosen else weights).sum(axis=1, keepdims=True)
        elif op.among_chosen:
            shares /= shares.sum(axis=1, keepdims=True) + SIGMOID_SUM_EPS
        if op.scales:
            shares *= self.weights.vector(op.scales, len(op.experts))[chosen]
        return chosen, shares

    @cached_property
    def _ngrams(self) -> NgramEmbeddings:
        return NgramEmbeddings(self.program.ngram_tables, self.weights)

    def _embed(self, op: ops.Embed, state: PassInputs) -> None:
        shape, first = self.program.table_shape(op), op.tokens.start if op.tokens else 0
        tokens = state.hints() if op.hints else np.concatenate([s.tokens for s in state.segments])
        rows = tokens - first
        if not first:
            state.buffers[op.target] = np.zeros((len(rows), shape[1]), np.float32)
        if (own := (rows >= 0) & (rows < shape[0])).any():
            state.buffers[op.target][own] = self.table_rows(op.weights, shape, rows[own])

    def _hidden_states_out(self, op: ops.HiddenStatesOut, state: PassInputs) -> None:
        def output(buffer: int, rows: slice) -> Floats:
            x = state.buffers[buffer][rows]
            return self.normed(x, op.norm) if buffer == op.source else x

        state.hidden_states = [
            np.concatenate([output(buffer, rows) for buffer in op.buffers], axis=1)
            for segment, rows in state.rows()
            if segment.output_hidden_states
        ]
        state.keep(tuple(state.buffers), with_hidden=False)

    def _experts(self, op: ops.Experts, state: PassInputs) -> None:
        chosen, shares = self.route(op, state.buffers[op.scores])
        total = np.zeros((len(chosen), self.program.widths[op.target]), np.float32)
        for expert in np.unique(chosen):
            rows, ranks = np.nonzero(chosen == expert)
            buffers = {op.source: state.buffers[op.source][rows]}
            own = PassInputs([], state.bits, buffers=buffers, first_plane=state.first_plane)
            for step in op.experts[expert]:
                self.execute(step, own)
            total[rows] += own.buffers[op.experts[expert][-1].target] * shares[rows, ranks, None]
        write(state.buffers, op, total)

    def _across_positions(
        self, op: ops.StoreKV | ops.Attend | ops.DeltaNet, state: PassInputs
    ) -> None:
        program, memory, source = self.program, state.memory, state.buffers[op.source]
        if isinstance(op, ops.DeltaNet):
            slots, rates = memory.states.setdefault(op.state, {}), state.buffers[op.rates]
            parts = [
                positions.delta_net(op, program, self.weights, slots, s, source[rows], rates[rows])
                for s, rows in state.rows()
            ]
            state.buffers[op.target] = np.concatenate(parts)
            return
        cache, pool = program.caches[op.cache], self._pool(op.cache, memory)
        if isinstance(op, ops.StoreKV):
            for segment, rows in state.rows():
                positions.store_kv(op, program, self.weights, pool, segment, source[rows])
            return
        attended = np.empty((len(source), op.heads * cache.head_dim), np.float32)
        sinks = self.weights.vector(op.sinks, op.heads) if op.sinks else None
        step = self.attention_rows
        for s, rows in state.rows():
            chosen = None
            if index := op.indexer:
                keys, own = self._pool(index.cache, memory), state.buffers[index.source][rows]
                chosen = indexer.chosen_tokens(op, program, self.weights, keys, s, own)
            attended[rows] = positions.attend(op, cache, pool, s, source[rows], step, sinks, chosen)
        state.buffers[op.target] = attended

    def _pool(self, number: int, memory: Memory) -> positions.Pool:
        if number not in memory.pools:
            cache = self.program.caches[number]
            pages = memory.window_pages if cache.window else memory.pages
            memory.pools[number] = positions.new_pool(cache, pages)
        return memory.pools[number]


def write(buffers: dict[int, Floats], op: Linear | ops.Experts | ops.Norm, y: Floats) -> None:
    buffers[op.target] = buffers[op.target] + y if op.epilogue == Epilogue.ADD else y


class ReferenceBackend(Interpreter):
    name = "reference"

    def __init__(self, program: Program, weights: Weights) -> None:
        super().__init__(program, weights)
        self._matrices = {n: weights.matrix(n, shape) for n, shape in program.matrices().items()}
        runs = [run for matrix in self._matrices.values() for run in matrix.runs]
        self.weight_bytes = sum(array.nbytes for run in runs for array in run.arrays().values())
        self.second_plane_bytes = sum(len(r.codes) * r.columns // 2 for r in runs if r.has_planes)
        self.skipped_bytes = 0
        self.memory = Memory()

    def allocate_cache(self, pages: int, window_pages: int = 0, states: int = 1) -> None:
        self.memory = Memory(pages, window_pages or pages)

    def matrix(self, name: str, shape: tuple[int, int]) -> Matrix:
        return self._matrices[name]

    def logits(self, segments: list[Segment], bits: int, first_plane: bool = False) -> Floats:
        return self._forward(segments, bits, first_plane)[0].buffers[Buffer.LOGITS]

    def run(self, segments: list[Segment], bits: int, first_plane: bool = False) -> PassResult:
        start = time.perf_counter()
        state, attention_seconds = self._forward(segments, bits, first_plane)
        logits = state.buffers.get(Buffer.LOGITS, np.empty(0, np.float32))
        choices = [c for segment, rows in state.rows() for c in choose_rows(segment, logits[rows])]
        return PassResult(
            choices, time.perf_counter() - start, attention_seconds, state.hidden_states
        )

    def _forward(
        self, segments: list[Segment], bits: int, first_plane: bool
    ) -> tuple[PassInputs, float]:
        for segment in segments:
            if isinstance(segment.scores, np.ndarray):
                segment.scores.fill(0)
        state, attention_seconds = (
            PassInputs(segments, bits, self.memory, first_plane=first_plane),
            0.0,
        )
        for op in self.program.ops:
            start = time.perf_counter()
            self.execute(op, state)
            if isinstance(op, ops.Attend):
                attention_seconds += time.perf_counter() - start
        return state, attention_seconds
