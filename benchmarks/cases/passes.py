"""What single forward passes cost."""

from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks import workloads
from benchmarks.engines import load
from benchmarks.speed import Work
from benchmarks.tables import Table
from benchmarks.turns import listed, ratio, ratio_and_range, ratios, take_turns, typical
from qspec_llm import SamplingParams
from qspec_llm.backends.cpu.backend import read_bandwidth
from qspec_llm.bench.race import race
from qspec_llm.bench.timed_engine import TimedEngine
from qspec_llm.core.machine import usable_cores
from qspec_llm.core.options import KV_CACHE_TYPES
from qspec_llm.core.rows import Segment, pages_for
from qspec_llm.evaluate.divergence import mean_divergence

ROWS = (1, 2, 3, 4, 6, 8, 16)
SHORT_CONTEXT = 64
CHUNK = 512
SCORED = 256
PLAIN = {"draft": "off", "kv_cache_tokens": 8192}


def segment(tokens, start, end, outputs):
    return [Segment(tokens[start:end], start, range(pages_for(end)), outputs)]


def seconds(engine, segments):
    return engine.backend.run(segments, engine.bits).seconds


def pass_rows(model: str = "1.7B", precisions: str = "w4a16,w4a8,w8a16", turns: int = 25):
    """Times a pass of several rows against a pass of one, after a short context."""
    yield Table("pass-rows", "Precision", "One row, ms", *(f"{n} rows" for n in ROWS[1:]))
    tokens = list(range(1000, 1000 + SHORT_CONTEXT + max(ROWS)))
    for precision in listed(precisions):
        engine = load(model, precision=precision, **PLAIN)
        seconds(engine, segment(tokens, 0, SHORT_CONTEXT, 0))
        passes = [segment(tokens, SHORT_CONTEXT, SHORT_CONTEXT + n, n) for n in ROWS]
        one, *more = take_turns([partial(seconds, engine, each) for each in passes], turns)
        costs = (f"{median(ratios(times, one)):.2f}" for times in more)
        yield f"`{precision}`", f"{1e3 * median(one):.1f}", *costs


def bandwidth(models: str = "135M,360M,1.7B", tokens: int = 32, turns: int = 7):
    """Compares the bytes a second that plain decoding reads with a loop that only reads."""
    yield Table("bandwidth", "Model", "Decoding, GB/s", "Only reading, GB/s", "Ratio (range)")
    params = SamplingParams(max_tokens=tokens + 1, temperature=0, ignore_eos=True)

    def decoding(engine):
        (lap,) = race([engine], Work(1, 1, tokens).prompts(), params)
        return lap.bytes_read / lap.seconds / 1e9

    for model in listed(models):
        sides = [
            partial(decoding, TimedEngine(load(model, **PLAIN))),
            lambda: read_bandwidth(usable_cores()) / 1e9,
        ]
        found = take_turns(sides, turns)
        yield model, *map(typical, found), ratio_and_range(*found)


def int8_cache(data: Path, model: str = "1.7B", context: int = 6000, turns: int = 25):
    """Compares the 8-bit KV cache with the 16-bit one after a long text."""
    engines = [load(model, kv_cache_dtype=kind, **PLAIN) for kind in KV_CACHE_TYPES]
    tokenizer, end, predicted = engines[0].tokenizer, context + SCORED, []
    tokens = tokenizer.encode(next(workloads.documents(data, tokenizer, end + 8)))
    for engine in engines:
        for start in range(0, context, CHUNK):
            seconds(engine, segment(tokens, start, min(start + CHUNK, context), 0))
        logits = engine.backend.logits(segment(tokens, context, end, SCORED), engine.bits)
        predicted.append(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
    step = segment(tokens, context, context + 1, 1)
    times = take_turns([partial(seconds, engine, step) for engine in engines], turns)
    titles = ("The cache, MB", "A step, ms", "Speed-up", "KL from the 16-bit cache")
    yield Table("int8-cache", "`kv_cache_dtype`", *titles)
    for kind, engine, own, found in zip(KV_CACHE_TYPES, engines, times, predicted, strict=True):
        size = f"{engine.backend.program.cache_bytes(context) / 1e6:,.0f}"
        divergence = f"{mean_divergence(predicted[0], found):.4f}"
        yield f"`{kind}`", size, f"{1e3 * median(own):.1f}", ratio(times[0], own), divergence
