"""`qspec verify` beside the prefill of as many tokens."""

import json
import random
import re
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.models import hub_id
from benchmarks.processes import QSPEC, run
from benchmarks.tables import Table
from benchmarks.turns import ratio_and_range, take_turns, typical
from qspec_llm import LLM, SamplingParams

QUESTIONS = "mt_bench/question.jsonl"
SEEDED = ("--temperature", 0.8, "--seed", 1)


def verify_speed(
    data: Path,
    model: str = "1.7B",
    precision: str = "w4a16",
    answers: int = 16,
    tokens: int = 96,
    turns: int = 1,
):
    """Verifies answers to MT-Bench's questions, in turns with prefills of the same lengths.

    Both sides count the tokens of prompts and answers, with no prefix cache. Loading is not timed.
    """
    name, lines = hub_id(model), (data / QUESTIONS).read_text().splitlines()
    llm = LLM(name, precision=precision, draft="off", enable_prefix_caching=False)
    yield Table("verify-speed", "Job", "`verify`, tokens/s", "Prefill", "Ratio (range)")

    def prefill(lengths):
        prompts = [random.Random(n).choices(range(100, 1000), k=n) for n in lengths]
        start = time.perf_counter()
        llm.generate(prompts, SamplingParams(max_tokens=1, temperature=0), use_tqdm=False)
        return sum(lengths) / (time.perf_counter() - start)

    def verify(path, total, answered):
        log = run(*QSPEC, "verify", name, "-i", path, "--no-enable-prefix-caching").stderr
        return float(re.findall(r"([\d.]+) tokens/s", log)[-1]) * total / answered

    jobs = [
        (f"{answers} greedy answers", answers, ("--max-tokens", tokens)),
        (f"{answers} at temperature 0.8", answers, ("--max-tokens", tokens, *SEEDED)),
        ("One greedy answer", 1, ("--max-tokens", 3 * tokens, "--ignore-eos")),
    ]
    for label, count, flags in jobs:
        with tempfile.TemporaryDirectory() as folder:
            source, output = Path(folder, "questions.jsonl"), Path(folder, "answers.jsonl")
            source.write_text("\n".join(lines[:: max(len(lines) // count, 1)][:count]))
            flags += ("--chat", "--precision", precision)
            run(*QSPEC, "generate", name, "-i", source, "-o", output, *flags)
            results = list(map(json.loads, output.read_bytes().splitlines()))
            lengths = [each["prompt_tokens"] + each["completion_tokens"] for each in results]
            answered = sum(each["completion_tokens"] for each in results)
            sides = partial(verify, output, sum(lengths), answered), partial(prefill, lengths)
            ours, plain = take_turns(sides, turns)
        label += f", {model}: {answered:,} of {sum(lengths):,} tokens"
        yield label, typical(ours), typical(plain), ratio_and_range(ours, plain)
