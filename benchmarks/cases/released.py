"""This checkout beside another, such as the last release, and its kernel sets beside each other."""

import itertools
import json
import operator
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from benchmarks import speed, workloads
from benchmarks.models import hub_id
from benchmarks.processes import first_output_seconds, serving, streaming
from benchmarks.speed import Work
from benchmarks.tables import Table
from benchmarks.turns import listed, ratio_and_range, take_turns, typical
from qspec_llm.backends.cpu.backend import chosen_instruction_set, instruction_sets

QUESTIONS = (
    "Why is the sky blue?",
    "A shop sells pens at 3 for 2 euros. What do 18 pens cost? Work it out step by step.",
    "Write a Python function that reverses the words of a sentence.",
    "Say this back in other words: the train left early, so we walked home along the river.",
)
SAMPLINGS = (
    {"temperature": 0},
    {"temperature": 0.8, "top_p": 0.9, "frequency_penalty": 0.2, "seed": 1},
)
BATCH = 16


@contextmanager
def worker(python, model, isa, **options):
    """Yields a function that calls one of `speed`'s on an `LLM` in that Python."""
    options |= {"enable_prefix_caching": False}
    command = ["env", f"QSPEC_ISA={isa}", *python, "-P", speed.__file__, model, json.dumps(options)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as process:

        def ask(function, *arguments):
            print(json.dumps([function.__name__, *arguments]), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline() or sys.exit(f"{python[-1]} failed"))

        yield ask


def compare(label, sides, turns):
    take_turns(sides, 1)  # Warms the caches.
    ours, theirs = take_turns(sides, turns)
    return label, typical(ours), typical(theirs), ratio_and_range(ours, theirs)


def both_pythons(python, cache):
    other = ["env", f"QSPEC_CACHE={cache}", str(python)] if cache else [str(python)]
    return [[sys.executable], other]


def compare_speeds(pythons, model, isa, precision, works, turns):
    with ExitStack() as stack:
        opened = (worker(each, model, isa, draft="off", precision=precision) for each in pythons)
        asks = list(map(stack.enter_context, opened))
        for work in works:
            sides = [partial(ask, speed.tokens_a_second, *work) for ask in asks]
            yield compare(f"{work.label}, `{isa}`, tokens/s", sides, turns)


def released(
    python: Path,
    model: str = "360M",
    precision: str = "w4a16",
    cache: Path | None = None,
    turns: int = 7,
    tokens: int = 48,
    context: int = 512,
    kernels: str = "",
    server: bool = True,
):
    """Takes turns with another checkout's Python.

    CACHE is the other's model cache, by default this one's. KERNELS lists the kernel sets on which
    both decode and prefill, by default the best. --no-server leaves out HTTP and start-up.
    """
    pythons, model = both_pythons(python, cache), hub_id(model)
    commands = [[*each, "-m", "qspec_llm"] for each in pythons]
    yield Table("released", "Work", "This checkout", "The other", "Ratio (range)")

    works = Work(1, 1, tokens), Work(BATCH, 1, tokens // 2), Work(1, context, 0)
    for isa in listed(kernels or chosen_instruction_set()):
        yield from compare_speeds(pythons, model, isa, precision, works, turns)
    if not server:
        return

    flags = ("--precision", precision, "--draft", "off", "--no-enable-prefix-caching")
    with ExitStack() as stack:
        servers = [stack.enter_context(serving(model, *flags, qspec=each)) for each in commands]

        def throughput(server, clients):
            prompts = list(itertools.islice(itertools.cycle(QUESTIONS), clients))
            return streaming(server, prompts, tokens).tokens_per_second

        for clients in (1, BATCH):
            sides = [partial(throughput, server, clients) for server in servers]
            yield compare(f"HTTP streaming to {clients}, tokens/s", sides, turns)

    sides = [partial(first_output_seconds, model, *flags[:2], qspec=each) for each in commands]
    yield compare("Start-up, seconds (less is better)", sides, turns)


def released_avx2(
    python: Path,
    model: str = "1.7B",
    cache: Path | None = None,
    turns: int = 5,
    tokens: int = 16,
    context: int = 512,
):
    """Times passes of four rows and prefill, at w4a8 with AVX2, beside another checkout."""
    yield Table("released-avx2", "Work", "This checkout", "The other", "Ratio (range)")
    pythons, works = both_pythons(python, cache), (Work(4, 1, tokens), Work(1, context, 0))
    yield from compare_speeds(pythons, hub_id(model), "avx2", "w4a8", works, turns)


def kernel_sets(model: str = "135M", precisions: str = "w4a16,w4a8", tokens: int = 48):
    """Answers on every kernel set at hand, and fails if a token or log-probability differs."""
    conversations, (best, *others) = list(map(workloads.user, QUESTIONS)), instruction_sets()

    def answers(isa, precision):
        with worker([sys.executable], hub_id(model), isa, draft="off", precision=precision) as ask:
            settings = (sampling | {"max_tokens": tokens, "logprobs": 5} for sampling in SAMPLINGS)
            return [
                row for each in settings for row in ask(speed.exact_answers, conversations, each)
            ]

    yield Table(
        "kernel-sets",
        "Precision",
        f"Tokens on `{best}`",
        *(f"The same on `{isa}`" for isa in others),
    )
    differing = 0
    for precision in listed(precisions):
        wanted, *found = (answers(isa, precision) for isa in (best, *others))
        differing += sum(rows != wanted for rows in found)
        yield precision, len(wanted), *(sum(map(operator.eq, rows, wanted)) for rows in found)
    if differing:
        raise SystemExit(f"FAILED: {differing} runs gave other tokens or log-probabilities")
