"""The native CPU back end: hands a Program to csrc/ once, then makes one call a pass."""

import os
import subprocess
import sys
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qspec_llm.backends import _native
from qspec_llm.core import checks, machine
from qspec_llm.core.errors import InputError, ModelError
from qspec_llm.core.matrix import FLOAT_TYPES, UNIT, Floats, Matrix, Run, Weights, stacked
from qspec_llm.core.program import Attend, Embed, Epilogue, Linear, PickRows, Program, StoreKV
from qspec_llm.core.rows import Choice, PassResult, Segment

GATE = 3
"""The native epilogue silu(target) * output, for a gate and up that differ in format."""


def instruction_sets() -> list[str]:
    """Those that this processor runs, fastest first."""
    return _native.instruction_sets()


def chosen_instruction_set() -> str:
    available = instruction_sets()
    return checks.one_of("QSPEC_ISA", os.environ.get("QSPEC_ISA") or available[0], available)


def read_bandwidth(threads: int) -> float:
    """Bytes a second, over a buffer far larger than any cache.

    A child process measures it, so that the buffer does not count as this one's peak memory.
    """
    size = min(1 << 30, machine.free_memory() // 4)
    call = f"read_bandwidth({chosen_instruction_set()!r}, {threads}, {size})"
    code = f"from {_native.__name__} import read_bandwidth; print({call})"
    return float(subprocess.check_output([sys.executable, "-P", "-c", code]))


class CpuBackend:
    def __init__(
        self, program: Program, weights: Weights, threads: int | None = None, isa: str | None = None
    ) -> None:
        self.program = program
        self.threads = threads or machine.usable_cores()
        isa = isa or chosen_instruction_set()
        self.name = f"cpu ({isa}, {self.threads} thread{'s' * (self.threads > 1)})"
        self.model = _native.Model(
            isa,
            self.threads,
            program.vocab,
            program.layers,
            program.heads,
            program.kv_heads,
            program.head_dim,
            list(program.widths),
            np.array(program.frequencies, np.float32),
            program.rotary_scale,
        )
        _Loader(self.model, program, weights).load()
        self.weight_bytes = self.model.weight_bytes()

    def allocate_cache(self, pages: int) -> None:
        try:
            self.model.allocate_cache(pages)
        except MemoryError:
            raise InputError("the KV cache does not fit in memory; lower kv_cache_tokens") from None

    def run(self, segments: list[Segment], bits: int) -> PassResult:
        start = time.perf_counter()
        rows, attention = self.model.run(segments, bits)
        return PassResult(list(map(Choice._make, rows)), time.perf_counter() - start, attention)

    def logits(self, segments: list[Segment], bits: int) -> Floats:
        return self.model.logits(segments, bits)


class _Loader:
    """Repacks one op's weights at a time, and lets the originals go."""

    def __init__(self, model: _native.Model, program: Program, weights: Weights) -> None:
        self._model, self._program, self._weights = model, program, weights
        self._embeddings: dict[str, int] = {}

    def load(self) -> None:
        model, program = self._model, self._program
        for op in program.ops:
            match op:
                case Embed():
                    self._add_embed(op)
                case Linear():
                    self._add_linear(op)
                case StoreKV():
                    query, key = (
                        self._vector(name, program.head_dim)
                        for name in (op.query_norm, op.key_norm)
                    )
                    model.add_store_kv(op.layer, op.source, query, key, program.eps)
                case Attend():
                    model.add_attend(op.layer, op.source, op.target, op.window)
                case PickRows():
                    model.add_pick(list(op.buffers))

    def _add_embed(self, op: Embed) -> None:
        shape = (self._program.vocab, self._program.widths[op.target])
        matrix = self._weights.matrix(op.weights, shape)
        if matrix.transforms_input:
            raise ModelError(f"the embedding {op.weights} cannot have an input transform")
        self._embeddings[op.weights] = self._pack(matrix, gated=False)
        self._model.add_embed(self._embeddings[op.weights], op.target)

    def _add_linear(self, op: Linear) -> None:
        inputs = self._program.widths[op.source]
        norm = self._weights.vector(op.norm, inputs) if op.norm else None
        biases = map(self._weights.vector, op.biases, op.outputs)
        bias = np.concatenate([np.empty(0, np.float32), *biases])
        eps = self._program.eps if op.norm else -1.0
        order = np.empty(0, np.int32)
        if len(op.weights) == 1 and op.weights[0] in self._embeddings:
            gain = np.ones(inputs, np.float32) if norm is None else norm
            tied = self._embeddings[op.weights[0]]
            self._model.add_linear(
                tied, op.source, op.target, 0, op.epilogue, eps, 0, order, gain, bias
            )
            return

        parts = zip(op.weights, op.outputs, strict=True)
        groups = stacked(self._weights.matrix(name, (outputs, inputs)) for name, outputs in parts)
        row = 0
        for matrix in groups:
            column, epilogue = row, int(op.epilogue)
            if op.epilogue == Epilogue.SWIGLU and len(groups) > 1:
                column, epilogue = 0, GATE if row else Epilogue.STORE
            self._model.add_linear(
                self._pack(matrix, gated=epilogue == Epilogue.SWIGLU),
                op.source,
                op.target,
                column,
                epilogue,
                eps,
                matrix.hadamard,
                order if matrix.permutation is None else matrix.permutation,
                matrix.gain(norm),
                bias[row : row + matrix.shape[0]],
            )
            row += matrix.shape[0]

    def _pack(self, matrix: Matrix, gated: bool) -> int:
        if any(run.columns % UNIT for run in matrix.runs):
            raise ModelError(f"a width of {matrix.shape[1]} is not a multiple of {UNIT}")
        runs = [
            (
                _kind(run),
                run.columns,
                run.group,
                run.scales is not None and run.scales.dtype == np.float32,
                _bytes(run.codes),
                _bytes(run.scales),
                _bytes(run.offsets),
            )
            for run in matrix.runs
        ]
        return self._model.add_weights(runs, matrix.shape[0], gated)

    def _vector(self, name: str | None, length: int) -> Floats:
        return self._weights.vector(name, length) if name else np.empty(0, np.float32)


def _kind(run: Run) -> int:
    """The run's `Code` in csrc/jobs.h."""
    return run.bits // 8 if run.bits < 16 else 2 + FLOAT_TYPES.index(run.codes.dtype.name)


def _bytes(array: NDArray[Any] | None) -> NDArray[np.uint8]:
    return np.empty(0, np.uint8) if array is None else np.ascontiguousarray(array).view(np.uint8)
