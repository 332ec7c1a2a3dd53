"""A Program as lists of launches, each of which becomes one CUDA graph.

A pass has three stages: the ops on all its rows, the ops on its output rows, and the draws. Each
is captured for its own bucket, so the graphs add up rather than multiply.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from qspec_llm.backends.cuda import tiles
from qspec_llm.backends.cuda.device import Device, Launch
from qspec_llm.backends.cuda.kernels.adjust import adjust
from qspec_llm.backends.cuda.kernels.attention import attend, merge
from qspec_llm.backends.cuda.kernels.page_scores import score_pages, select_pages
from qspec_llm.backends.cuda.kernels.rows import embed, pick
from qspec_llm.backends.cuda.kernels.sample import choose, report
from qspec_llm.backends.cuda.kernels.store_kv import rotations, store_kv
from qspec_llm.backends.cuda.linear import linear_launches
from qspec_llm.backends.cuda.scratch import Scratch
from qspec_llm.backends.cuda.support import Attention
from qspec_llm.backends.cuda.tables import Selection
from qspec_llm.backends.cuda.weights import DeviceWeights
from qspec_llm.core.ops import Attend, Buffer, Embed, Linear, Op, PickRows, StoreKV
from qspec_llm.core.program import Program
from qspec_llm.core.rows import SCORED_ROWS

NO_WINDOW = 1 << 30


class Stage(NamedTuple):
    kind: str
    """body, head or draws."""
    rows: int
    bits: int = 0
    first_plane: bool = False
    scores: bool = False
    rules: bool = False
    logprobs: bool = False


@dataclass(frozen=True)
class Stages:
    device: Device
    program: Program
    weights: DeviceWeights
    scratch: Scratch
    cache: Tensor

    def launches(self, stage: Stage) -> list[Launch]:
        if stage.kind == "draws":
            return list(self._draws(stage))
        ops = self.program.ops
        cut = next(index for index, op in enumerate(ops) if isinstance(op, PickRows))
        if stage.kind == "head":
            return [each for op in ops[cut:] for each in self._op(op, stage, self.scratch.picked)]
        body = [each for op in ops[:cut] for each in self._op(op, stage, self.scratch.buffers)]
        rotates = any(isinstance(op, StoreKV) for op in ops)
        return [self._rotations(stage.rows), *body] if rotates else body

    def select(self, selection: Selection) -> Launch:
        """Outside any graph, since the scores are in the memory of the pass that kept them."""
        size = 512
        while size < selection.longest_tail:
            size *= 4
        return Launch(
            select_pages,
            (math.prod(self.program.page_lists), selection.orders),
            {
                "tables": self.scratch.tables,
                "scores": selection.scores,
                "orders_at": selection.orders_at,
                "SIZE": size,
            },
            min(size // 512, 16),
        )

    def _op(self, op: Op, stage: Stage, buffers: Mapping[int, Tensor]) -> Iterator[Launch]:
        program, scratch, rows = self.program, self.scratch, stage.rows
        match op:
            case Embed():
                yield from self._embed(op, rows)
            case Linear():
                for product in self.weights.products[op]:
                    yield from linear_launches(
                        product,
                        program,
                        scratch,
                        buffers,
                        rows,
                        stage.bits,
                        stage.first_plane,
                        self.device.int4,
                    )
            case StoreKV():
                yield self._store(op, rows)
            case Attend():
                yield from self._attend(op, stage)
            case PickRows():
                for buffer in op.buffers:
                    ends = {"source": scratch.buffers[buffer], "target": scratch.picked[buffer]}
                    width = program.widths[buffer]
                    yield self._copy(pick, rows, width, {**ends, "width": width})

    def _copy(self, kernel: object, rows: int, columns: int, given: dict[str, object]) -> Launch:
        grid = (-(-rows // tiles.COPY_ROWS), -(-columns // tiles.COPY_COLUMNS))
        tile = {"TILE": tiles.COPY_ROWS, "CHUNK": tiles.COPY_COLUMNS}
        return Launch(kernel, grid, {"tables": self.scratch.tables, **given, **tile}, 8)

    def _embed(self, op: Embed, rows: int) -> Iterator[Launch]:
        matrix = self.weights.embeddings[op.weights]
        for run in matrix.runs:
            arguments: dict[str, object] = {
                "chosen": self.scratch.chosen,
                "weights": run.codes,
                "second": run.second,
                "weight_scales": run.scales,
                "weight_offsets": run.offsets,
                "target": self.scratch.buffers[op.target][run.first :],
                "padded": matrix.padded,
                "width": self.program.widths[op.target],
                "columns": run.columns,
                "FORM": run.form,
                "GROUP": run.group,
            }
            yield self._copy(embed, rows, run.columns, arguments)

    def _rotations(self, rows: int) -> Launch:
        scratch, pairs = self.scratch, len(self._attention.rope.frequencies)
        return Launch(
            rotations,
            (-(-rows // tiles.HEAD_ROWS),),
            {
                "tables": scratch.tables,
                "frequencies": scratch.frequencies,
                "turns": scratch.turns,
                "PAIRS": pairs,
                "PADDED": tiles.power_of_two(pairs),
                "TILE": tiles.HEAD_ROWS,
            },
            16,
        )

    def _store(self, op: StoreKV, rows: int) -> Launch:
        p, scratch = self._attention, self.scratch
        return Launch(
            store_kv,
            (-(-rows * (p.heads + 2 * p.kv_heads) // tiles.HEAD_ROWS),),
            {
                "tables": scratch.tables,
                "source": scratch.buffers[op.source],
                "turns": scratch.turns,
                "query_norm": self.weights.head_norms[op.query_norm],
                "key_norm": self.weights.head_norms[op.key_norm],
                "queries": scratch.queries,
                "cache": self.cache[op.cache],
                "width": self.program.widths[op.source],
                "eps": float(self.program.eps),
                "rotary_scale": float(p.rope.scale),
                "query_scale": math.log2(math.e) / p.head_dim**0.5,
                "KV_HEADS": p.kv_heads,
                "PAIRS": len(p.rope.frequencies),
                "TILE": tiles.HEAD_ROWS,
                **self._heads,
            },
        )

    def _attend(self, op: Attend, stage: Stage) -> Iterator[Launch]:
        p, scratch, card = self._attention, self.scratch, self.device.card
        window = self.program.caches[op.cache].window
        common: dict[str, object] = {"tables": scratch.tables, "window": window or NO_WINDOW}
        sums = {"partials": scratch.partials, "peaks": scratch.peaks, "masses": scratch.masses}
        per_head = {"layer": op.cache, "KV_HEADS": p.kv_heads, "page_logs": scratch.page_logs}
        grid = (-(-tiles.ATTENTION_WAVES * card.processors // p.kv_heads), p.kv_heads)
        keys, stages = tiles.attention_keys(self._heads["PADDED"])
        reads = {"queries": scratch.queries, "cache": self.cache[op.cache]}
        tile = {"PAIRS": tiles.ATTENTION_PAIRS, "KEYS": keys, "STAGES": stages}
        yield Launch(attend, grid, {**common, **sums, **per_head, **reads, **tile, **self._heads})

        common["row_logs"] = scratch.row_logs
        writes = {"target": scratch.buffers[op.target], "width": self.program.widths[op.target]}
        yield Launch(
            merge,
            (-(-stage.rows * p.heads // tiles.HEAD_ROWS),),
            {**common, **sums, **writes, **self._heads, "TILE": tiles.HEAD_ROWS},
        )
        if stage.scores:
            pairs = tiles.power_of_two(SCORED_ROWS * p.heads // p.kv_heads)
            yield Launch(
                score_pages, grid, {**common, **per_head, "HEADS": p.heads, "PAIRS": pairs}
            )

    @property
    def _attention(self) -> Attention:
        return Attention.of(self.program)

    @property
    def _heads(self) -> dict[str, int]:
        heads, _, dim, _ = self._attention
        return {"HEADS": heads, "DIM": dim, "PADDED": tiles.power_of_two(max(dim, 16))}

    def _draws(self, stage: Stage) -> Iterator[Launch]:
        scratch, vocab = self.scratch, self.program.vocab
        # At least an element for each thread, or two threads would add the same bias.
        chunk = min(tiles.SAMPLER_CHUNK, max(tiles.power_of_two(vocab), 32 * tiles.SAMPLER_WARPS))
        common = {"tables": scratch.tables, "logits": scratch.picked[Buffer.LOGITS]}
        for kernel, wanted, names in (
            (adjust, stage.rules, ("chosen", "adjusted", "marks")),
            (choose, True, ("chosen", "adjusted", "choices")),
            (report, stage.logprobs, ("choices", "tops")),
        ):
            if wanted:
                own = {name: getattr(scratch, name) for name in names}
                arguments = {**common, **own, "vocab": vocab, "CHUNK": chunk}
                yield Launch(kernel, (stage.rows,), arguments, tiles.SAMPLER_WARPS)
