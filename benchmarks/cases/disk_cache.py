"""What the prefix cache on disk saves after a restart, and what writing it costs."""

import os
import random
import tempfile
import time
from dataclasses import replace
from functools import partial
from unittest import mock

from benchmarks.engines import NO_DRAFTER, answer
from benchmarks.models import hub_id
from benchmarks.tables import Table
from benchmarks.turns import ratio_and_range, take_turns
from qspec_llm import SamplingParams
from qspec_llm.api.engines import open_engine
from qspec_llm.api.loading import load_model
from qspec_llm.core.options import EngineOptions

FIRST_TOKEN = SamplingParams(max_tokens=1, temperature=0, logprobs=5)
SIZE_GB = 20
CHUNK = 128
"""In passes of this many rows, a short prefill overlaps its writing as a long one does."""


def new_prompt(length):
    return random.choices(range(1000, 9000), k=length)


def first_token(open_anew, prompt):
    """Returns a new engine's seconds to the first token, and that token's log-probabilities."""
    engine = open_anew()
    start = time.perf_counter()
    (output,) = answer(engine, [prompt], FIRST_TOKEN)
    seconds = time.perf_counter() - start
    engine.close()
    return seconds, output.logprobs


def speed(engine, disk, prompt_tokens, answer_tokens):
    """The time includes all of the writing. Both sides use one engine, and so the same memory."""
    engine.cache.disk, prompt = disk, new_prompt(prompt_tokens)
    params = SamplingParams(max_tokens=answer_tokens, temperature=0, ignore_eos=True)
    engine.reset_prefix_cache()
    start = time.perf_counter()
    answer(engine, [prompt], params)
    engine.disk.flush()
    return 1 / (time.perf_counter() - start)


def disk_cache(
    model: str = "1.7B", prompt: int = 4096, prefill: int = 512, decode: int = 64, turns: int = 7
):
    """Times a long prompt's first token after a restart, and passes while the cache is written."""
    options = EngineOptions(
        draft="off", draft_model=NO_DRAFTER, kv_cache_tokens=2 * prompt, disk_cache_gb=SIZE_GB
    )
    assets = load_model(hub_id(model))
    yield Table("disk-cache", f"Work, on {model}", "Seconds", "Speed over no disk cache (range)")
    # /tmp is often in memory.
    with (
        tempfile.TemporaryDirectory(dir="/var/tmp") as folder,
        mock.patch.dict(os.environ, QSPEC_CACHE=folder),
    ):
        ask = partial(first_token, partial(open_engine, assets, options), new_prompt(prompt))
        computed, expected = ask()
        yield f"First token of {prompt:,}, with the cache empty", f"{computed:.2f}", ""
        seconds, found = ask()
        assert found == expected, "a hit from disk changed the answer"
        yield "The same bits after a restart", f"{seconds:.2f}", f"{computed / seconds:.0f}x"
        engine = open_engine(assets, replace(options, max_num_batched_tokens=CHUNK))
        disks = engine.cache.disk, None
        works = {f"Prefill of {prefill}": (prefill, 1), f"Decode of {decode}": (1, decode + 1)}
        for label, work in works.items():
            sides = [partial(speed, engine, disk, *work) for disk in disks]
            sides[1]()  # Faults in the pool's memory.
            yield f"{label}, while it is written", "", ratio_and_range(*take_turns(sides, turns))
        engine.close()
