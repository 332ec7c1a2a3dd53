"""Runs passes on a device: one upload, three graphs, and a read back that can be put off."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from qspec_llm.backends.cuda import parts, tiles
from qspec_llm.backends.cuda.device import Device, Launch
from qspec_llm.backends.cuda.device_scores import BestPages, DeviceScores
from qspec_llm.backends.cuda.driver import size_text
from qspec_llm.backends.cuda.heads import HeadShape
from qspec_llm.backends.cuda.launches.attention import select_launch
from qspec_llm.backends.cuda.launches.frame import Frame, Stage
from qspec_llm.backends.cuda.memory import Budget
from qspec_llm.backends.cuda.pools import Pools
from qspec_llm.backends.cuda.queued import CHOICE_WORDS, Copies, Queued
from qspec_llm.backends.cuda.scans import check_slots
from qspec_llm.backends.cuda.scratch import MOST_CHOSEN, Limits, Scratch
from qspec_llm.backends.cuda.stages import stage_launches
from qspec_llm.backends.cuda.tables import HEADER_WORDS, Tables
from qspec_llm.backends.cuda.weights import DeviceWeights
from qspec_llm.core.errors import InputError
from qspec_llm.core.matrix import Floats, Weights
from qspec_llm.core.ops import Buffer
from qspec_llm.core.options import EngineOptions
from qspec_llm.core.program import Program
from qspec_llm.core.rows import PAGE_TOKENS, PageTable, PassResult, Segment

BANDWIDTH_PASSES = 5


class CudaBackend:
    def __init__(
        self,
        device: Device,
        program: Program,
        weights: Weights,
        options: EngineOptions,
        lender: "CudaBackend | None" = None,
    ) -> None:
        """A draft head reads the embedding and the output head of its `lender`."""
        self.program, self.device, self.name = program, device, f"cuda ({device.gpu.name})"
        self.options, self._budget = options, Budget(device, options.gpu_memory_utilization)
        if lender is None:
            self._budget.check_weights(program)
        lent = lender.weights if lender else None
        self.weights: DeviceWeights = DeviceWeights(
            program, weights, device.place, self._budget, lent
        )
        self.weight_bytes = self.weights.bytes
        self.second_plane_bytes = self.weights.second_plane_bytes
        self.skipped_bytes = 0
        longest = options.max_model_len or program.max_positions
        self.limits = Limits.of(program, device.gpu.memory, options.max_num_batched_tokens, longest)
        self.scratch = Scratch(device, program, self.weights, self.limits)
        self.model_bytes = self.weight_bytes + self.scratch.bytes
        self._budget.check_model(self.model_bytes)
        self.pools, self._shapes = Pools(program, 0, 0, device.place), HeadShape.all_of(program)
        self._graphs: dict[Stage, Callable[[], None]] = {}
        self._chosen = 0

    def frame(self, stage: Stage) -> Frame:
        return Frame(self.device, self.program, self.weights, self.scratch, self.pools, stage)

    def launches(self, stage: Stage) -> list[Launch]:
        return list(stage_launches(self.frame(stage)))

    def cache_room(self) -> tuple[int, str]:
        used = self.weight_bytes + self.scratch.bytes
        return self._budget.size - used, self._budget.describe(used)

    def allocate_cache(self, pages: int, window_pages: int = 0, states: int = 1) -> None:
        """Caches with a window have the same pages as the others, and keep them all."""
        p, (room, why) = self.program, self.cache_room()
        needed = pages * PAGE_TOKENS * p.kv_bytes_per_token + states * p.state_bytes
        beside = f", with {states} recurrent states," if p.states else ""
        need = f"a KV cache of {pages * PAGE_TOKENS} tokens{beside} needs {size_text(needed)}"
        if needed > room:
            lower = "kv_cache_tokens or max_num_seqs," if p.states else "kv_cache_tokens"
            raise InputError(f"{need}, and {why}; lower {lower} or raise gpu_memory_utilization")
        self.pools = Pools(p, 0, 0, self.device.place)
        self._forget_graphs()
        try:
            self.pools = Pools(p, pages, states, self.device.place)
        except torch.OutOfMemoryError:  # Another process has taken memory since the weights loaded.
            free = size_text(self.device.free_memory())
            raise InputError(f"{need}, and only {free} of GPU memory is still free") from None

    def keep_scores(self, pages: int) -> DeviceScores:
        return DeviceScores((*self.program.page_lists, pages))

    def best_pages(self, scores: PageTable, count: int) -> BestPages:
        assert isinstance(scores, DeviceScores)
        return BestPages(scores, count)

    def submit(self, segments: list[Segment], bits: int, first_plane: bool = False) -> Queued:
        return self._queue(segments, bits, first_plane, draw=True)

    def run(self, segments: list[Segment], bits: int, first_plane: bool = False) -> PassResult:
        try:
            return self.submit(segments, bits, first_plane).result()
        finally:
            self._chosen = 0

    def run_chain(
        self, segments: list[Segment], counts: list[int], bits: int, first_plane: bool = False
    ) -> list[tuple[list[Segment], PassResult]]:
        steps, active = [], list(zip(segments, counts, strict=True))
        try:
            while active:
                segments = [segment for segment, _ in active]
                steps.append((segments, queued := self.submit(segments, bits, first_plane)))
                active = [
                    (_following(segment, token), left - 1)
                    for (segment, left), token in zip(active, queued.placeholders, strict=True)
                    if left > 1
                ]
            return [(segments, queued.result()) for segments, queued in steps]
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

    def _queue(self, segments: list[Segment], bits: int, first_plane: bool, draw: bool) -> Queued:
        if bits not in (4, 8, 16):
            raise ValueError("activations have 4, 8 or 16 bits")
        if not segments or not self.pools.pages:
            raise ValueError("a pass needs a program, a cache and rows")
        for segment in segments:
            parts.check(segment, self.program, self._chosen)
        if self.program.states:
            check_slots(segments, self.pools.slots)
        # A pass that is refused must leave the states as they were.
        held, pages, width = dict(self.pools.held), self.pools.pages, self.scratch.input_width
        tables, first, chosen = [], self._chosen, self._chosen
        for chunks in parts.cut(segments, self.limits):
            tables.append(Tables(chunks, self.program, self._shapes, pages, held, chosen))
            chosen += tables[-1].outputs * draw
        inputs = [
            parts.input_hidden_states(part.chunks, width) if width else None for part in tables
        ]
        if chosen > MOST_CHOSEN:
            raise ValueError("too many choices are waiting to be read back")
        if (size := max(part.size for part in tables)) > len(self.scratch.tables):
            self._forget_graphs()
            self.scratch.grow_tables(size)
        # Before the clock starts, so that the planner never takes a capture for a pass's cost.
        graphs = [
            list(map(self._graph, _stages_of(part, bits, first_plane, draw))) for part in tables
        ]

        placeholders = range(parts.PLACEHOLDER + first, parts.PLACEHOLDER + chosen)
        queued = Queued(placeholders, self.device, self.device.mark())
        for part, states, replays in zip(tables, inputs, graphs, strict=True):
            self._send(part, states)
            for replay in replays:
                replay()
            queued.copies.append(self._send_back(part, draw))
        queued.end, self._chosen, self.pools.held = self.device.mark(), chosen, held
        return queued

    def _send(self, part: Tables, states: Floats | None) -> None:
        scratch, words = self.scratch, torch.frombuffer(part.words, dtype=torch.int32)
        self.device.upload(words, scratch.tables[: len(words)])
        if states is not None:
            self.device.upload(
                torch.from_numpy(states.ravel()), scratch.input_states[: states.size]
            )
        if part.scored:
            scratch.tables[part.scores].zero_()  # Layers that share a cache add to its scores.
        self.device.run([select_launch(self.program, scratch, each) for each in part.selections])

    def _send_back(self, part: Tables, draw: bool) -> Copies:
        scratch, download = self.scratch, self.device.download
        copies = Copies(part, download(scratch.tables[:HEADER_WORDS]))
        if part.outputs_states:
            width = self.program.widths[Buffer.HIDDEN]
            copies.hidden_states = download(scratch.output_states[: part.rows * width])
        if any(isinstance(segment.scores, np.ndarray) for segment, _ in part.scored):
            copies.scores = download(scratch.tables[part.scores])
        if on_device := [
            (s.scores, at) for s, at in part.scored if isinstance(s.scores, DeviceScores)
        ]:
            place = scratch.tables[part.scores].clone()
            for scores, offset in on_device:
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
            self._graphs[stage] = self.device.capture(self.launches(stage))
        return self._graphs[stage]

    def _forget_graphs(self) -> None:
        self.device.trim()
        self._graphs.clear()


def _following(segment: Segment, token: int) -> Segment:
    history = [*segment.history, token] if segment.history else ()
    return replace(
        segment, tokens=[token], start=segment.end, restore=-1, saves=(), history=history
    )


def _stages_of(part: Tables, bits: int, first_plane: bool, draw: bool) -> list[Stage]:
    stages = [
        Stage(
            "body",
            tiles.bucket(part.rows),
            bits,
            first_plane,
            part.outputs_states,
            bool(part.scored),
        )
    ]
    if part.outputs:
        outputs = tiles.bucket(part.outputs)
        stages.append(Stage("head", outputs, bits, first_plane, part.outputs_states))
        if draw:
            stages.append(
                Stage("draws", outputs, rules=part.has_rules, logprobs=part.top_count >= 0)
            )
    return stages
