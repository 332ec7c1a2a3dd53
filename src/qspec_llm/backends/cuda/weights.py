"""A Program's weights on the device, as each op needs them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qspec_llm.backends.cuda.kernels import epilogue
from qspec_llm.backends.cuda.memory import Budget
from qspec_llm.backends.cuda.packing import Packed, pack, put
from qspec_llm.core.errors import ModelError
from qspec_llm.core.matrix import Floats, Matrix, Weights, stacked
from qspec_llm.core.ops import Embed, Epilogue, Linear, Op, StoreKV
from qspec_llm.core.program import Program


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
        self.bytes = self.second_plane_bytes = 0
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
        self._unread -= matrix.shape[0] * matrix.shape[1]
        size = sum(array.nbytes for run in matrix.runs for array in run.arrays().values())
        self._budget.check_model(self.bytes + size + self._unread // 2)
        packed = pack(name, matrix, rows, self._place)
        self.bytes += packed.bytes
        self.second_plane_bytes += packed.second_plane_bytes
        return packed

    def _put(self, array: NDArray[Any]) -> Tensor:
        self.bytes += array.nbytes
        return put(array, self._place)
