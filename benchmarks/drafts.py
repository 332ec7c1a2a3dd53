"""Speed-up of drafts over drafts off, on real prompts. Prints Markdown tables.

sets     decoding at batch 1, on evaluation sets and on editing
long     decoding summaries of, and answers about, a long text
batches  decoding by batch size and temperature, with planners that start cold
first    the time to the first token

Engines take turns round by round, and no engine sees a prompt twice. In `sets` and `long`, answers
that fall into a loop are left out. With --draft-model, `auto` runs both with that model and
without it.
"""

import argparse
import itertools
import logging
import time
from pathlib import Path
from statistics import median

import workloads
from tables import header, row
from workloads import chat, loops

from qspec_llm import SamplingParams
from qspec_llm.api.engines import open_engine
from qspec_llm.api.loading import load_model
from qspec_llm.bench.race import prefill, race
from qspec_llm.core.options import EngineOptions

SETS = "gsm8k,math,humaneval,mbpp,mt-bench,edit-code,edit-text"
RESULTS = ("Kept", "Off, tokens/s", "Draft", "Speed-up", "Range", "Accepted", "Tokens a round")
LEAST_TOKENS = 16
BATCH_CACHE_TOKENS = 8192


def hub_id(size):
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


def load(options, **settings):
    small = hub_id(options.draft_model) if options.draft_model else None
    chosen = EngineOptions(precision=options.precision, draft_model=small, **settings)
    return open_engine(load_model(hub_id(options.model)), chosen)


def lanes(engine, options):
    """New engines by label, with drafts off first."""
    found = {}
    for draft in ("off", *options.drafts.split(",")):
        if "model" not in draft:
            found[f"`{draft}`"] = engine.twin(draft=draft, draft_model=None)
        if options.draft_model and ("model" in draft or draft == "auto"):
            found[f"`{draft}` with {options.draft_model}"] = engine.twin(draft=draft)
    return found


def healthy(laps):
    looping = any(loops(result.outputs[0].token_ids) for result in laps[0].results)
    return not looping and laps[0].tokens >= LEAST_TOKENS


def figures(races, lane):
    """The median speed-up, its range, the acceptance and the tokens a round."""
    ratios = [laps[lane].speed / laps[0].speed for laps in races]
    accepted, drafted, tokens, rounds = (
        sum(getattr(laps[lane], name) for laps in races)
        for name in ("accepted", "drafted", "tokens", "verifications")
    )
    return (
        f"{median(ratios):.2f}x",
        f"{min(ratios):.2f} to {max(ratios):.2f}",
        f"{accepted / max(drafted, 1):.0%}",
        f"{tokens / rounds:.2f}",
    )


def compare(engines, groups, params, wanted, title):
    races, tried, plain = [], 0, engines["`off`"]
    for prompts in groups:
        tried += 1
        prefill(plain, prompts)
        if healthy(laps := race(list(engines.values()), prompts, params)):
            races.append(laps)
        if len(races) == wanted:
            break
    for lane, (label, engine) in enumerate(engines.items()):
        if lane and races:
            speed = f"{median(laps[0].speed for laps in races):.1f}"
            row(title, f"{len(races)} of {tried}", speed, label, *figures(races, lane))
        logging.info("%s chose %s", label, dict(engine.drafter.planner.choices))


def sets(options):
    engine, params = load(options), SamplingParams(max_tokens=options.tokens, temperature=0)
    header("Work", *RESULTS)
    for name in options.sets.split(","):
        texts = workloads.short_prompts(options.data, name, options.split)[: 2 * options.count]
        groups = ([chat(engine.tokenizer, text)] for text in texts)
        compare(lanes(engine, options), groups, params, options.count, name)


def long(options):
    engine, params = load(options), SamplingParams(max_tokens=options.tokens, temperature=0)
    tokenizer = engine.tokenizer
    found = workloads.documents(options.data, tokenizer, options.context, options.split)
    texts = list(itertools.islice(found, max(options.batch)))
    asked = [
        [chat(tokenizer, f"{text}\n\n{task}") for text in texts] for task in workloads.LONG_TASKS
    ]
    header("Batch", *RESULTS)
    for size in options.batch:
        groups = [each[i : i + size] for each in asked for i in range(0, len(texts), size)]
        compare(lanes(engine, options), groups, params, len(groups), size)


def mixed_prompts(engine, options):
    """MT-Bench and GSM8K in turn."""
    both = (workloads.short_prompts(options.data, n, options.split) for n in ("mt-bench", "gsm8k"))
    return (chat(engine.tokenizer, text) for pair in zip(*both, strict=False) for text in pair)


def batches(options):
    engine = load(options, kv_cache_tokens=BATCH_CACHE_TOKENS)
    # Or whichever engine first reached a part of the shared cache would pay for its memory.
    for backend in filter(None, (engine.backend, engine.draft_backend)):
        backend.model.cache().fill(0)
    prompts = list(itertools.islice(mixed_prompts(engine, options), max(options.batch)))
    header("Batch", "Temperature", "Off, tokens/s", *list(lanes(engine, options))[1:])
    prefill(engine.twin(draft="off"), prompts)
    for batch, temperature in itertools.product(options.batch, (0, 1)):
        engines, races = list(lanes(engine, options).values()), []
        for first in range(0, len(prompts) - batch + 1, batch)[: options.count]:
            params = SamplingParams(max_tokens=options.tokens, temperature=temperature, seed=first)
            races.append(race(engines, prompts[first : first + batch], params))
        speed = f"{median(laps[0].speed for laps in races):.1f}"
        row(batch, temperature, speed, *(figures(races, i)[0] for i in range(1, len(engines))))


def first(options):
    engine, params = load(options), SamplingParams(max_tokens=options.tokens, temperature=0)
    engines, turns = lanes(engine, options), []
    for prompt in itertools.islice(mixed_prompts(engine, options), options.count):
        turns.append([])
        for each in engines.values():
            engine.scheduler.pool.forget_prefixes()
            start, result = time.perf_counter(), each.add(prompt, params)
            while not result.outputs[0].token_ids:
                each.step()
            turns[-1].append(time.perf_counter() - start)
            while each.busy:
                each.step()
    header("Draft", "Seconds", "Over drafts off")
    for lane, label in enumerate(engines):
        ratio = median(turn[lane] / turn[0] for turn in turns)
        row(label, f"{median(turn[lane] for turn in turns):.2f}", f"{ratio:.3f}x")


def sizes(text):
    return list(map(int, text.split(",")))


def parse():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    common = {"model": "1.7B", "draft-model": "", "precision": "w4a16", "drafts": "auto"}
    for command, defaults in (
        (sets, {"sets": SETS, "count": 5, "tokens": 128}),
        (long, {"drafts": "a8+sparse,auto", "context": 6000, "batch": "1,2", "tokens": 128}),
        (batches, {"batch": "4,16", "count": 2, "tokens": 48}),
        (first, {"count": 9, "tokens": 8}),
    ):
        sub = commands.add_parser(command.__name__)
        sub.set_defaults(command=command)
        sub.add_argument("data", type=Path, help="the folder of evaluation sets")
        sub.add_argument("--split", choices=("tune", "report"), default="report")
        sub.add_argument("--verbose", action="store_true")
        for name, default in (common | defaults).items():
            kind = sizes if name == "batch" else type(default)
            sub.add_argument(f"--{name}", type=kind, default=default)
    return parser.parse_args()


if __name__ == "__main__":
    options = parse()
    logging.basicConfig(level=logging.INFO if options.verbose else logging.WARNING)
    options.command(options)
