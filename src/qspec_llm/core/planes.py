"""A model's weights as the w8 precisions read them."""

from dataclasses import replace

from qspec_llm.core.assets import ModelAssets
from qspec_llm.core.blocks import Blocks
from qspec_llm.core.errors import InputError
from qspec_llm.core.matrix import Floats, Matrix, Weights
from qspec_llm.core.ngrams import RowReader, open_table
from qspec_llm.core.ops import Buffer, Embed
from qspec_llm.core.program import Program


def table_names(program: Program) -> set[str]:
    """The embeddings and the output head."""
    heads = (op.weights for op in program.linears() if op.target == Buffer.LOGITS)
    return {op.weights for op in program.ops if isinstance(op, Embed)}.union(*heads)


def weights_for(model: ModelAssets, program: Program, planes: int) -> Weights:
    if planes == 1:
        return model.weights
    if model.both_planes:
        return model.both_planes()
    return _Split(model.name, model.weights, program)


def check_planes(model: ModelAssets, program: Program, planes: int) -> None:
    """Does now what loading would do later: makes or mends the second plane, or refuses."""
    if planes == 2:
        weights = weights_for(model, program, planes)
        for name, shape in program.matrices().items():
            weights.matrix(name, shape)


def in_two_planes(matrix: Matrix) -> Matrix | None:
    """Returns the same weights with the halves of their codes apart, if they are plain bytes."""
    if any(run.weight_type != "int8" for run in matrix.stored_runs):
        return None
    if isinstance(matrix.runs, Blocks):
        return replace(matrix, runs=replace(matrix.runs, split=True))
    if any(run.steps is not None for run in matrix.runs):
        return None
    return replace(matrix, runs=tuple(replace(run, split=True) for run in matrix.runs))


def too_few_bits(finding: str) -> InputError:
    return InputError(
        f"{finding}, and w8a16 and w8a8 need a second plane; name the unquantized model or an "
        "8-bit file, or make a checkpoint with `qspec quantize MODEL -o FOLDER --planes 2`"
    )


class _Split:
    """Splits another tool's 8-bit matrices into planes, and refuses those that have fewer bits."""

    def __init__(self, model: str, weights: Weights, program: Program) -> None:
        self._model, self._weights = model, weights
        # The high half of an output head or a router is no use, even to a draft.
        self._whole = table_names(program) | program.delicate_matrices()

    def matrix(self, name: str, shape: tuple[int, int]) -> Matrix:
        matrix = self._weights.matrix(name, shape)
        if name in self._whole:
            return matrix
        if halves := in_two_planes(matrix):
            return halves
        for run in matrix.runs:
            if run.bits < 8:
                raise too_few_bits(
                    f"{self._model} has only {run.bits} bits for each weight of {name}"
                )
        return matrix

    def vector(self, name: str, length: int) -> Floats:
        return self._weights.vector(name, length)

    def table(self, name: str, shape: tuple[int, int]) -> RowReader:
        return open_table(self._weights, name, shape)
