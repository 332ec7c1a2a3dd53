"""Speed-up of drafts over drafts off, on real prompts, decode only. Prints Markdown tables.

sets   batch 1 on evaluation sets and on editing
long   summaries of, and questions about, a long text
grid   batch size by context by temperature, with a plot

Engines take turns round by round, and no engine sees a prompt twice. Answers that hit the token
limit or fall into a loop are left out, except in `grid`, where a batch cannot drop a member.
"""

import argparse
import itertools
import logging
from dataclasses import replace
from pathlib import Path
from statistics import median

import workloads
from tables import header, row
from workloads import chat, loops

from qspec_llm import SamplingParams
from qspec_llm.api.loading import load_model
from qspec_llm.bench.race import prefill, race
from qspec_llm.core.options import EngineOptions
from qspec_llm.engine.loop import Engine

SETS = "gsm8k,math,humaneval,mbpp,mt-bench,edit-code,edit-text"
ESSAY = "Write a long essay on the subject of the text above."


def load(size):
    return Engine.load(load_model(f"HuggingFaceTB/SmolLM2-{size}-Instruct"), EngineOptions())


def healthy(laps):
    outputs = [result.outputs[0] for result in laps[0].results]
    return all(o.finish_reason == "stop" and not loops(o.token_ids) for o in outputs)


def figures(races, lane):
    """The median speed-up, its range, the acceptance and the tokens a round."""
    ratios = [laps[lane].speed / laps[0].speed for laps in races]
    accepted, drafted, tokens, rounds = (
        sum(getattr(laps[lane], name) for laps in races)
        for name in ("accepted", "drafted", "tokens", "verifications")
    )
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    return (
        f"{median(ratios):.2f}x",
        spread,
        f"{accepted / max(drafted, 1):.0%}",
        f"{tokens / rounds:.2f}",
    )


def compare(engine, drafts, batches, params, wanted, *labels):
    engines = [engine.twin(draft=draft) for draft in ("off", *drafts)]
    races, tried = [], 0
    for prompts in batches:
        tried += 1
        prefill(engines[0], prompts)
        if healthy(laps := race(engines, prompts, params)) and laps[0].tokens >= 16:
            races.append(laps)
        if len(races) == wanted:
            break
    for lane, draft in enumerate(drafts, 1):
        if races:
            plain = f"{median(laps[0].speed for laps in races):.1f}"
            row(*labels, f"{len(races)} of {tried}", plain, f"`{draft}`", *figures(races, lane))
        logging.info("%s chose %s", draft, dict(engines[lane].drafter.planner.choices))


RESULTS = ("Kept", "Off, tokens/s", "Draft", "Speed-up", "Range", "Accepted", "Tokens a round")


def sets(options):
    engine, params = load(options.model), SamplingParams(max_tokens=options.tokens, temperature=0)
    header("Work", *RESULTS)
    for name in options.sets.split(","):
        texts = workloads.short_prompts(options.data, name, options.split)[: 2 * options.count]
        batches = ([chat(engine.tokenizer, text)] for text in texts)
        compare(engine, options.drafts.split(","), batches, params, options.count, name)


def long(options):
    engine, params = load(options.model), SamplingParams(max_tokens=options.tokens, temperature=0)
    tokenizer = engine.tokenizer
    found = workloads.documents(options.data, tokenizer, options.context, options.split)
    texts = list(itertools.islice(found, 2))
    asked = [
        [chat(tokenizer, f"{text}\n\n{task}") for text in texts] for task in workloads.LONG_TASKS
    ]
    header("Batch", *RESULTS)
    for size in (1, 2):
        batches = [pair[i : i + size] for pair in asked for i in range(0, 2, size)]
        compare(engine, options.drafts.split(","), batches, params, len(batches), size)


def grid(options):
    batches, contexts = (
        list(map(int, text.split(","))) for text in (options.batch, options.context)
    )
    speedups = {}
    header("Model", "Context", "Temperature", *(f"Batch {batch}" for batch in batches))
    for size in options.models.split(","):
        engine = load(size)
        for context in contexts:
            # The template and the task take up the rest of the context.
            overhead = len(chat(engine.tokenizer, f"\n\n{ESSAY}"))
            found = workloads.documents(
                options.data, engine.tokenizer, context - overhead, options.split
            )
            texts = itertools.islice(found, max(batches))
            prompts = [chat(engine.tokenizer, f"{text}\n\n{ESSAY}") for text in texts]
            if len(prompts) < max(batches):
                raise SystemExit(f"only {len(prompts)} articles have {context} tokens")
            prefill(engine, prompts)
            for temperature in (0, 1):
                params = SamplingParams(max_tokens=options.tokens, temperature=temperature)
                cells = [grid_cell(engine, prompts, batch, params) for batch in batches]
                speedups[size, context, temperature] = cells
                row(size, context, temperature, *(f"{cell:.2f}x" for cell in cells))
    if options.plot:
        plot(options.plot, batches, speedups)


def grid_cell(engine, prompts, batch, params):
    """Engines start cold, so the cost of the planner's first tries is counted."""
    engines, ratios = [engine.twin(draft=draft) for draft in ("off", "auto")], []
    for first in range(0, len(prompts) - batch + 1, batch)[:5]:
        off, auto = race(engines, prompts[first : first + batch], replace(params, seed=first))
        if off.tokens >= 16 and (batch > 1 or not loops(off.results[0].outputs[0].token_ids)):
            ratios.append(auto.speed / off.speed)
    return median(ratios)


def plot(path, batches, speedups):
    from matplotlib.figure import Figure

    sizes, contexts = (list(dict.fromkeys(key[i] for key in speedups)) for i in (0, 1))
    figure = Figure(figsize=(4.2 * len(sizes), 3.4), layout="constrained")
    panels = dict(
        zip(sizes, figure.subplots(1, len(sizes), sharey=True, squeeze=False)[0], strict=True)
    )
    for (size, context, temperature), cells in speedups.items():
        style, colour = "o--" if temperature else "o-", f"C{contexts.index(context)}"
        label = f"{context:,} tokens, temperature {temperature}"
        panels[size].plot(batches, cells, style, color=colour, label=label)
    for size, panel in panels.items():
        panel.axhline(1, color="grey", linewidth=0.8)
        panel.set_xscale("log", base=2)
        panel.set_xticks(batches, map(str, batches))
        panel.set(title=f"SmolLM2-{size}", xlabel="Batch size")
    panels[sizes[0]].set_ylabel("auto over drafts off")
    panels[sizes[-1]].legend(fontsize=8, frameon=False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    for command, defaults in (
        (sets, {"model": "1.7B", "drafts": "auto", "sets": SETS, "count": 5, "tokens": 320}),
        (long, {"model": "1.7B", "drafts": "a8+sparse,auto", "context": 6000, "tokens": 320}),
        (
            grid,
            {
                "models": "135M,360M",
                "batch": "1,4,16",
                "context": "128,2048",
                "tokens": 96,
                "plot": "",
            },
        ),
    ):
        sub = commands.add_parser(command.__name__)
        sub.set_defaults(command=command)
        sub.add_argument("data", type=Path, help="the folder of evaluation sets")
        sub.add_argument("--split", choices=("tune", "report"), default="report")
        sub.add_argument("--verbose", action="store_true")
        for name, default in defaults.items():
            sub.add_argument(f"--{name}", type=type(default), default=default)
    options = parser.parse_args()
    logging.basicConfig(level=logging.INFO if options.verbose else logging.WARNING)
    options.command(options)


if __name__ == "__main__":
    main()
