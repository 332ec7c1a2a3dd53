"""Carries the calibration text through a model, one linear op at a time."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from qspec_llm.backends.reference import Interpreter, Pass
from qspec_llm.backends.reference_linear import inverse_rms
from qspec_llm.core.matrix import Floats, Weights, bfloat16
from qspec_llm.core.program import Attend, Buffer, Epilogue, Linear, Op, PickRows, Program, StoreKV
from qspec_llm.core.rows import Segment, pages_for
from qspec_llm.quantize.device import Array, Device
from qspec_llm.quantize.moments import Moments

WINDOWS_A_BATCH = 4
FIRST_TOKEN_SHARE = 1 / 16
"""Every later token attends to a window's first, so it counts as this share of the window."""

Stage = tuple[Linear, list[Op]]
"""A linear op, and the ops between it and the next."""


def stages(program: Program) -> list[Stage]:
    """Without the head, which needs no calibration."""
    found: list[Stage] = []
    for op in program.ops:
        if isinstance(op, Linear):
            found.append((op, []))
        elif isinstance(op, StoreKV | Attend):
            # A batch attends as soon as it has stored, so one layer's cache serves them all.
            found[-1][1].append(replace(op, layer=0))
        elif found and not isinstance(op, PickRows):  # Every row counts for calibration.
            found[-1][1].append(op)
    return [stage for stage in found if stage[0].target != Buffer.LOGITS]


def batches(windows: Sequence[Sequence[int]], hidden: Floats) -> list[Pass]:
    """`hidden` has a row for each token of each window."""
    pages, found, row = pages_for(max(map(len, windows))), [], 0
    for first in range(0, len(windows), WINDOWS_A_BATCH):
        some = windows[first : first + WINDOWS_A_BATCH]
        segments = [Segment(w, 0, range(i * pages, (i + 1) * pages)) for i, w in enumerate(some)]
        rows = hidden[row : (row := row + sum(map(len, some)))]
        found.append(Pass(segments, 16, {Buffer.HIDDEN: rows}))
    return found


class Streams(Interpreter):
    """The text in the original model and, for GPTQ, also in the model as quantized so far."""

    attention_rows = 64

    def __init__(
        self,
        program: Program,
        weights: Weights,
        device: Device,
        original: list[Pass],
        quantized: list[Pass],
    ) -> None:
        super().__init__(replace(program, layers=1), weights)
        self.allocate_cache(sum(len(segment.pages) for segment in original[0].segments))
        self.device, self.original, self.quantized = device, original, quantized
        self._product = np.zeros(0, np.float32)

    def measure(self, stage: Stage, weights: Floats) -> Moments:
        """Takes the original stream past the stage, and sums up the inputs on the way."""
        op, device, matrix = stage[0], self.device, self.device.put(weights)
        moments, residual = Moments(device, weights.shape[1]), op.epilogue == Epilogue.ADD
        for index, state in enumerate(self.original):
            x = self._inputs(op, state)
            other = self.quantized[index] if self.quantized else None
            lag = state.buffers[op.target] - other.buffers[op.target] if other and residual else 0
            self._advance(stage, state, x, matrix)
            emphasis = self._emphasis(op, state)
            if other is None:
                moments.add_squares(x * emphasis)
                continue
            seen = self._inputs(op, other) * emphasis
            drift = device.put(x * emphasis - seen)
            if residual:
                drift = drift @ matrix.T + device.put(lag * emphasis)
            moments.add_squares(seen)
            moments.add_products(device.put(seen), drift)
        return moments

    def follow(self, stage: Stage, weights: Floats) -> None:
        """Takes the quantized stream past the stage, with the weights as they were rounded."""
        matrix = self.device.put(weights)
        for state in self.quantized:
            self._advance(stage, state, self._inputs(stage[0], state), matrix)

    def multiply(self, op: Linear, x: Floats, bits: int) -> Floats:
        return self._product

    def _inputs(self, op: Linear, state: Pass) -> Floats:
        x: Floats = state.buffers[op.source].astype(np.float32, copy=False)
        if op.norm:
            x = x * inverse_rms(x, self.program.eps) * self.weights.vector(op.norm, x.shape[1])
        return x

    def _advance(self, stage: Stage, state: Pass, x: Floats, matrix: Array) -> None:
        op, following = stage
        hidden = state.buffers[Buffer.HIDDEN]
        self._product = self.device.get(self.device.put(x) @ matrix.T)
        for step in (op, *following):
            self.execute(step, state)
        # Only the residual stream and the next op's input are kept, and that at half size.
        hidden[:] = state.buffers[Buffer.HIDDEN]
        last = next(o.target for o in (*following[::-1], op) if isinstance(o, Linear | Attend))
        rows, state.buffers = state.buffers[last], {Buffer.HIDDEN: hidden}
        if last != Buffer.HIDDEN:
            state.buffers[last] = rows.astype(bfloat16())

    def _emphasis(self, op: Linear, state: Pass) -> Floats:
        """How much an error in each row matters."""
        emphasis = np.ones((len(state.buffers[Buffer.HIDDEN]), 1), np.float32)
        for segment, rows in state.rows():
            emphasis[rows.start] = max(1, FIRST_TOKEN_SHARE * len(segment.tokens)) ** 0.5
        if op.epilogue == Epilogue.ADD:
            # The residual stream is only ever read through a norm, so its errors are relative.
            # A first token's is hundreds of times the others', and would drown them out.
            emphasis *= inverse_rms(state.buffers[op.target], self.program.eps)
        return emphasis
