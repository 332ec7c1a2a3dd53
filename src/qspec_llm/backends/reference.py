"""The NumPy back end. It is slow, and it defines what every op means."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from qspec_llm.backends.reference_linear import inverse_rms, linear
from qspec_llm.backends.reference_sampling import choose_rows
from qspec_llm.core.matrix import Floats, Matrix, Weights
from qspec_llm.core.program import (
    Attend,
    Buffer,
    Embed,
    Epilogue,
    Linear,
    Op,
    PickRows,
    Program,
    StoreKV,
)
from qspec_llm.core.rows import PAGE_TOKENS, SCORED_ROWS, PassResult, Segment, pages_for

HALF_MAX = 65504


@dataclass
class Pass:
    segments: list[Segment]
    bits: int
    buffers: dict[Buffer, Floats] = field(default_factory=dict)

    def rows(self) -> Iterator[tuple[Segment, slice]]:
        first = 0
        for segment in self.segments:
            yield segment, slice(first, first := first + len(segment.tokens))


class Interpreter:
    """Runs one op at a time, reading weights as it needs them."""

    attention_rows = 1
    """Rows that attend together. Only with one is a row independent of its neighbours."""

    def __init__(self, program: Program, weights: Weights) -> None:
        self.program = program
        self.weights = weights
        self.cache: NDArray[np.float16] = np.zeros(0, np.float16)

    def allocate_cache(self, pages: int) -> None:
        p = self.program
        self.cache = np.zeros(
            (p.layers, 2, p.kv_heads, pages * PAGE_TOKENS, p.head_dim), np.float16
        )

    def execute(self, op: Op, state: Pass) -> None:
        buffers = state.buffers
        match op:
            case Embed():
                shape = (self.program.vocab, self.program.widths[op.target])
                tokens = [token for segment in state.segments for token in segment.tokens]
                buffers[op.target] = self.matrix(op.weights, shape).take_rows(tokens).dequantize()
            case Linear():
                y = self.multiply(op, buffers[op.source], state.bits)
                if op.biases:
                    y += np.concatenate(list(map(self.weights.vector, op.biases, op.outputs)))
                if op.epilogue == Epilogue.SWIGLU:
                    gate, up = np.split(y, 2, axis=1)
                    y = gate / (1 + np.exp(np.minimum(-gate, 80))) * up
                buffers[op.target] = buffers[op.target] + y if op.epilogue == Epilogue.ADD else y
            case StoreKV():
                for segment, rows in state.rows():
                    self._store(op, segment, buffers[op.source][rows])
            case Attend():
                parts = [self._attend(op, s, buffers[op.source][rows]) for s, rows in state.rows()]
                buffers[op.target] = np.concatenate(parts)
            case PickRows():
                picked = [
                    i for s, rows in state.rows() for i in range(rows.stop - s.outputs, rows.stop)
                ]
                for buffer in op.buffers:
                    buffers[buffer] = buffers[buffer][picked]

    def matrix(self, name: str, shape: tuple[int, int]) -> Matrix:
        return self.weights.matrix(name, shape)

    def multiply(self, op: Linear, x: Floats, bits: int) -> Floats:
        norm = self.weights.vector(op.norm, x.shape[1]) if op.norm else None
        parts = [
            linear(x, self.matrix(name, (outputs, x.shape[1])), norm, self.program.eps, bits)
            for name, outputs in zip(op.weights, op.outputs, strict=True)
        ]
        return np.concatenate(parts, axis=1)

    def _store(self, op: StoreKV, segment: Segment, qkv: Floats) -> None:
        p = self.program
        heads = qkv.reshape(len(qkv), -1, p.head_dim)
        queries, keys, values = np.split(heads, [p.heads, p.heads + p.kv_heads], axis=1)
        positions = segment.start + np.arange(len(qkv))
        angles = positions.astype(np.float32)[:, None, None] * np.array(p.frequencies, np.float32)
        cos, sin, half = np.cos(angles), np.sin(angles), len(p.frequencies)
        for x, norm in ((queries, op.query_norm), (keys, op.key_norm)):
            if norm:
                x *= inverse_rms(x, p.eps) * self.weights.vector(norm, p.head_dim)
            a, b = x[..., :half], x[..., half : 2 * half]
            x[..., : 2 * half] = np.dstack([a * cos - b * sin, b * cos + a * sin]) * p.rotary_scale
        stored = np.clip([keys, values], -HALF_MAX, HALF_MAX).swapaxes(1, 2)
        self.cache[op.layer][:, :, _slots(segment, positions)] = stored

    def _attend(self, op: Attend, segment: Segment, qkv: Floats) -> Floats:
        p, rows = self.program, len(qkv)
        queries = qkv[:, : p.heads * p.head_dim].reshape(rows, p.kv_heads, -1, p.head_dim)
        queries = queries.transpose(1, 2, 0, 3)  # [KV head, head in its group, row, dim]
        positions = np.arange(segment.start + rows)
        keys, values = self.cache[op.layer][:, :, None, _slots(segment, positions)].astype(
            np.float32
        )
        listed = np.tile(positions // PAGE_TOKENS >= segment.tail, (p.kv_heads, 1))
        if isinstance(segment.blocks, np.ndarray):
            for head, pages in enumerate(segment.blocks[op.layer]):
                listed[head] |= np.isin(positions // PAGE_TOKENS, pages)

        out = np.empty_like(queries)
        mass = np.zeros((p.kv_heads, pages_for(len(positions)) * PAGE_TOKENS), np.float32)
        for first in range(0, rows, self.attention_rows):
            chunk = slice(first, min(rows, first + self.attention_rows))
            end = segment.start + chunk.stop
            age = positions[segment.start + first : end, None] - positions[:end]
            visible = listed[:, None, None, :end] & (age >= 0) & (age < (op.window or end))
            scores = queries[:, :, chunk] @ keys[:, :, :end].swapaxes(2, 3) / p.head_dim**0.5
            scores = np.where(visible, scores, np.float32(-np.inf))
            weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
            weights /= weights.sum(axis=-1, keepdims=True)
            out[:, :, chunk] = weights @ values[:, :, :end]
            mass[:, :end] += weights[:, :, max(0, rows - SCORED_ROWS - first) :].sum(axis=(1, 2))
        if isinstance(segment.scores, np.ndarray):
            segment.scores[op.layer] = mass.reshape(p.kv_heads, -1, PAGE_TOKENS).sum(axis=-1)
        return out.transpose(2, 0, 1, 3).reshape(rows, -1)


def _slots(segment: Segment, positions: NDArray[np.int64]) -> NDArray[np.int64]:
    pages = np.array(segment.pages, np.int64)[positions // PAGE_TOKENS]
    return pages * PAGE_TOKENS + positions % PAGE_TOKENS


class ReferenceBackend(Interpreter):
    name = "reference"

    def __init__(self, program: Program, weights: Weights) -> None:
        super().__init__(program, weights)
        self._matrices = {n: weights.matrix(n, shape) for n, shape in program.matrices().items()}
        runs = [run for matrix in self._matrices.values() for run in matrix.runs]
        self.weight_bytes = sum(array.nbytes for run in runs for array in run.arrays().values())
        self._attention_seconds = 0.0

    def matrix(self, name: str, shape: tuple[int, int]) -> Matrix:
        return self._matrices[name]

    def logits(self, segments: list[Segment], bits: int) -> Floats:
        state = Pass(segments, bits)
        self._attention_seconds = 0.0
        for op in self.program.ops:
            start = time.perf_counter()
            self.execute(op, state)
            if isinstance(op, Attend):
                self._attention_seconds += time.perf_counter() - start
        return state.buffers[Buffer.LOGITS]

    def run(self, segments: list[Segment], bits: int) -> PassResult:
        start = time.perf_counter()
        ends = np.cumsum([segment.outputs for segment in segments])
        parts = zip(segments, np.split(self.logits(segments, bits), ends[:-1]), strict=True)
        choices = [choice for segment, rows in parts for choice in choose_rows(segment, rows)]
        return PassResult(choices, time.perf_counter() - start, self._attention_seconds)
