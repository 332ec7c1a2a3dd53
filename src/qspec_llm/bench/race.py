"""Runs the same prompts on several engines in turn, a round at a time.

A noisy machine then slows every engine alike, and the ratios of their speeds hold steady.
"""

import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from qspec_llm.backends import Backend
from qspec_llm.bench.timed_engine import TimedEngine
from qspec_llm.core.errors import InputError, QSpecError
from qspec_llm.core.ops import Embed, Experts, Linear
from qspec_llm.core.params import SamplingParams
from qspec_llm.core.results import RequestOutput
from qspec_llm.engine.loop import Engine

USUAL_WEIGHT_BYTES = 4.25 / 8


@dataclass
class Lap:
    """Holds what one engine did while decoding, after every sequence had its first token."""

    results: list[RequestOutput] = field(default_factory=list)
    seconds: float = 0.0
    totals: Counter[str] = field(default_factory=Counter)
    """Each of `Engine.stats` grew by this much."""
    draft_seconds: list[float] = field(default_factory=list)
    verify_seconds: list[float] = field(default_factory=list)
    bytes_read: int = 0
    """Its passes read this much of the weights and of the KV cache."""

    @property
    def speed(self) -> float:
        return self.totals["generated_tokens"] / self.seconds if self.seconds else 0.0


def summed(laps: Sequence[Lap]) -> Counter[str]:
    return sum((lap.totals for lap in laps), Counter())


def prefill(engine: Engine, prompts: list[list[int]]) -> float:
    """Puts the prompts in the prefix cache. Returns the tokens a second that it computed."""
    cached, start = engine.stats().cached_tokens, time.perf_counter()
    for prompt in prompts:
        engine.add(prompt, SamplingParams(max_tokens=1, temperature=0))
    while engine.busy:
        engine.step()
    computed = sum(map(len, prompts)) - (engine.stats().cached_tokens - cached)
    return computed / (time.perf_counter() - start)


def race(
    engines: Sequence[TimedEngine], prompts: list[list[int]], params: SamplingParams
) -> list[Lap]:
    """Decodes the prompts on each engine, and checks that the answers agree."""
    laps = [Lap() for _ in engines]
    seeded = [params.with_seed((params.seed or 0) + i) for i in range(len(prompts))]
    for engine, lap in zip(engines, laps, strict=True):
        lap.results = list(map(engine.add, prompts, seeded))
        while not all(result.outputs[0].token_ids for result in lap.results):
            _step(engine)
    while running := [pair for pair in zip(engines, laps, strict=True) if pair[0].busy]:
        _timed_step(*min(running, key=lambda pair: pair[1].totals["generated_tokens"]))
    answers = [[result.outputs[0].token_ids for result in lap.results] for lap in laps]
    if any(answer != answers[0] for answer in answers):
        raise QSpecError("drafts changed an answer; this is a bug in QSpec, please report it")
    return laps


def _step(engine: TimedEngine) -> None:
    engine.passes.clear()
    rounds = engine.stats().rounds
    engine.step()
    if engine.stats().rounds == rounds:
        raise InputError("the KV cache is too small for this benchmark; raise kv_cache_tokens")


def _timed_step(engine: TimedEngine, lap: Lap) -> None:
    lap.totals.subtract(engine.stats())
    start, passes = time.perf_counter(), engine.passes
    _step(engine)
    lap.seconds += time.perf_counter() - start
    lap.totals.update(engine.stats())
    lap.draft_seconds += [made.seconds for made in passes[:-1]]
    lap.verify_seconds.append(passes[-1].seconds)
    for backend, segments, first_plane, _ in passes:
        if backend.program is engine.backend.program.head:
            continue  # An MTP head reads little beside the model.
        lap.bytes_read += weight_bytes_a_pass(backend, sum(len(s.tokens) for s in segments))
        lap.bytes_read += sum(backend.program.cache_bytes(s.tokens_read) for s in segments)
        lap.bytes_read -= backend.second_plane_bytes if first_plane else 0


def weight_bytes_a_pass(backend: Backend, rows: int) -> int:
    """Leaves out the 8-bit tables that are only looked up, and the experts that no row picks."""
    program, unread = backend.program, 0.0
    multiplied = {name for op in program.ops if isinstance(op, Linear) for name in op.weights}
    for op in program.ops:
        if isinstance(op, Embed) and op.weights not in multiplied:
            unread += math.prod(program.table_shape(op))
        elif isinstance(op, Experts):
            each = sum(sum(step.outputs) * program.widths[step.source] for step in op.experts[0])
            missed = len(op.experts) * (1 - op.active / len(op.experts)) ** rows
            unread += missed * each * USUAL_WEIGHT_BYTES
    return backend.weight_bytes - backend.skipped_bytes - round(unread)
