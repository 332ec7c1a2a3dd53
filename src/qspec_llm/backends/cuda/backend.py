"""Runs passes on a device: one upload, three graphs, and a read back that can be put off."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qspec_llm.backends.cuda import parts, tiles
from qspec_llm.backends.cuda.device import Device
from qspec_llm.backends.cuda.driver import size_text
from qspec_llm.backends.cuda.kept import BestPages, KeptScores
from qspec_llm.backends.cuda.kernels import layout
from qspec_llm.backends.cuda.memory import Budget
from qspec_llm.backends.cuda.scratch import MOST_CHOSEN, Limits, Scratch
from qspec_llm.backends.cuda.stages import Stage, Stages
from qspec_llm.backends.cuda.support import Attention
from qspec_llm.backends.cuda.tables import HEADER_WORDS, Tables
from qspec_llm.backends.cuda.weights import DeviceWeights
from qspec_llm.core.errors import InputError
from qspec_llm.core.matrix import Floats, Weights
from qspec_llm.core.ops import Buffer
from qspec_llm.core.options import EngineOptions
from qspec_llm.core.program import Program
from qspec_llm.core.rows import PAGE_TOKENS, Choice, PageTable, PassResult, Segment

CHOICE_WORDS: int = layout.CHOICE_WORDS.value
BANDWIDTH_PASSES = 5


@dataclass
class _Copies:
    """What one part sends back to the host."""

    tables: Tables
    header: Tensor
    scores: Tensor | None = None
    logits: Tensor | None = None
    choices: Tensor | None = None
    tops: Tensor | None = None

    def fill_scores(self) -> None:
        for segment, offset in self.tables.scored:
            if isinstance(segment.scores, np.ndarray) and self.scores is not None:
                found = self.scores.numpy()[offset : offset + segment.scores.size]
                segment.scores[:] = found.view(np.float32).reshape(segment.scores.shape)

    def read_choices(self) -> list[Choice]:
        if self.choices is None:
            return []
        words = self.choices.numpy().reshape(-1, CHOICE_WORDS)
        tokens, numbers = words[:, 0].tolist(), words[:, 1:].view(np.float32).tolist()
        choices = [Choice(t, lead, p, []) for t, (lead, p) in zip(tokens, numbers, strict=True)]
        if self.tops is not None:
            tops = self.tops.numpy().reshape(len(choices), -1, 2)
            for choice, top, wanted in zip(choices, tops, self.tables.wanted, strict=True):
                ids, values = top[: max(wanted, 0) * (choice.token >= 0)].T
                choice.top.extend(zip(ids.tolist(), values.view(np.float32).tolist(), strict=True))
        return choices


@dataclass
class _Queued:
    stand_ins: range
    device: Device
    start: Any
    end: Any = None
    copies: list[_Copies] = field(default_factory=list)

    def result(self) -> PassResult:
        seconds, choices, attention = self.device.wait(self.start, self.end), [], 0.0
        for copies in self.copies:
            copies.fill_scores()
            choices += copies.read_choices()
            attention += int(copies.header.numpy()[layout.ATTENTION_NS.value]) % 2**32 / 1e9
        return PassResult(choices, seconds, min(attention, seconds))


class CudaBackend:
    def __init__(
        self, device: Device, program: Program, weights: Weights, options: EngineOptions
    ) -> None:
        self.program, self.device, self.name = program, device, f"cuda ({device.card.name})"
        self._budget = Budget(device, options.gpu_memory_utilization)
        self._budget.check_weights(program)
        self.weights = DeviceWeights(program, weights, device.place, self._budget)
        self.weight_bytes = self.weights.bytes
        self.second_plane_bytes = self.weights.second_plane_bytes
        longest = options.max_model_len or program.max_positions
        self.limits = Limits.of(
            program, device.card.memory, options.max_num_batched_tokens, longest
        )
        self.scratch = Scratch(device, program, self.weights, self.limits)
        self.model_bytes = self.weight_bytes + self.scratch.bytes
        self._budget.check_model(self.model_bytes)
        self.cache = torch.empty(0)
        self._graphs: dict[Stage, Callable[[], None]] = {}
        self._chosen = 0

    @property
    def stages(self) -> Stages:
        return Stages(self.device, self.program, self.weights, self.scratch, self.cache)

    def cache_room(self) -> tuple[int, str]:
        used = self.weight_bytes + self.scratch.bytes
        return self._budget.size - used, self._budget.describe(used)

    def allocate_cache(self, pages: int, window_pages: int = 0, states: int = 1) -> None:
        """Caches with a window have the same pages as the others, and keep them all."""
        p, (room, why) = self.program, self.cache_room()
        needed = pages * PAGE_TOKENS * p.kv_bytes_per_token
        need = f"a KV cache of {pages * PAGE_TOKENS} tokens needs {size_text(needed)}"
        if needed > room:
            raise InputError(
                f"{need}, and {why}; lower kv_cache_tokens or raise gpu_memory_utilization"
            )
        self.cache = torch.empty(0)
        self._forget_graphs()
        _, kv_heads, head_dim, _ = Attention.of(p)
        shape = (len(p.caches), pages, 2 * kv_heads, PAGE_TOKENS, head_dim)
        try:
            self.cache = torch.empty(shape, dtype=torch.float16, device=self.device.place)
        except torch.OutOfMemoryError:  # Another process has taken memory since the weights loaded.
            free = size_text(self.device.free_memory())
            raise InputError(f"{need}, and only {free} of GPU memory is still free") from None

    def keep_scores(self, pages: int) -> KeptScores:
        return KeptScores((*self.program.page_lists, pages))

    def best_pages(self, scores: PageTable, count: int) -> BestPages:
        assert isinstance(scores, KeptScores)
        return BestPages(scores, count)

    def submit(self, segments: list[Segment], bits: int, first_plane: bool = False) -> _Queued:
        return self._queue(segments, bits, first_plane, draw=True)

    def run(self, segments: list[Segment], bits: int, first_plane: bool = False) -> PassResult:
        try:
            return self.submit(segments, bits, first_plane).result()
        finally:
            self._chosen = 0

    def logits(self, segments: list[Segment], bits: int, first_plane: bool = False) -> Floats:
        queued = self._queue(segments, bits, first_plane, draw=False)
        queued.result()
        rows = [copies.logits.numpy() for copies in queued.copies if copies.logits is not None]
        return np.concatenate([np.empty(0, np.float32), *rows]).reshape(-1, self.program.vocab)

    def read_bandwidth(self) -> float:
        words = min(self.device.free_memory() // 4, 1 << 30) // 4
        buffer, times = torch.rand(words, device=self.device.place), []
        for _ in range(BANDWIDTH_PASSES):
            start = self.device.mark()
            buffer.sum()
            times.append(self.device.wait(start, self.device.mark()))
        return buffer.nbytes / min(times)

    def _queue(self, segments: list[Segment], bits: int, first_plane: bool, draw: bool) -> _Queued:
        if bits not in (4, 8, 16):
            raise ValueError("activations have 4, 8 or 16 bits")
        if not segments or not self.cache.numel():
            raise ValueError("a pass needs a program, a cache and rows")
        for segment in segments:
            parts.check(segment, self.program, self._chosen)
        tables, first, chosen = [], self._chosen, self._chosen
        for pieces in parts.cut(segments, self.limits):
            tables.append(Tables(pieces, self.program, self.cache.shape[1], chosen))
            chosen += tables[-1].outputs * draw
        if chosen > MOST_CHOSEN:
            raise ValueError("too many choices are waiting to be read back")
        if (size := max(part.size for part in tables)) > len(self.scratch.tables):
            self._forget_graphs()
            self.scratch.grow_tables(size)
        # Before the clock starts, so that the planner never takes a capture for a pass's cost.
        graphs = [
            list(map(self._graph, _stages_of(part, bits, first_plane, draw))) for part in tables
        ]

        stand_ins = range(parts.STAND_IN + first, parts.STAND_IN + chosen)
        queued = _Queued(stand_ins, self.device, self.device.mark())
        for part, replays in zip(tables, graphs, strict=True):
            words = torch.frombuffer(part.words, dtype=torch.int32)
            self.device.upload(words, self.scratch.tables[: len(words)])
            if part.selections:
                self.device.run(list(map(self.stages.select, part.selections)))
            for replay in replays:
                replay()
            queued.copies.append(self._send_back(part, draw))
        queued.end, self._chosen = self.device.mark(), chosen
        return queued

    def _send_back(self, part: Tables, draw: bool) -> _Copies:
        scratch, download = self.scratch, self.device.download
        copies = _Copies(part, download(scratch.tables[:HEADER_WORDS]))
        if any(isinstance(segment.scores, np.ndarray) for segment, _ in part.scored):
            copies.scores = download(scratch.tables[part.scores])
        if kept := [(s.scores, at) for s, at in part.scored if isinstance(s.scores, KeptScores)]:
            place = scratch.tables[part.scores].clone()
            for scores, offset in kept:
                scores.place, scores.offset = place, offset
        if part.outputs and not draw:
            logits = scratch.picked[Buffer.LOGITS]
            copies.logits = download(logits[: part.outputs * self.program.vocab])
        elif part.outputs:
            copies.choices = download(scratch.choices[: part.outputs * CHOICE_WORDS])
            if part.top_count > 0:
                copies.tops = download(scratch.tops[: part.outputs * 2 * part.top_count])
        return copies

    def _graph(self, stage: Stage) -> Callable[[], None]:
        if stage not in self._graphs:
            self.scratch.tables[:HEADER_WORDS].zero_()  # A trial run then touches only scratch.
            self._graphs[stage] = self.device.capture(self.stages.launches(stage))
        return self._graphs[stage]

    def _forget_graphs(self) -> None:
        self.device.trim()
        self._graphs.clear()


def _stages_of(part: Tables, bits: int, first_plane: bool, draw: bool) -> list[Stage]:
    stages = [Stage("body", tiles.bucket(part.rows), bits, first_plane, scores=bool(part.scored))]
    if part.outputs:
        outputs = tiles.bucket(part.outputs)
        stages.append(Stage("head", outputs, bits, first_plane))
        if draw:
            stages.append(
                Stage("draws", outputs, rules=part.has_rules, logprobs=part.top_count >= 0)
            )
    return stages
