"""The device memory that passes work in. Graphs hold its addresses, so it is allocated once."""

from typing import NamedTuple

import torch

from qspec_llm.backends.cuda import tiles
from qspec_llm.backends.cuda.device import Device
from qspec_llm.backends.cuda.kernels import layout
from qspec_llm.backends.cuda.packing import STEP
from qspec_llm.backends.cuda.support import Attention
from qspec_llm.backends.cuda.weights import DeviceWeights
from qspec_llm.core.ops import Buffer
from qspec_llm.core.params import MAX_LOGPROBS
from qspec_llm.core.program import Program
from qspec_llm.core.rows import PAGE_TOKENS

SPAN: int = layout.SPAN.value
SHARE = 1 / 64
"""Of a card's memory, the most that logits may take, and the same for attention's partial sums."""
MOST_ROWS = 2048
MOST_ELEMENTS = 2**30
"""Kernels index scratch memory with 32 bits."""
MOST_CHOSEN = 2**17
"""Choices that may wait on the device: a round's drafts and its verify pass, at their largest."""


class Limits(NamedTuple):
    """The size of a part. A larger pass is run in several, which changes no bit of it."""

    rows: int
    outputs: int
    units: int

    @classmethod
    def of(cls, program: Program, memory: int, rows: int, longest: int) -> "Limits":
        def within(count: int, most: float) -> int:
            fitting = tiles.power_of_two(int(most) + 1) // 2
            return max(tiles.LEAST_PITCH, min(tiles.bucket(count), fitting))

        room = min(SHARE * memory / 4, MOST_ELEMENTS)
        rows = within(rows, min(MOST_ROWS, MOST_ELEMENTS / 2 / max(program.widths[:-1])))
        heads, _, head_dim, _ = Attention.of(program)
        spans, unit = -(-longest // SPAN), heads * (head_dim + 18)
        units = max(min(rows * spans, int(room / unit)), 16 * spans)
        return cls(rows, within(rows, room / 3 / program.vocab), units)


class Scratch:
    def __init__(
        self, device: Device, program: Program, weights: DeviceWeights, limits: Limits
    ) -> None:
        self.bytes, self._place = 0, device.place
        heads, _, head_dim, rope = Attention.of(program)
        rows, outputs, records = limits.rows, limits.outputs, limits.units * heads
        widths = dict(enumerate(program.widths))
        self.buffers: dict[int, torch.Tensor] = {
            b: self._new(rows * w) for b, w in widths.items() if b != Buffer.LOGITS
        }
        self.picked = {b: self._new(outputs * w) for b, w in widths.items()}
        """The same buffers for the rows that need logits."""

        products = [product for listed in weights.products.values() for product in listed]
        prepared = blocks = carried = partial = tile_count = 1
        for product in products:
            most = outputs if product.op.target == Buffer.LOGITS else rows
            padded, runs = product.matrix.padded, product.matrix.runs
            carried = max(carried, most * padded * (len(runs) > 1))
            tile_count = max(tile_count, most * padded // (8 * 64))
            for run in runs:
                prepared = max(prepared, most * run.steps * STEP * (4 if run.floats else 2))
                blocks = max(blocks, most * run.steps * STEP // run.block)
                count = tiles.slices(run.steps, padded, run.floats)[0]
                partial = max(partial, count * tiles.SPLIT_ROWS * padded * (count > 1))
                partial = max(partial, most * padded * (device.int4 and not run.floats))
        self.codes = self._new(-(-prepared // 8) * 8, torch.int8)
        self.scales, self.totals, self.factors = map(self._new, (blocks, blocks, rows))
        self.carry, self.slice_sums = self._new(carried), self._new(partial)
        self.arrivals = self._new(tile_count, torch.int32)

        self.frequencies = torch.tensor(rope.frequencies, dtype=torch.float32).to(self._place)
        self.turns = self._new(rows * 2 * len(rope.frequencies))
        self.queries = self._new(rows * heads * head_dim, torch.float16)
        self.partials = self._new(records * head_dim)
        self.peaks, self.masses = self._new(records), self._new(records)
        self.page_logs = self._new(records * SPAN // PAGE_TOKENS)
        self.row_logs = self._new(rows * heads)

        self.adjusted = self._new(outputs * program.vocab)
        self.marks = self._new(outputs * program.vocab, torch.int32)
        self.choices = self._new(outputs * layout.CHOICE_WORDS.value, torch.int32)
        self.tops = self._new(outputs * 2 * min(MAX_LOGPROBS, program.vocab), torch.int32)
        self.chosen = self._new(MOST_CHOSEN, torch.int32)
        self.tables = self._new(max(int(SHARE * device.card.memory) // 128, 1024), torch.int32)

    def grow_tables(self, words: int) -> None:
        """Graphs that were captured before must not be replayed."""
        self.bytes -= self.tables.nbytes
        self.tables = self._new(2 * words, torch.int32)

    def _new(self, count: int, kind: torch.dtype = torch.float32) -> torch.Tensor:
        tensor = torch.zeros(count, dtype=kind, device=self._place)
        self.bytes += tensor.nbytes
        return tensor
