"""The draft head that `qspec train-draft` fits. `train/network.py` is the same in PyTorch.

It is one narrow MLP with a small vocabulary. In place of attention, which needs far more training
text to learn to copy, it is told the n-gram proposal, and decides how much to favour that token.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from qspec_llm.core import ops
from qspec_llm.core.assets import ModelAssets
from qspec_llm.core.draft_head import MATCH_COLUMNS, BorrowingWeights, DraftHead
from qspec_llm.core.errors import ModelError
from qspec_llm.core.matrix import Floats
from qspec_llm.core.ops import Span
from qspec_llm.core.program import Program
from qspec_llm.models.builder import EMBEDDING, HIDDEN, Builder
from qspec_llm.models.config import Config

MODEL_TYPE = "qspec_draft_head"
EPS = 1e-6
NORM_TOLERANCE = 2**-7
"""One unit in the last place of a bfloat16, which a converter may have rounded the norms to."""
LEAST_COSINE = 0.9
"""Two quantizations of one matrix are closer than this, and unrelated matrices are near 0."""


@dataclass(frozen=True)
class FittedShape:
    layers: tuple[int, ...]
    """The model's layers whose hidden states it reads."""
    width: int
    inner: int
    vocab: int

    @classmethod
    def from_config(cls, fields: Mapping[str, Any]) -> Self:
        config, layers = Config(fields), fields.get("layers")
        if not isinstance(layers, list) or not all(type(layer) is int for layer in layers):
            raise ModelError(f"the draft head's layers of {layers!r:.80} are not a list of numbers")
        return cls(
            layers=tuple(layers),
            width=config.size("width"),
            inner=config.size("inner"),
            vocab=config.size("vocab"),
        )


def load(head: ModelAssets, model: ModelAssets, program: Program) -> DraftHead:
    _check_fitted_for(head, model, program)
    shape = FittedShape.from_config(head.config)
    states = len(shape.layers) * program.hidden_size
    return DraftHead(
        "head",
        head_program(shape, program),
        BorrowingWeights(head.weights, model.weights, frozenset([EMBEDDING])),
        shape.layers,
        feedback_column=states,
    )


def head_program(shape: FittedShape, model: Program) -> Program:
    sizes = {"hidden_size": shape.width, "vocab_size": model.vocab, "num_hidden_layers": 1}
    head = Builder(Config(sizes | {"rms_norm_eps": EPS}))
    size, states = model.hidden_size, len(shape.layers) * model.hidden_size
    inputs = head.buffer("inputs", states + shape.width + MATCH_COLUMNS)
    token, hint = (head.buffer(role, size) for role in ("token", "hint"))
    joined, normed = (head.buffer(role, states + 2 * size) for role in ("joined", "normed"))
    own = head.buffer("own", shape.width + MATCH_COLUMNS)
    head.add(
        ops.HiddenStatesIn(inputs),
        ops.Embed(EMBEDDING, token),
        ops.Embed(EMBEDDING, hint, hints=True),
        ops.Gather((Span(inputs, 0, states), Span(token, 0, size), Span(hint, 0, size)), joined),
        ops.Norm(joined, normed, "input_norm", group=size),
        ops.Gather((Span(inputs, states, shape.width + MATCH_COLUMNS),), own),
    )
    head.linear("inputs", {"": shape.width}, normed, "hidden")
    head.add_to_hidden("feedback", own)
    head.add_to_hidden("down_proj", head.gate_and_up("", shape.inner, "norm", fused=True))
    head.add(ops.HiddenStatesOut(HIDDEN, "norm"))
    scores = head.linear("scores", {"": shape.vocab}, HIDDEN, "scores", norm="norm", bias=True)
    boost = head.linear("boost", {"": 2}, HIDDEN, "boost", norm="norm", bias=True)
    head.add(ops.Scatter(scores, ops.Buffer.LOGITS, "ids"), ops.Boost(boost, ops.Buffer.LOGITS))
    return head.program(model.max_positions)


def model_sizes(model: ModelAssets, program: Program) -> dict[str, Any]:
    """What a head records of the model that it is fitted for, beside `model_samples`."""
    down = _first_down_projection(program)
    return {
        "name": model.name,
        "hidden_size": program.hidden_size,
        "intermediate_size": program.widths[down.source],
        "num_hidden_layers": program.layers,
        "vocab_size": program.vocab,
    }


def model_samples(model: ModelAssets, program: Program) -> dict[str, Floats]:
    """A few weights that tell models of one shape apart, however each was quantized."""
    norm = next(op.norm for op in program.ops if isinstance(op, ops.HiddenStatesOut))
    # A model with several streams has its last norm before it mixes them.
    norm = norm or [op.weight for op in program.ops if isinstance(op, ops.NormStreams)][-1]
    down = _first_down_projection(program)
    matrix = model.weights.matrix(down.weights[0], (down.outputs[0], program.widths[down.source]))
    return {
        "model.norm": program.norm_weight(model.weights, norm, program.widths[HIDDEN]),
        "model.row": matrix.take_rows(slice(1)).dequantize()[0],
    }


def weights_difference(samples: Mapping[str, Floats], others: Mapping[str, Floats]) -> str | None:
    """Says how two results of `model_samples` differ, or gives None if they are of one model."""
    norm, row, other_row = samples["model.norm"], samples["model.row"], others["model.row"]
    if not np.allclose(norm, others["model.norm"], NORM_TOLERANCE, NORM_TOLERANCE):
        return "the weights of its final norm differ"
    if row @ other_row < LEAST_COSINE * np.linalg.norm(row) * np.linalg.norm(other_row):
        return "the weights of its first MLP differ"
    return None


def _first_down_projection(program: Program) -> ops.Linear:
    inner = next(op.target for op in program.linears() if op.epilogue == ops.Epilogue.GATED)
    return next(op for op in program.linears() if op.source == inner)


def _check_fitted_for(head: ModelAssets, model: ModelAssets, program: Program) -> None:
    fitted_for, sizes = head.config["fitted_for"], model_sizes(model, program)
    differences = [
        f"its {name} is {fitted_for[name]}, not {size}"
        for name, size in sizes.items()
        if name != "name" and fitted_for[name] != size
    ]
    if not differences:
        samples = model_samples(model, program)
        stored = {name: head.weights.vector(name, len(own)) for name, own in samples.items()}
        differences = list(filter(None, [weights_difference(samples, stored)]))
    if differences:
        raise ModelError(
            f"the draft head {head.name} was fitted for {fitted_for['name']}, which is another "
            f"model than {model.name}: {'; '.join(differences)}. "
            f"Fit one with `qspec train-draft {model.name}`"
        )
