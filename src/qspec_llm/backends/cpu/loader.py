"""Hands a Program to csrc/, repacking one op's weights at a time and letting the originals go.

No packed copy is stored. Mapping one would save an estimated 35 ms of a 360M model's start, for
twice the disk and slower decoding.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qspec_llm.backends import _native
from qspec_llm.backends.cpu import output_head
from qspec_llm.backends.cpu.native_runs import native_runs
from qspec_llm.backends.key_balance import key_balance
from qspec_llm.core import arithmetic, ops
from qspec_llm.core.errors import ModelError
from qspec_llm.core.matrix import UNIT, Floats, Matrix, Weights, stacked
from qspec_llm.core.ops import Buffer, Epilogue, Linear, Op, Rope
from qspec_llm.core.program import Program

GATE = 3
"""The native epilogue activation(target) * output, for a gate and up that differ in format."""
NONE = -1
NO_ROTATION = Rope(())
REUSED_BYTES = 8 << 20


class PackedTable(NamedTuple):
    """An embedding or an output head, which a draft head may borrow."""

    weights: int
    scales: output_head.SpanScales | None = None
    """Only a head that runs in two stages has these."""


class Loader:
    def __init__(
        self,
        model: _native.Model,
        program: Program,
        weights: Weights,
        tables: Mapping[str, PackedTable],
    ) -> None:
        """`tables` holds the embedding and the output head, if the model has them already."""
        self._model, self._program, self._weights = model, program, weights
        self._tables = dict(tables)
        self.head_second_plane_bytes = 0
        self._ropes = {
            rope: model.define_rope(np.array(rope.frequencies, np.float32), rope.scale)
            for rope in (NO_ROTATION, *program.ropes)
        }

    def load(self) -> dict[str, PackedTable]:
        """Returns its tables, for a draft head to borrow."""
        # Once glibc has freed a block, it reuses smaller ones in place of returning each to the
        # system. Every matrix would otherwise be read into new pages, at a fault for each.
        np.empty(REUSED_BYTES, np.uint8)
        self._define_caches()
        for state in self._program.states:
            self._model.define_state(*state)
        if (ending := output_head.output_ops(self._program)) is None:
            self._add_all(self._program.ops)
        else:
            self._add_with_head(*ending)
        return self._tables

    def _add_with_head(self, head: Linear, cap: ops.SoftCap | None) -> None:
        """Packs the output head first, since it may be the embedding too."""
        name = head.weights[0]
        if name not in self._tables:
            shape = self._program.vocab, self._program.widths[head.source]
            self._pack_head(name, self._weights.matrix(name, shape))
        if name not in self._tables or (scales := self._tables[name].scales) is None:
            self._add_all(self._program.ops)
            return
        self._add_all(self._program.ops[: -2 if cap else -1])
        (linear,) = self._define_linear(head)
        self._model.add_output_head(linear, cap.cap if cap else 0.0, *scales)

    def _pack_head(self, name: str, matrix: Matrix) -> None:
        if not matrix.transforms_input:
            halves = output_head.in_two_stages(matrix)
            scales = None if halves is None else output_head.span_scales(halves)
            self._tables[name] = PackedTable(self._pack(halves or matrix, False, False), scales)
            self.head_second_plane_bytes = 0 if halves is None else self._model.second_plane_bytes()

    def _add_all(self, listed: Iterable[Op]) -> None:
        for op in listed:
            self._add(op)

    def _define_caches(self) -> None:
        program, none = self._program, np.empty(0, np.float32)
        balances = {
            op.cache: key_balance(op, program, self._weights)
            for op in program.ops
            if isinstance(op, ops.StoreKV) and not op.queries_only
            if program.caches[op.cache].bits == 8
        }
        for index, cache in enumerate(program.caches):
            self._model.define_cache(*cache, *balances.get(index, (none, none)))

    def _add(self, op: Op) -> None:
        model, widths = self._model, self._program.widths
        match op:
            case ops.Embed():
                table = self._table(op.weights, self._program.table_shape(op))
                model.add_embed(table, op.target, op.tokens.start if op.tokens else 0, op.hints)
            case ops.HiddenStatesIn() | ops.EmbedNgrams():
                model.add_hidden_states_in(op.target)
            case ops.Linear():
                for linear in self._define_linear(op):
                    model.add_linear(linear)
            case ops.Experts():
                self._add_experts(op)
            case ops.StoreKV():
                dim = self._program.caches[op.cache].head_dim
                query, key = self._norm(op.query_norm, dim), self._norm(op.key_norm, dim)
                rope = self._ropes[op.rope or NO_ROTATION]
                model.add_store_kv(
                    op.cache, op.source, op.heads, rope, query, key, op.value_norm, op.queries_only
                )
            case ops.Attend():
                where = op.cache, op.source, op.target
                sinks = self._vector(op.sinks, op.heads)
                model.add_attend(
                    *where,
                    op.heads,
                    op.divisor,
                    op.first,
                    op.causal,
                    sinks,
                    self._define_indexer(op.indexer),
                )
            case ops.ScaleByPosition():
                model.add_scale_by_position(op.target, op.columns, op.gain, op.step)
            case (
                ops.NormStreams() | ops.MixStreams() | ops.SpreadOverStreams() | ops.MatchStreams()
            ):
                self._add_stream_op(op)
            case ops.ShortConv():
                taps = self._vector(op.weights, widths[op.target] * op.taps)
                bias = self._vector(op.bias, widths[op.target])
                model.add_short_conv(op.source, op.target, op.dilation, op.gated, taps, bias)
            case ops.DeltaNet():
                self._add_delta_net(op)
            case ops.Norm():
                weight = self._norm(op.weight, op.group or widths[op.source])
                model.add_norm(op.source, op.target, op.epilogue, weight)
            case ops.Gate():
                model.add_gate(op.source, op.target, op.activation)
            case ops.Scale(factor=str(name)):
                model.add_scale(op.target, self._weights.vector(name, 1).item())
            case ops.Scale():
                model.add_scale(op.target, float(op.factor))
            case ops.SoftCap():
                model.add_soft_cap(op.target, op.cap)
            case ops.Gather():
                model.add_gather(op.target, _integers(op.spans))
            case ops.Scatter():
                model.add_scatter(
                    op.source, op.target, self._program.scatter_ids(self._weights, op)
                )
            case ops.Boost():
                model.add_boost(op.source, op.target)
            case ops.PickRows():
                model.add_pick(_integers(op.buffers))
            case ops.HiddenStatesOut():
                norm = self._norm(op.norm, widths[op.source])
                model.add_hidden_states_out(op.source, norm, _integers(op.buffers))

    def _add_stream_op(self, op: ops.StreamOp) -> None:
        model, streams = self._model, self._program.streams
        if isinstance(op, ops.NormStreams):
            weight = self._norm(op.weight, self._program.widths[op.source])
            model.add_norm_streams(streams, op.source, op.target, weight)
        elif isinstance(op, ops.MatchStreams):
            model.add_match_streams(streams, op.source, op.other, op.target)
        else:
            where = op.source, op.target, NONE if op.gates is None else op.gates
            if isinstance(op, ops.MixStreams):
                model.add_mix_streams(streams, *where)
            else:
                model.add_spread_over_streams(*where, op.scale, op.epilogue)

    def _define_indexer(self, index: ops.Indexer | None) -> int:
        if index is None:
            return NONE
        dim, rope = self._program.caches[index.cache].head_dim, self._ropes[index.rope]
        query, key = self._norm(index.query_norm, dim), self._norm(index.key_norm, dim)
        return self._model.define_indexer(
            index.cache, index.source, index.heads, rope, index.block, index.budget, query, key
        )

    def _add_experts(self, op: ops.Experts) -> None:
        count, linears = len(op.experts), []
        for first, second in op.experts:
            gate, *up = self._define_linear(first, whole=True)
            linears += [gate, *(up or [NONE]), *self._define_linear(second, whole=True)]
        scales = self._weights.vector(op.scales, count) if op.scales else np.ones(count, np.float32)
        self._model.add_experts(
            op.scores,
            op.target,
            op.active,
            op.among_chosen,
            op.sigmoid,
            op.epilogue,
            scales,
            self._vector(op.choice_bias, count),
            _integers(linears),
        )

    def _add_delta_net(self, op: ops.DeltaNet) -> None:
        shape, vector = self._program.states[op.state], self._weights.vector
        self._model.add_delta_net(
            op.state,
            op.source,
            op.rates,
            op.target,
            vector(op.taps, shape.channels * shape.taps),
            arithmetic.exp(vector(op.log_decay, shape.value_heads)).astype(np.float32),
            vector(op.decay_bias, shape.value_heads),
            vector(op.norm, shape.value_dim),
            op.gate,
        )

    def _define_linear(self, op: Linear, whole: bool = False) -> list[int]:
        """One native op for each run of matrices that share a format."""
        inputs = self._program.widths[op.source]
        norm = self._norm(op.norm, inputs) if op.norm else None
        biases = map(self._weights.vector, op.biases, op.outputs)
        bias = np.concatenate([np.empty(0, np.float32), *biases]) * op.scale

        def define(packed: int, column: int, epilogue: int, *transform: Any) -> int:
            where = op.source, op.target, column, epilogue, op.activation
            return self._model.define_linear(packed, *where, norm is not None, *transform)

        if len(op.weights) == 1 and op.weights[0] in self._tables:
            gain = np.ones(inputs, np.float32) if norm is None else norm
            table = self._tables[op.weights[0]].weights
            return [define(table, 0, op.epilogue, 0, _integers(()), gain * op.scale, bias)]

        parts = zip(op.weights, op.outputs, strict=True)
        groups = stacked(self._weights.matrix(name, (outputs, inputs)) for name, outputs in parts)
        defined, row = [], 0
        for matrix in groups:
            column, epilogue = row, int(op.epilogue)
            if op.epilogue == Epilogue.GATED and len(groups) > 1:
                column, epilogue = 0, GATE if row else Epilogue.STORE
            packed = self._pack(matrix, epilogue == Epilogue.GATED, whole)
            if op.target == Buffer.LOGITS and len(groups) == 1 and not matrix.transforms_input:
                self._tables[op.weights[0]] = PackedTable(packed)
            order = _integers(()) if matrix.permutation is None else matrix.permutation
            gain, own_bias = matrix.gain(norm) * op.scale, bias[row : row + matrix.shape[0]]
            defined.append(define(packed, column, epilogue, matrix.hadamard, order, gain, own_bias))
            row += matrix.shape[0]
        return defined

    def _table(self, name: str, shape: tuple[int, int]) -> int:
        if name not in self._tables:
            matrix = self._weights.matrix(name, shape)
            if matrix.transforms_input:
                raise ModelError(f"the embedding {name} cannot have an input transform")
            self._tables[name] = PackedTable(self._pack(matrix, gated=False, whole=False))
        return self._tables[name].weights

    def _pack(self, matrix: Matrix, gated: bool, whole: bool) -> int:
        if any(run.columns % UNIT for run in matrix.stored_runs):
            raise ModelError(f"a width of {matrix.shape[1]} is not a multiple of {UNIT}")
        return self._model.define_weights(native_runs(matrix), matrix.shape[0], gated, whole)

    def _vector(self, name: str | None, length: int) -> Floats:
        return self._weights.vector(name, length) if name else np.empty(0, np.float32)

    def _norm(self, name: str | None, length: int) -> Floats:
        if name is None:
            return np.empty(0, np.float32)
        return self._program.norm_weight(self._weights, name, length)


def _integers(values: Iterable[Any]) -> NDArray[np.int32]:
    return np.array(values, np.int32)
