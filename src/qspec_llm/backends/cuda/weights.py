"""Repacks a Program's weights on the device, once, in a layout that serves every width.

A run's codes are [steps, outputs, bytes], with 64 columns to a step, so a tile of any height is
one stretch of memory. Codes are signed. At 4 bits, byte j holds column j in its low half and
column j + 32 in its high half. Scales and offsets are [groups, outputs]; 16-bit ones are paired
into words, [groups / 2, outputs]. Outputs and columns are padded with zeros.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qspec_llm.backends.cuda.driver import CudaError
from qspec_llm.backends.cuda.kernels import epilogue, layout
from qspec_llm.backends.cuda.memory import Budget
from qspec_llm.core.errors import ModelError
from qspec_llm.core.matrix import UNIT, Floats, Matrix, Run, Weights, stacked
from qspec_llm.core.ops import Embed, Epilogue, Linear, Op, StoreKV
from qspec_llm.core.program import Program

STEP: int = layout.STEP.value
OUTPUT_UNIT = 128
"""Outputs are padded to a multiple of the widest tile."""
LARGEST_HADAMARD = 1024
UPLOAD_ROWS = 4096
"""Repacking goes by this many outputs, so that it needs little memory of its own."""


@dataclass(frozen=True)
class PackedRun:
    bits: int
    first: int
    columns: int
    group: int
    block: int
    codes: Tensor
    scales: Tensor | None
    offsets: Tensor | None

    @property
    def steps(self) -> int:
        return len(self.codes)


@dataclass(frozen=True)
class Packed:
    runs: tuple[PackedRun, ...]
    outputs: int

    @property
    def padded(self) -> int:
        return self.runs[0].codes.shape[1]


@dataclass(frozen=True)
class Product:
    """Those of a linear op's matrices that share a format and an input transform."""

    op: Linear
    matrix: Packed
    gain: Tensor
    bias: Tensor | None
    epilogue: int
    column: int = 0
    """Where its outputs start in the op's target."""
    hadamard: int = 0
    order: Tensor | None = None


class DeviceWeights:
    def __init__(
        self, program: Program, weights: Weights, place: torch.device, budget: Budget
    ) -> None:
        self.embeddings: dict[str, Packed] = {}
        self.products: dict[Op, list[Product]] = {}
        self.head_norms: dict[str | None, Tensor | None] = {None: None}
        self.bytes = 0
        self._program, self._weights, self._place, self._budget = program, weights, place, budget
        self._unread = sum(outputs * inputs for outputs, inputs in program.matrices().values())
        for op in program.ops:
            if isinstance(op, Embed):
                self._add_embed(op)
            elif isinstance(op, Linear):
                self.products[op] = self._linear(op)
            elif isinstance(op, StoreKV):
                for name in filter(None, (op.query_norm, op.key_norm)):
                    dim = program.caches[op.cache].head_dim
                    self.head_norms[name] = self._put(weights.vector(name, dim))
        del self._weights

    def _add_embed(self, op: Embed) -> None:
        shape = (self._program.vocab, self._program.widths[op.target])
        matrix = self._weights.matrix(op.weights, shape)
        if matrix.transforms_input:
            raise ModelError(f"the embedding {op.weights} cannot have an input transform")
        self.embeddings[op.weights] = self._pack(op.weights, matrix, np.arange(shape[0]))

    def _linear(self, op: Linear) -> list[Product]:
        inputs = self._program.widths[op.source]
        norm = self._weights.vector(op.norm, inputs) if op.norm else None
        biases = list(map(self._weights.vector, op.biases, op.outputs))

        def product(packed: Packed, gain: Floats, rows: NDArray[Any], **given: Any) -> Product:
            padding = (0, packed.padded - packed.outputs)
            bias = self._put(np.pad(np.concatenate(biases)[rows], padding)) if biases else None
            return Product(op, packed, self._put(gain), bias, **given)

        if len(op.weights) == 1 and (tied := self.embeddings.get(op.weights[0])):
            gain = np.ones(inputs, np.float32) if norm is None else norm
            return [product(tied, gain, np.arange(tied.outputs), epilogue=int(op.epilogue))]
        parts = zip(op.weights, op.outputs, strict=True)
        groups = stacked(self._weights.matrix(name, (outputs, inputs)) for name, outputs in parts)
        products, first = [], 0
        for matrix in groups:
            rows, column, kind = np.arange(matrix.shape[0]), first, int(op.epilogue)
            if op.epilogue == Epilogue.GATED and len(groups) > 1:
                column, kind = 0, (epilogue.GATE if first else epilogue.STORE).value
            elif op.epilogue == Epilogue.GATED:
                rows = rows.reshape(2, -1).T.ravel()  # Each gate beside its up, in one tile.
            packed = self._pack(op.weights[0], matrix, rows)
            order = None if matrix.permutation is None else self._put(matrix.permutation)
            given = {"column": column, "hadamard": matrix.hadamard, "order": order}
            products.append(
                product(packed, matrix.gain(norm), first + rows, epilogue=kind, **given)
            )
            first += len(rows)
        return products

    def _pack(self, name: str, matrix: Matrix, rows: NDArray[Any]) -> Packed:
        _check_format(name, matrix)
        self._unread -= matrix.shape[0] * matrix.shape[1]
        size = sum(array.nbytes for run in matrix.runs for array in run.arrays().values())
        self._budget.check_model(self.bytes + size + self._unread // 2)
        runs, first = [], 0
        for run in matrix.runs:
            codes = self._codes(run, rows)
            steps, padded = codes.shape[:2]
            # A padded step may reach one group past the last.
            groups = -(-steps * STEP // run.group)
            scales, offsets = (
                None if table is None else self._put(_by_group(table[rows], groups, padded))
                for table in (run.scales, run.offsets)
            )
            runs.append(
                PackedRun(
                    run.bits, first, run.columns, run.group, run.block, codes, scales, offsets
                )
            )
            first += run.columns
        return Packed(tuple(runs), len(rows))

    def _codes(self, run: Run, rows: NDArray[Any]) -> Tensor:
        steps, padded = -(-run.columns // STEP), -(-len(rows) // OUTPUT_UNIT) * OUTPUT_UNIT
        kind = torch.int8 if run.bits < 16 else getattr(torch, run.codes.dtype.name)
        width = STEP // 2 if run.bits == 4 else STEP
        packed = torch.zeros((steps, padded, width), dtype=kind, device=self._place)
        self.bytes += packed.nbytes
        for first in range(0, len(rows), UPLOAD_ROWS):
            chunk = np.ascontiguousarray(run.codes[rows[first : first + UPLOAD_ROWS]])
            x = torch.from_numpy(chunk.view(np.uint8)).to(self._place)
            if run.bits == 4:
                x = torch.stack([x & 15, x >> 4], -1).flatten(1)
            # Flipping the top bit of an offset code gives its two's complement.
            x = x.view(kind) if run.bits == 16 else x ^ (1 << run.bits - 1)
            x = torch.nn.functional.pad(x, (0, steps * STEP - run.columns)).view(-1, steps, STEP)
            if run.bits == 4:
                x = x[..., :width] | x[..., width:] << 4
            packed[:, first : first + len(x)] = x.view(kind).transpose(0, 1)
        return packed

    def _put(self, array: NDArray[Any]) -> Tensor:
        self.bytes += array.nbytes
        return torch.from_numpy(np.array(array, order="C")).to(self._place)


def _by_group(table: NDArray[Any], groups: int, padded: int) -> NDArray[Any]:
    halves = table.dtype == np.float16
    groups += halves and groups % 2
    table = np.pad(table, ((0, padded - len(table)), (0, groups - table.shape[1])))
    return (np.ascontiguousarray(table).view(np.int32) if halves else table).T


def _check_format(name: str, matrix: Matrix) -> None:
    for run in matrix.runs:
        if run.columns % UNIT:
            raise ModelError(f"a width of {matrix.shape[1]} is not a multiple of {UNIT}")
        if matrix.hadamard > LARGEST_HADAMARD or run.columns % (matrix.hadamard or 1):
            raise CudaError(
                f"{name} has Hadamard blocks of {matrix.hadamard} and a run of {run.columns} "
                f"columns; CUDA needs blocks of at most {LARGEST_HADAMARD} that divide each run"
            )
