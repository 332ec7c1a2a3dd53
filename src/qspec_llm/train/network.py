"""The fitted head in PyTorch. `models/heads/fitted.py` is the same network as the engine's ops.

In single runs on SmolLM2-135M, the n-gram proposal as an input raised the acceptance of a first
draft from 34% to 44%. Training on three drafts in a row raised the tokens of a round from 1.55 to
1.80. Two inner layers in place of the last, dropout, and one MLP in place of two each gained a
point or two, or less.

These gained nothing in the same time: attention, a third input layer, also predicting the next
hidden state, prompts as training rows, and a vocabulary of 8,192 in place of 4,096.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from qspec_llm.core.assets import ModelAssets
from qspec_llm.core.draft_head import MATCH_COLUMNS
from qspec_llm.core.matrix import Floats, Matrix, block_for
from qspec_llm.core.ops import Buffer
from qspec_llm.core.program import Program
from qspec_llm.core.rounding import round_to_nearest
from qspec_llm.core.rows import NO_HINT
from qspec_llm.models.builder import EMBEDDING
from qspec_llm.models.heads.fitted import EPS, FittedShape
from qspec_llm.train.rows import Rows

SAMPLED_ROWS = 8192
"""The size of each input channel is measured on this many rows."""
COUNTED_TOGETHER = 1 << 16
DROPOUT, DROPOUT_MASKS = 0.1, 16
"""This share of a row's input channels is hidden, since the text is little."""
BASIS_LENGTH = 4.0
"""The model's output rows are scaled to this length, so one learning rate suits every family."""
BOOST_SCALE = 4.0
"""The boost is several logits from few weights, and would otherwise be the slowest to learn."""
NEVER = -1e4
"""The logit of a token that the head cannot choose."""


class HeadOutput(NamedTuple):
    state: Tensor
    logits: Tensor
    """Has a column for each of the head's tokens, and a last for a hint that is none of them."""


class HeadNetwork(nn.Module):
    """Its scores are the model's own output rows times a learned matrix, so that a token is
    usable after few examples. The two are multiplied out when the head is written.
    """

    ids: Tensor
    columns: Tensor
    """Maps a token to its column of the logits."""
    embeddings: Tensor
    embedding_rows: Tensor
    basis: Tensor
    state_scale: Tensor
    token_scale: Tensor

    def __init__(
        self, shape: FittedShape, model: ModelAssets, program: Program, rows: Rows, *others: Rows
    ) -> None:
        """Takes its vocabulary and input scales from `rows`, and can also run on `others`."""
        super().__init__()
        self.shape, size, width = shape, program.hidden_size, shape.width
        self.states = nn.Linear(len(shape.layers) * size, width, bias=False)
        self.token, self.hint = (nn.Linear(size, width, bias=False) for _ in range(2))
        self.feedback = nn.Linear(width, width, bias=False)
        self.match = nn.Embedding(MATCH_COLUMNS, width)
        self.gate_up_proj = nn.Linear(width, 2 * shape.inner, bias=False)
        self.down_proj = nn.Linear(shape.inner, width, bias=False)
        self.out, self.boost = nn.Linear(width, size, bias=False), nn.Linear(width, 2)
        for silent in (self.match, self.down_proj, self.out, self.boost):
            nn.init.zeros_(silent.weight)

        mass = _token_mass(rows, program.vocab)
        ids = np.argsort(-mass, kind="stable")[: shape.vocab]
        self.bias = nn.Parameter(torch.from_numpy(np.log(mass[ids] + 1) / 2).float())
        self._add_constants(ids=torch.from_numpy(ids), basis=_basis(model, program, ids))
        self._add_constants(columns=_positions(self.ids, program.vocab))
        step = max(len(rows) // SAMPLED_ROWS, 1)
        self._add_constants(state_scale=_inverse_rms(stored_states(rows[::step]).float()))
        self._add_embeddings(model, program, rows, *others)
        sampled = self.embedding_rows[torch.from_numpy(rows["token"][::step].copy())]
        self._add_constants(token_scale=_inverse_rms(self.embeddings[sampled].float()))

    def score_table(self) -> Tensor:
        return self.basis @ self.out.weight

    def read_states(self, states: Tensor) -> Tensor:
        """Takes the model's hidden states, each layer's RMS-normed. Gives a first draft's input."""
        return self._project(self.states, states, self.state_scale)

    def forward(
        self, start: Tensor, token: Tensor, hint: Tensor, match: Tensor, table: Tensor
    ) -> HeadOutput:
        """`start` is from `read_states`, or from `feedback` of the state of the draft before."""
        x = start + self.match(match).to(start.dtype)
        for layer, ids in ((self.token, token), (self.hint, hint)):
            embedded = self.embeddings[self.embedding_rows[ids]]
            x = x + self._project(layer, embedded, self.token_scale)
        gate, up = self.gate_up_proj(_norm(x)).chunk(2, dim=-1)
        state = _norm(x + self.down_proj(functional.silu(gate) * up))

        table, bias = functional.pad(table, (0, 0, 0, 1)), functional.pad(self.bias, (0, 1))
        bias[-1] = NEVER
        logits, column = functional.linear(state, table, bias), self.columns[hint]
        # Reading the hint's logit from `logits` would cost a gradient as wide as they are.
        plain = (state * functional.embedding(column, table)).sum(-1) + bias[column]
        bonus, floor = (BOOST_SCALE * self.boost(state)).unbind(-1)
        boosted = torch.where(hint == NO_HINT, NEVER, torch.maximum(plain + bonus, floor))
        logits.scatter_(1, column[:, None], boosted[:, None].to(logits.dtype))
        return HeadOutput(state, logits)

    @torch.no_grad()
    def matrices(self) -> Iterator[tuple[str, Matrix]]:
        """Yields the checkpoint's matrices, in 8 bits."""
        scales = torch.cat([self.state_scale, self.token_scale, self.token_scale])
        inputs = torch.cat([self.states.weight, self.token.weight, self.hint.weight], dim=1)
        yield "inputs", _quantized(inputs, _array(scales))
        yield "feedback", _quantized(torch.cat([self.feedback.weight, self.match.weight.T], dim=1))
        yield "gate_up_proj", _quantized(self.gate_up_proj.weight)
        yield "down_proj", _quantized(self.down_proj.weight)
        yield "scores", _quantized(self.score_table())
        yield "boost", _quantized(BOOST_SCALE * self.boost.weight)

    def vectors(self) -> dict[str, Floats]:
        return {
            "input_norm": np.ones(self.token.in_features, np.float32),
            "norm": np.ones(self.shape.width, np.float32),
            "scores.bias": _array(self.bias),
            "boost.bias": _array(BOOST_SCALE * self.boost.bias),
            "ids": _array(self.ids),
        }

    def _project(self, layer: nn.Linear, rows: Tensor, scale: Tensor) -> Tensor:
        scale = scale.to(_compute_type(rows))
        if self.training:  # Drawing a mask for every row would take longer than the product.
            masks = functional.dropout(scale.expand(DROPOUT_MASKS, -1), DROPOUT)
            scale = masks[torch.arange(len(rows), device=rows.device) % DROPOUT_MASKS]
        projected: Tensor = layer(rows.to(scale.dtype) * scale)
        return projected

    def _add_embeddings(self, model: ModelAssets, program: Program, *data: Rows) -> None:
        """Reads only the embeddings that these rows use, since a whole table may take gigabytes."""
        used = np.unique(np.concatenate([rows[k] for rows in data for k in ("token", "hint")]))
        used = used[used != NO_HINT]
        table = model.weights.matrix(EMBEDDING, (program.vocab, program.hidden_size))
        normed = _norm(torch.from_numpy(table.take_rows(used).dequantize()))
        self._add_constants(
            embeddings=functional.pad(normed, (0, 0, 0, 1)).bfloat16(),
            embedding_rows=_positions(torch.from_numpy(used).long(), program.vocab),
        )

    def _add_constants(self, **tensors: Tensor) -> None:
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor, persistent=False)


def stored_states(rows: Rows) -> Tensor:
    return torch.from_numpy(rows["states"].copy()).view(torch.float8_e4m3fn)


def _compute_type(tensor: Tensor) -> torch.dtype:
    return torch.bfloat16 if torch.is_autocast_enabled(tensor.device.type) else torch.float32


def _token_mass(rows: Rows, vocab: int) -> np.ndarray:
    """Sums each token's probability over the rows."""
    mass = np.zeros(vocab)
    for first in range(0, len(rows), COUNTED_TOGETHER):
        part = rows[first : first + COUNTED_TOGETHER]
        mass += np.bincount(part["top"].ravel(), np.exp(part["logprobs"].ravel()), vocab)
    return mass


def _basis(model: ModelAssets, program: Program, ids: np.ndarray) -> Tensor:
    (op,) = (op for op in program.linears() if op.target == Buffer.LOGITS)
    size = program.hidden_size
    rows = model.weights.matrix(op.weights[0], (program.vocab, size)).take_rows(ids).dequantize()
    if op.norm:
        rows *= program.norm_weight(model.weights, op.norm, size)
    basis = torch.from_numpy(rows - rows.mean(axis=0))
    return basis * (BASIS_LENGTH / basis.square().sum(-1).mean().sqrt())


def _positions(ids: Tensor, vocab: int) -> Tensor:
    """Maps each of `ids` to its index, and other tokens and NO_HINT to the index after the last."""
    positions = torch.full((vocab + 1,), len(ids))
    positions[ids] = torch.arange(len(ids))
    return positions


def _norm(x: Tensor) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], eps=EPS)


def _inverse_rms(rows: Tensor) -> Tensor:
    """A few channels of a hidden state are far larger than the rest, and would drown them."""
    return (rows.square().mean(0) + EPS).rsqrt()


def _array(tensor: Tensor) -> Floats:
    return tensor.detach().float().cpu().numpy()


def _quantized(weights: Tensor, input_scale: Floats | None = None) -> Matrix:
    run = round_to_nearest(_array(weights), 8, block_for(weights.shape[1]))
    return Matrix((run,), input_scale=input_scale)
