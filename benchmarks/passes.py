"""What single passes cost, taking turns. Prints Markdown tables.

rows   a pass of several rows over a pass of one, after a short context
cache  the 8-bit cache beside the 16-bit one after a long text: decoding, and KL divergence
"""

import argparse
from pathlib import Path
from statistics import median

import numpy as np
import workloads
from shapes import hub_id
from tables import header, row

from qspec_llm.api.loading import load_model
from qspec_llm.core.options import KV_CACHE_TYPES, EngineOptions
from qspec_llm.core.rows import Segment, pages_for
from qspec_llm.engine.loop import Engine
from qspec_llm.evaluate.divergence import mean_divergence

ROWS = (1, 2, 3, 4, 6, 8, 16)
SHORT_CONTEXT = 64
CHUNK = 512
SCORED = 256


def load(options, **settings):
    chosen = EngineOptions(draft="off", kv_cache_tokens=8192, **settings)
    return Engine.load(load_model(hub_id(options.model)), chosen)


def segment(tokens, start, end, outputs):
    return [Segment(tokens[start:end], start, range(pages_for(end)), outputs)]


def rows(options):
    header("Precision", "One row, ms", *(f"{count} rows" for count in ROWS[1:]))
    tokens = list(range(1000, 1000 + SHORT_CONTEXT + max(ROWS)))
    for precision in options.precisions:
        engine = load(options, precision=precision)
        engine.backend.run(segment(tokens, 0, SHORT_CONTEXT, 0), engine.bits)
        passes = [segment(tokens, SHORT_CONTEXT, SHORT_CONTEXT + n, n) for n in ROWS]
        turns = [
            [engine.backend.run(each, engine.bits).seconds for each in passes]
            for _ in range(options.turns)
        ]
        ratios = (median(turn[i] / turn[0] for turn in turns) for i in range(1, len(ROWS)))
        one = 1e3 * median(turn[0] for turn in turns)
        row(f"`{precision}`", f"{one:.1f}", *(f"{ratio:.2f}" for ratio in ratios))


def cache(options):
    engines = [load(options, kv_cache_dtype=kind) for kind in KV_CACHE_TYPES]
    tokenizer, context, end = engines[0].tokenizer, options.context, options.context + SCORED
    tokens = tokenizer.encode(next(workloads.documents(options.data, tokenizer, end + 8, "report")))
    predicted = []
    for engine in engines:
        for start in range(0, context, CHUNK):
            engine.backend.run(segment(tokens, start, min(start + CHUNK, context), 0), engine.bits)
        logits = engine.backend.logits(segment(tokens, context, end, SCORED), engine.bits)
        predicted.append(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))
    step = segment(tokens, context, context + 1, 1)
    turns = [[e.backend.run(step, e.bits).seconds for e in engines] for _ in range(options.turns)]
    header("Cache", "Its MB", "A step, ms", "Speed-up", "KL from the first")
    for index, (kind, engine) in enumerate(zip(KV_CACHE_TYPES, engines, strict=True)):
        row(
            f"`{kind}`",
            f"{engine.backend.program.cache_bytes(context) / 1e6:,.0f}",
            f"{1e3 * median(turn[index] for turn in turns):.1f}",
            f"{median(turn[0] / turn[index] for turn in turns):.2f}x",
            f"{mean_divergence(predicted[0], predicted[index]):.4f}",
        )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--model", default="1.7B")
    parser.add_argument("--turns", type=int, default=25)
    commands = parser.add_subparsers(required=True)
    by_rows, by_cache = commands.add_parser("rows"), commands.add_parser("cache")
    by_rows.set_defaults(command=rows)
    by_rows.add_argument("--precisions", nargs="+", default=["w4a16", "w4a8", "w8a16"])
    by_cache.set_defaults(command=cache)
    by_cache.add_argument("data", type=Path, help="the folder of evaluation sets")
    by_cache.add_argument("--context", type=int, default=6000)
    options = parser.parse_args()
    options.command(options)


if __name__ == "__main__":
    main()
