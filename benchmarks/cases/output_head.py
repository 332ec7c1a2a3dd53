"""The output head in two stages: what it gains, and whether its cut ever changes a token."""

import itertools
import json
import math
import random
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import workloads
from benchmarks.engines import answer, chat_prompt, load
from benchmarks.models import SHAPES
from benchmarks.processes import run
from benchmarks.tables import Table
from benchmarks.turns import listed, ratio_and_range, take_turns, typical
from qspec_llm.core.params import SamplingParams
from qspec_llm.core.rows import Segment, pages_for

BATCH, ANSWER_TOKENS, WINDOW = 64, 128, 96
BENCH = ("-m", "qspec_llm", "bench", "--random-weights", "--draft", "off", "--json")
SHORT = ("--context", 16, "--tokens", 24, "--repeats", 1, "--kv-cache-tokens", 1024)


def head_shapes(python: Path, shapes: str = "Qwen3.5-0.8B,Qwen3.5-4B", turns: int = 3):
    """Times greedy decoding of shapes with a large head, beside another checkout's Python."""

    def speed(python, config):
        report = json.loads(run(python, *BENCH, config, *SHORT).stdout)
        return report["results"][0]["decode_tokens_per_s"]

    yield Table("head-shapes", "Shape", "This checkout", "The other", "Ratio (range)")
    for shape in listed(shapes):
        with tempfile.NamedTemporaryFile("w", suffix=".json") as config:
            json.dump(SHAPES[shape], config)
            config.flush()
            sides = [partial(speed, each, config.name) for each in (sys.executable, python)]
            ours, theirs = take_turns(sides, turns)
        yield shape, typical(ours), typical(theirs), ratio_and_range(ours, theirs)


def greedy_differences(engine, texts, positions):
    """Prefills random windows of the texts, and asks the whole head to rank each row's choice."""
    tokens = [token for text in texts for token in engine.tokenizer.encode(text)]
    generator, windows, differing = random.Random(0), math.ceil(positions / WINDOW), 0
    for _ in range(windows):
        start = generator.randrange(len(tokens) - WINDOW)
        segment = Segment(tokens[start : start + WINDOW], 0, range(pages_for(WINDOW)), WINDOW)
        segment.logprobs = 0
        choices = engine.backend.run([segment], engine.bits).choices
        differing += sum(choice.rank != 1 for choice in choices)
    return f"{windows * WINDOW:,}", differing


def sampled_differences(engine, texts, positions):
    """An answer counts once, since it goes its own way after a token that differs."""
    prompts = itertools.cycle([chat_prompt(engine, text) for text in texts])
    compared = differing = 0
    while compared < positions:
        batch = list(itertools.islice(prompts, BATCH))
        cut = SamplingParams(temperature=1, max_tokens=ANSWER_TOKENS, seed=compared)
        # So large a top_k excludes no token, and is served by the whole head with no cut.
        whole = replace(cut, top_k=engine.backend.program.vocab)
        for ours, theirs in zip(*(answer(engine, batch, p) for p in (cut, whole)), strict=True):
            compared += len(theirs.token_ids)
            differing += ours.token_ids != theirs.token_ids
    return f"{compared:,}", differing


def head_cut(data: Path, model: str = "135M", greedy: int = 100_000, sampled: int = 100_000):
    """Counts the tokens that differ from the whole output head's, over so many positions."""
    engine = load(model, draft="off", precision="w4a8", max_num_seqs=BATCH)
    kinds = [workloads.short_prompts(data, kind) for kind in workloads.WORK]
    yield Table("head-cut", "Choice", "Model", "Positions", "Tokens that differ")
    mixed = itertools.chain.from_iterable(zip(*kinds, strict=False))
    yield "Sampled at temperature 1", model, *sampled_differences(engine, mixed, sampled)
    texts = itertools.chain(workloads.articles(data), *kinds)
    yield "Greedy", model, *greedy_differences(engine, texts, greedy)
