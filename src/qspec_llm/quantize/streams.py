"""Carries the calibration text through a model, one linear op at a time."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qspec_llm.backends.cpu.lone_linear import LoneLinear
from qspec_llm.backends.reference.backend import Interpreter, Memory, PassInputs, write
from qspec_llm.backends.reference.linear import inverse_rms
from qspec_llm.checkpoint.foreign import finite, read_chunks
from qspec_llm.core import ops
from qspec_llm.core.matrix import Floats, Matrix, Weights, bfloat16, block_for
from qspec_llm.core.ops import Buffer, Epilogue, Experts, Linear, Op, live_before
from qspec_llm.core.program import Program
from qspec_llm.core.rounding import round_to_nearest
from qspec_llm.core.rows import Segment, pages_for
from qspec_llm.quantize.device import Array, ArrayDevice, blocks
from qspec_llm.quantize.moments import Moments

BATCH_TOKENS = 256
"""A task takes whole windows, up to this many tokens. With more, few threads would have one."""
SUMMED_BATCHES = 8
"""GPTQ takes this many batches into its sums at a time, half of them into each half."""
PRODUCT = -1
"""This buffer holds the product of the op that is being quantized, until the op runs."""
FIRST_TOKEN_SHARE = 1 / 16
"""Every later token attends to a window's first, so it counts as this share of the window."""
LEAST_EXPERT_ROWS = 256
"""An expert that fewer tokens chose is also calibrated on those that came nearest to it."""


class CalibrationStage(NamedTuple):
    op: Linear | Experts | None
    """What is quantized. None before the first such op."""
    following: list[Op]
    buffers: frozenset[int]
    caches: frozenset[int]
    """What later stages still read."""

    @property
    def linears(self) -> list[Linear]:
        if isinstance(self.op, Experts):
            return [linear for pair in self.op.experts for linear in pair]
        return [self.op] if self.op else []

    @property
    def is_boundary(self) -> bool:
        """Nothing but the residual stream is alive after it."""
        return self.buffers == {Buffer.HIDDEN} and not self.caches


def stages(program: Program) -> list[CalibrationStage]:
    """Splits a program at each calibrated op. The output head needs no calibration."""
    found, following = [], list[Op]()
    after = buffers = frozenset[int]([Buffer.HIDDEN])
    caches_after = caches = frozenset[int]()
    end = next(index for index, op in enumerate(program.ops) if isinstance(op, ops.HiddenStatesOut))
    for op in reversed(program.ops[:end]):
        buffers = live_before(op, buffers)
        if isinstance(op, ops.Attend):
            caches |= {op.cache}
        elif isinstance(op, ops.StoreKV) and not op.queries_only:
            caches -= {op.cache}
        if isinstance(op, Experts) or (isinstance(op, Linear) and not op.delicate):
            found.append(CalibrationStage(op, following, after, caches_after))
            following, after, caches_after = [], buffers, caches
        elif not isinstance(op, ops.PickRows):  # Every row counts for calibration.
            following.insert(0, op)
    return [CalibrationStage(None, following, after, caches_after), *reversed(found)]


def batches(windows: Sequence[Sequence[int]], hidden: Floats) -> list[PassInputs]:
    """`hidden` has a row for each token of each window, and is kept up to date."""
    packs: list[list[Sequence[int]]] = []
    for window in windows:
        if not packs or sum(map(len, packs[-1])) + len(window) > BATCH_TOKENS:
            packs.append([])
        packs[-1].append(window)
    found, row = [], 0
    for some in packs:
        pages = pages_for(max(map(len, some)))
        segments = [
            Segment(window, 0, range(i * pages, (i + 1) * pages), state=i)
            for i, window in enumerate(some)
        ]
        rows = hidden[row : (row := row + sum(map(len, some)))]
        memory = Memory(len(some) * pages, len(some) * pages)
        found.append(PassInputs(segments, 16, memory, {Buffer.HIDDEN: rows}))
    return found


class Streams(Interpreter):
    """The text in the original model and, for GPTQ, also in the model as quantized so far."""

    attention_rows = 64

    def __init__(
        self,
        program: Program,
        weights: Weights,
        device: ArrayDevice,
        original: list[PassInputs],
        quantized: list[PassInputs],
    ) -> None:
        super().__init__(program, weights)
        self.device, self.original, self.quantized = device, original, quantized

    def linears(
        self, stage: CalibrationStage
    ) -> Iterator[tuple["Streams", CalibrationStage, Linear]]:
        """Each linear op of the stage, which the caller must `measure` and then `follow`."""
        if isinstance(stage.op, Linear):
            yield self, stage, stage.op
            return
        if stage.op:
            yield from self._expert_linears(stage.op)
        run = partial(self._run, stage, steps=stage.following)
        self.device.each(run, [*self.original, *self.quantized])

    def measure(self, stage: CalibrationStage, op: Linear, weights: Floats) -> Moments:
        """Takes the original stream past the stage, and sums up the inputs on the way."""
        if not self.quantized:
            return self._sample(stage, op, weights)
        device, matrix = self.device, self.device.put(weights)
        moments = Moments(device, weights.shape[1])
        pairs = list(zip(self.original, self.quantized, strict=True))
        for some in blocks(len(pairs), SUMMED_BATCHES):
            found = device.each(lambda pair: self._compare(stage, op, *pair, matrix), pairs[some])
            for half in filter(None, (found[: len(found) // 2], found[len(found) // 2 :])):
                seen = np.concatenate([rows for rows, _ in half])
                moments.add_squares(seen)
                drift = device.xp.concatenate([drift for _, drift in half])
                moments.add_products(device.put(seen), drift)
        return moments

    def follow(self, stage: CalibrationStage, op: Linear, weights: Floats) -> None:
        """Takes the quantized stream past the stage, with the weights as they were rounded."""
        matrix = self.device.put(weights)
        self.device.each(
            lambda state: self._advance(stage, op, state, self._inputs(op, state), matrix),
            self.quantized,
        )

    def multiply(self, op: Linear, x: Floats, state: PassInputs) -> Floats:
        if not op.delicate:
            return state.buffers.pop(PRODUCT)
        parts = zip(op.weights, op.outputs, strict=True)
        weights = [self.matrix(name, (rows, x.shape[1])).dequantize() for name, rows in parts]
        return (self.normed(x, op.norm) if op.norm else x) @ np.concatenate(weights).T

    def table_rows(self, name: str, shape: tuple[int, int], rows: NDArray[np.int64]) -> Floats:
        wanted, places = np.unique(rows, return_inverse=True)
        chunks = read_chunks(self.weights, name, shape, (range(i, i + 1) for i in wanted))
        return finite(name, np.concatenate(list(chunks)).astype(np.float32))[places]

    def _expert_linears(self, op: Experts) -> Iterator[tuple["Streams", CalibrationStage, Linear]]:
        """Both streams take the original's routes, so that their rows can be compared."""
        streams = [stream for stream in (self.original, self.quantized) if stream]
        scores = _joined(self.original, op.scores)
        chosen, shares = self.route(op, scores)
        # How far short of the chosen ones each expert fell.
        shortfalls = np.take_along_axis(scores, chosen[:, -1:], axis=1) - scores
        sources = [_joined(stream, op.source) for stream in streams]
        totals = np.zeros((len(streams), len(scores), self.program.widths[op.target]), np.float32)
        for expert, pair in enumerate(op.experts):
            rows, ranks = np.nonzero(chosen == expert)
            others = np.argsort(shortfalls[:, expert], kind="stable")
            others = others[~np.isin(others, rows)][: max(LEAST_EXPERT_ROWS - len(rows), 0)]
            taken = np.concatenate([rows, others])
            # The parts come in pairs, since `Moments` needs two halves.
            parts = np.array_split(taken, 2 * -(-len(taken) // (2 * BATCH_TOKENS)))
            own = [
                [PassInputs([], 16, buffers={op.source: x[part]}) for part in parts]
                for x in sources
            ]
            quantized = own[1] if self.quantized else []
            inner = Streams(self.program, self.weights, self.device, own[0], quantized)
            for linear in pair:
                stage = CalibrationStage(linear, [], frozenset([linear.target]), frozenset())
                yield inner, stage, linear
            for total, passes in zip(totals, own, strict=True):
                outputs = _joined(passes, pair[-1].target)[: len(rows)]
                total[rows] += outputs * shares[rows, ranks, None]
        for total, stream in zip(totals, streams, strict=True):
            first = 0
            for state in stream:
                hidden = state.buffers[Buffer.HIDDEN]
                write(state.buffers, op, total[first : (first := first + len(hidden))])
                hidden[:] = state.buffers[Buffer.HIDDEN]
                state.buffers[Buffer.HIDDEN] = hidden

    def _sample(self, stage: CalibrationStage, op: Linear, weights: Floats) -> Moments:
        """Only statistics are taken here, so 8-bit weights do, on kernels that outrun BLAS."""
        rounded = Matrix((round_to_nearest(weights, 8, block_for(weights.shape[1])),))
        biases = list(map(self.weights.vector, op.biases, op.outputs))
        linear = LoneLinear(op, rounded, np.concatenate(biases) if biases else None)

        def sample(state: PassInputs) -> Moments:
            x = self._inputs(op, state)
            self._run(stage, state, stage.following, (op, linear(x)))
            return Moments.sampled(self.device, x * self._emphasis(op, state, len(x)))

        moments = Moments(self.device, weights.shape[1])
        for sampled in self.device.each(sample, self.original):
            moments.add(sampled)
        return moments

    def _compare(
        self,
        stage: CalibrationStage,
        op: Linear,
        state: PassInputs,
        other: PassInputs,
        matrix: Array,
    ) -> tuple[Floats, Array]:
        """Takes `state` past the stage. Returns `other`'s inputs, and how far it has drifted."""
        x, residual = self._inputs(op, state), op.epilogue == Epilogue.ADD
        lag = state.buffers[op.target] - other.buffers[op.target] if residual else 0
        self._advance(stage, op, state, x, matrix)
        emphasis = self._emphasis(op, state, len(x))
        seen = self._inputs(op, other) * emphasis
        drift = self.device.put(x * emphasis - seen)
        if residual:
            drift = drift @ matrix.T + self.device.put(lag * emphasis / op.scale)
        return seen, drift

    def _inputs(self, op: Linear, state: PassInputs) -> Floats:
        x: Floats = state.buffers[op.source].astype(np.float32, copy=False)
        return self.normed(x, op.norm) if op.norm else x

    def _advance(
        self, stage: CalibrationStage, op: Linear, state: PassInputs, x: Floats, matrix: Array
    ) -> None:
        state.buffers[PRODUCT] = self.device.get(self.device.put(x) @ matrix.T)
        self._run(stage, state, [op, *stage.following])

    def _run(
        self,
        stage: CalibrationStage,
        state: PassInputs,
        steps: list[Op],
        first: tuple[Linear, Floats] | None = None,
    ) -> None:
        """Keeps only what later stages read, and all but the residual stream at half size.

        `first` is an op that comes before the steps, with the outputs that it has given.
        """
        hidden = state.buffers.get(Buffer.HIDDEN)
        if first:
            write(state.buffers, *first)
        for step in steps:
            for buffer in live_before(step, frozenset()):
                state.buffers[buffer] = state.buffers[buffer].astype(np.float32, copy=False)
            self.execute(step, state)
        kept = {b: state.buffers[b].astype(bfloat16()) for b in stage.buffers - {Buffer.HIDDEN}}
        if hidden is not None:
            hidden[:] = state.buffers[Buffer.HIDDEN]
            kept[Buffer.HIDDEN] = hidden
        state.buffers = kept
        state.memory.states.clear()
        state.memory.convolutions.clear()
        state.memory.pools = {cache: state.memory.pools[cache] for cache in stage.caches}

    def _emphasis(self, op: Linear, state: PassInputs, count: int) -> Floats:
        """How much an error in each row matters."""
        emphasis = np.ones((count, 1), np.float32)
        for segment, rows in state.rows():
            emphasis[rows.start] = max(1, FIRST_TOKEN_SHARE * len(segment.tokens)) ** 0.5
        if op.epilogue == Epilogue.ADD and op.target == Buffer.HIDDEN:
            # The residual stream is only ever read through a norm, so its errors are relative.
            # A first token's is hundreds of times the others', and would drown them out.
            emphasis *= inverse_rms(state.buffers[op.target], self.program.eps)
        return emphasis


def _joined(passes: list[PassInputs], buffer: int) -> Floats:
    return np.concatenate([state.buffers[buffer] for state in passes], dtype=np.float32)
