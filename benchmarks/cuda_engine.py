"""Whole rounds of the engine on CUDA, with random weights. Prints Markdown tables.

plain   drafts off: tokens a second, the host's share, and a verify pass of 8 rows
sparse  a8+sparse against drafts off
paper   a4 against drafts off, and against a drafter of EAGLE's shape

Random weights say nothing about acceptance, the chance that a draft is kept given that those before
it were. So the tables give the cost of a round and the acceptance at which it breaks even. With
--acceptance, measured on a real model, they add a projected speed-up.

The EAGLE-shaped drafter is one decoder layer and the output head, drafting a chain. It is timed
with 4-bit weights and without EAGLE's input projection, which both favour it.
"""

import argparse
import random
import time
from statistics import median
from types import SimpleNamespace

from cuda_setup import header, numbers, random_backend, row

from qspec_llm import SamplingParams
from qspec_llm.api.loading import read_config
from qspec_llm.bench.race import prefill
from qspec_llm.core.rows import Segment, pages_for
from qspec_llm.engine.loop import Engine

CELLS = {
    "plain": "1x512,32x1024",
    "sparse": "32x4096,32x8192",
    "paper": "8x512,16x512,32x512",
}


def tokens_a_round(acceptance, drafts):
    return sum(acceptance**count for count in range(drafts + 1))


def acceptance_for(tokens, drafts):
    """The acceptance that gives this many tokens a round."""
    if tokens > drafts + 1:
        return "never"
    return f"{min(n for n in range(1001) if tokens_a_round(n / 1000, drafts) >= tokens) / 10}%"


class Bench:
    def __init__(self, path, arguments):
        self.config, self.arguments = read_config(path), arguments
        self.answer = (arguments.warm + arguments.rounds + 2) * (arguments.drafts + 1)
        sizes = [(batch, context + 2 * self.answer + 32) for batch, context in arguments.cells]
        self.options = {
            "max_model_len": max(length for _, length in sizes),
            "kv_cache_tokens": max(batch * length for batch, length in sizes),
            "max_num_batched_tokens": 2048,
        }
        self.engine = Engine(*random_backend(self.config, draft="off", **self.options))
        print(f"\n{path} on {self.engine.backend.name}")

    def cells(self):
        """Each with its prompts in the prefix cache, and the speed at which they were read."""
        vocab, generator = range(self.engine.backend.program.vocab), random.Random(0)
        for batch, context in self.arguments.cells:
            prompts = [generator.choices(vocab, k=context) for _ in range(batch)]
            self.engine.scheduler.pool.forget_prefixes()
            yield prompts, prefill(self.engine, prompts)

    def drafting(self, draft):
        return self.engine.twin(draft=draft, spec_tokens=self.arguments.drafts)

    def round_ms(self, engine, prompts):
        """The median round, and the share of it in which no pass was on the device."""
        params = SamplingParams(max_tokens=2 * self.answer, temperature=0, ignore_eos=True)
        results = [engine.add(prompt, params) for prompt in prompts]
        while not all(result.outputs[0].token_ids for result in results):
            engine.step()
        walls, shares = [], []
        for index in range(self.arguments.warm + self.arguments.rounds):
            start = time.perf_counter()
            engine.step()
            wall, passes = time.perf_counter() - start, engine.last_passes
            if any(len(made.segments) < len(prompts) for made in passes):
                raise SystemExit("a pass left out a sequence, so this round is not a whole one")
            if index >= self.arguments.warm:
                walls.append(wall)
                shares.append(1 - sum(made.seconds for made in passes) / wall)
        engine.cancel(*results)
        return 1e3 * median(walls), f"{median(shares):.0%}"

    def pass_ms(self, prompts, rows):
        """Overwrites pages, so the prefix cache must be forgotten afterwards."""
        count = pages_for(len(prompts[0]))
        segments = [
            Segment(prompt[-rows:], len(prompt) - rows, range(i * count, (i + 1) * count), rows)
            for i, prompt in enumerate(prompts)
        ]
        runs = (self.engine.backend.run(segments, 16) for _ in range(self.arguments.rounds))
        return 1e3 * median(result.seconds for result in runs)

    def verdict(self, cost):
        """For a round that costs this many plain ones: break-even, and the projected speed-up."""
        chance, drafts = self.arguments.acceptance, self.arguments.drafts
        return acceptance_for(cost, drafts), chance and tokens_a_round(chance, drafts) / cost

    def plain(self):
        header("Batch", "Context", "Prompt tokens/s", "Tokens/s", "Host", "8 rows / 1 row")
        for prompts, prompt_speed in self.cells():
            step, host = self.round_ms(self.engine, prompts)
            ratio = self.pass_ms(prompts, 8) / self.pass_ms(prompts, 1)
            speeds = (round(prompt_speed), round(1e3 * len(prompts) / step))
            row(len(prompts), len(prompts[0]), *speeds, host, ratio)

    def sparse(self):
        titles = ("Draft", "Plain ms", "Round ms", "Host", "Breaks even", "Projected")
        header("Batch", "Context", *titles)
        for prompts, _ in self.cells():
            engine = self.drafting("a8+sparse")
            step, (whole, host) = (
                self.round_ms(self.engine, prompts)[0],
                self.round_ms(engine, prompts),
            )
            variant = engine.drafter.planner.choices.most_common(1)[0][0]
            row(
                len(prompts),
                len(prompts[0]),
                variant,
                step,
                whole,
                host,
                *self.verdict(whole / step),
            )

    def paper(self):
        main = self.engine.backend
        head, _ = random_backend(
            self.config | {"num_hidden_layers": 1, "layer_types": None}, **self.options
        )
        head.allocate_cache(main.cache.shape[1])
        head.cache.normal_()
        head.scratch.chosen = main.scratch.chosen

        def submit(segments, bits):
            head._chosen = main._chosen  # One list of stand-ins serves both back ends.
            queued = head.submit(segments, 16)
            main._chosen = head._chosen
            return queued

        shapes = head.program.matrices()
        weights = sum(
            rows * columns for name, (rows, columns) in shapes.items() if ".layers." in name
        )
        print(
            f"The EAGLE-shaped layer adds {2 * weights / 1e6:.0f} MB at 16 bits, and "
            f"{1 / main.program.layers:.1%} to the cache. QSpec's drafts add nothing."
        )
        ours = ("Plain ms", "a4 round ms", "Breaks even", "Projected")
        header("Batch", "Context", *ours, "EAGLE round ms", "Breaks even", "Matches a4 at")
        for prompts, _ in self.cells():
            eagle = self.drafting("a4")
            eagle.drafter.sources[0]._device = SimpleNamespace(submit=submit)
            engines = (self.engine, self.drafting("a4"), eagle)
            step, whole, theirs = (self.round_ms(engine, prompts)[0] for engine in engines)
            even, projected = self.verdict(whole / step)
            match = projected and acceptance_for(projected * theirs / step, self.arguments.drafts)
            cells = (step, whole, even, projected, theirs, self.verdict(theirs / step)[0], match)
            row(len(prompts), len(prompts[0]), *cells)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("table", choices=CELLS)
    parser.add_argument("configs", nargs="+", help="each model's config.json")
    parser.add_argument("--cells", help="batches by contexts, as in 1x512,32x1024")
    parser.add_argument("--drafts", type=int, default=3, help="in each round")
    parser.add_argument("--acceptance", type=float, help="from 0 to 1")
    parser.add_argument("--warm", type=int, default=8, help="rounds before the timed ones")
    parser.add_argument("--rounds", type=int, default=25)
    arguments = parser.parse_args()
    cells = (arguments.cells or CELLS[arguments.table]).split(",")
    arguments.cells = [numbers(cell.replace("x", ",")) for cell in cells]
    for path in arguments.configs:
        getattr(Bench(path, arguments), arguments.table)()


if __name__ == "__main__":
    main()
