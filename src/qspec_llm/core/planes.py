"""A model's weights as the w8 precisions read them."""

from dataclasses import replace

from qspec_llm.core.assets import ModelAssets
from qspec_llm.core.errors import InputError
from qspec_llm.core.matrix import Floats, Matrix, Weights
from qspec_llm.core.ops import Buffer, Embed
from qspec_llm.core.program import Program


def weights_for(model: ModelAssets, program: Program, planes: int) -> Weights:
    if planes == 1:
        return model.weights
    weights = model.both_planes() if model.both_planes else model.weights
    return _TwoPlanes(model.name, weights, program)


class _TwoPlanes:
    """Splits 8-bit matrices into planes, and refuses those that have fewer bits and one plane."""

    def __init__(self, model: str, weights: Weights, program: Program) -> None:
        self._model, self._weights = model, weights
        # These stay as they are. The high half of an output head is no use, even to a draft.
        self._tables = {op.weights for op in program.ops if isinstance(op, Embed)}
        self._tables.update(
            name for op in program.linears() if op.target == Buffer.LOGITS for name in op.weights
        )

    def matrix(self, name: str, shape: tuple[int, int]) -> Matrix:
        matrix = self._weights.matrix(name, shape)
        if name in self._tables:
            return matrix
        for run in matrix.runs:
            if run.bits < 8 and run.second is None:
                raise InputError(
                    f"{self._model} has only {run.bits} bits for each weight of {name}, and w8a16 "
                    "and w8a8 need a second plane; name the unquantized model or an 8-bit file, "
                    "or make a checkpoint with `qspec quantize MODEL --planes 2`"
                )
        if all(run.bits == 8 for run in matrix.runs):
            return replace(matrix, runs=tuple(replace(run, split=True) for run in matrix.runs))
        return matrix

    def vector(self, name: str, length: int) -> Floats:
        return self._weights.vector(name, length)
