"""QSpec beside speculation with a second model, on GSM8K prompts. Prints tables and draws a plot.

    python benchmarks/two_models.py DATA --plot rounds.png

The first table is decoding alone, with where a round's time goes. The second is a queue of
requests, prompts included, with each engine's weights and cache held to one cap on memory.
Engines take turns round by round. Memory is counted: resident weights, and cache pages in use.
"""

import argparse
import itertools
import time
from pathlib import Path
from statistics import fmean, median

import workloads
from matplotlib.figure import Figure
from tables import header, row

from qspec_llm import SamplingParams
from qspec_llm.api.engines import open_engine
from qspec_llm.api.loading import load_model
from qspec_llm.bench.race import race
from qspec_llm.core.options import EngineOptions
from qspec_llm.core.rows import PAGE_TOKENS, pages_for

K = 3
"""Drafts a round, as in the paper."""
PARTS = ("Drafting", "Verifying", "Host")


def hub_id(size):
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


def load(size, **options):
    return open_engine(load_model(hub_id(size)), EngineOptions(**options))


def backends(engine):
    return [backend for backend in (engine.backend, engine.draft_backend) if backend]


def weight_bytes(engine):
    return sum(backend.weight_bytes for backend in backends(engine))


def token_bytes(engine):
    return sum(backend.program.kv_bytes_per_token for backend in backends(engine))


def settings(options):
    """The options of each engine that is compared."""
    small = hub_id(options.drafter)
    return {
        "off": {"draft": "off", "draft_model": None},
        "a4": {"draft": "a4", "draft_model": None, "spec_tokens": K},
        "auto": {"draft": "auto", "draft_model": None},
        "model": {"draft": "model", "draft_model": small, "spec_tokens": K},
        "auto with the model": {"draft": "auto", "draft_model": small},
    }


def shares(laps):
    total = sum(lap.seconds for lap in laps)
    drafting = sum(sum(lap.draft_seconds) for lap in laps) / total
    verifying = sum(sum(lap.verify_seconds) for lap in laps) / total
    return drafting, verifying, 1 - drafting - verifying


def decoding(options, prompts, params):
    both = load(options.model, draft_model=hub_id(options.drafter))
    engines = {name: both.twin(**chosen) for name, chosen in settings(options).items()}
    header("Batch", "Draft", "Tokens/s", "Speed-up", "Accepted", "Memory, MB", *PARTS)
    costs = {}
    for batch in map(int, options.batch.split(",")):
        groups = [list(itertools.islice(prompts, batch)) for _ in range(3 if batch == 1 else 1)]
        races = [race(list(engines.values()), group, params) for group in groups]
        for (name, engine), laps in zip(engines.items(), zip(*races, strict=True), strict=True):
            ratio = median(lap.speed / all_[0].speed for lap, all_ in zip(laps, races, strict=True))
            drafted, accepted = sum(lap.drafted for lap in laps), sum(lap.accepted for lap in laps)
            lengths = (len(r.prompt_token_ids + r.outputs[0].token_ids) for r in laps[0].results)
            cache = sum(map(pages_for, lengths)) * PAGE_TOKENS * token_bytes(engine)
            costs[batch, name] = [share / ratio for share in shares(laps)]
            row(
                batch,
                name,
                f"{median(lap.speed for lap in laps):.1f}",
                f"{ratio:.2f}x",
                f"{accepted / drafted:.0%}" if drafted else "",
                f"{(weight_bytes(engine) + cache) / 1e6:,.0f}",
                *(f"{share:.0%}" for share in shares(laps)),
            )
    return costs, {name: (weight_bytes(e), token_bytes(e)) for name, e in engines.items()}


def capped(options, sizes, prompts, params):
    engines = {}
    for name, chosen in settings(options).items():
        weights, token = sizes[name]
        pages = int(options.cap * 1e6 - weights) // token // PAGE_TOKENS
        engines[name] = load(options.model, kv_cache_tokens=pages * PAGE_TOKENS, **chosen)
    queue = list(itertools.islice(prompts, options.requests))
    results = {name: [e.add(prompt, params) for prompt in queue] for name, e in engines.items()}
    seconds, running = dict.fromkeys(engines, 0.0), {name: [] for name in engines}
    while busy := [name for name, engine in engines.items() if engine.busy]:
        name = min(busy, key=lambda name: engines[name].stats().generated_tokens)
        start = time.perf_counter()
        engines[name].step()
        seconds[name] += time.perf_counter() - start
        running[name].append(engines[name].stats().running)
    header("Draft", "Cache, tokens", "Most at once", "Mean at once", "Tokens/s", "Speed-up")
    for name, engine in engines.items():
        for ours, plain in zip(results[name], results["off"], strict=True):
            assert ours.outputs[0].token_ids == plain.outputs[0].token_ids
        row(
            name,
            f"{engine.kv_cache_tokens:,}",
            max(running[name]),
            f"{fmean(running[name]):.1f}",
            f"{engine.stats().generated_tokens / seconds[name]:.1f}",
            f"{seconds['off'] / seconds[name]:.2f}x",
        )


def plot(path, costs):
    batches = list(dict.fromkeys(batch for batch, _ in costs))
    figure = Figure(figsize=(8.4, 2.6), layout="constrained")
    panels = figure.subplots(1, len(batches), sharex=True, sharey=True, squeeze=False)[0]
    for batch, panel in zip(batches, panels, strict=True):
        names = [name for size, name in costs if size == batch][::-1]
        for index, part in enumerate(PARTS):
            starts = [sum(costs[batch, name][:index]) for name in names]
            panel.barh(names, [costs[batch, n][index] for n in names], left=starts, label=part)
        panel.axvline(1, color="grey", linewidth=0.8)
        panel.set_title(f"Batch {batch}", fontsize=10)
    figure.supxlabel("Time for a token, over that with drafts off", fontsize=10)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right", frameon=False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path, help="the folder of evaluation sets")
    parser.add_argument("--model", default="1.7B", help="a size of SmolLM2")
    parser.add_argument("--drafter", default="135M")
    parser.add_argument("--batch", default="1,8,16")
    parser.add_argument("--tokens", type=int, default=64, help="in each answer, at most")
    parser.add_argument("--cap", type=int, default=1250, help="in MB")
    parser.add_argument("--requests", type=int, default=12, help="in the queue under the cap")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()

    tokenizer = load(options.drafter).tokenizer
    params = SamplingParams(max_tokens=options.tokens, temperature=0)
    texts = workloads.short_prompts(options.data, "gsm8k", "report")
    prompts = (workloads.chat(tokenizer, text) for text in texts)
    costs, sizes = decoding(options, prompts, params)
    if options.plot:
        plot(options.plot, costs)
    capped(options, sizes, prompts, params)


if __name__ == "__main__":
    main()
