"""How far W4A4 agrees with W4A16, on greedy answers to GSM8K. Prints tables and draws a plot.

    python benchmarks/acceptance.py DATA MODEL [OTHER CHECKPOINTS OF IT] --plot acceptance.png

The first table sets both passes' choices beside W4A16's confidence, each pass reading its own
cache. The second gives the drafts kept against k, for each checkpoint, and for the first also
without KV overwrite. Nothing is timed.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import workloads
from matplotlib.figure import Figure
from tables import header, row

from qspec_llm import SamplingParams
from qspec_llm.api.loading import load_model
from qspec_llm.core.options import EngineOptions
from qspec_llm.core.rows import Segment, pages_for
from qspec_llm.engine.loop import Engine

EDGES = (0, 0.2, 0.4, 0.6, 0.8, 1)
LENGTHS = range(1, 8)
CACHE_TOKENS = 16384


def load(model):
    return Engine.load(model, EngineOptions(draft="off", kv_cache_tokens=CACHE_TOKENS))


class OwnCache:
    """A copy of the model that drafts at A4, from a cache that no verify pass corrects."""

    def __init__(self, backend):
        self._backend = backend

    def __getattr__(self, name):
        return getattr(self._backend, name)

    def run(self, segments, bits):
        is_prompt = not segments[0].outputs
        return self._backend.run(segments, 16 if is_prompt else 4)


def answer(engine, prompts, tokens):
    params = SamplingParams(max_tokens=tokens, temperature=0)
    results = [engine.add(prompt, params) for prompt in prompts]
    while engine.busy:
        engine.step()
    return [result.outputs[0].token_ids for result in results]


def confidences(engine, prompts, answers):
    """[positions, 3]: W4A16's and W4A4's top probability, and whether they chose alike."""
    found = []
    for prompt, tokens in zip(prompts, answers, strict=True):
        text = prompt + tokens[:-1]
        segment = Segment(text, 0, list(range(pages_for(len(text)))), len(tokens), logprobs=0)
        exact, cheap = (engine.backend.run([segment], bits).choices for bits in (16, 4))
        pairs = zip(exact, cheap, strict=True)
        found += [(np.exp(a.logprob), np.exp(b.logprob), a.token == b.token) for a, b in pairs]
    return np.array(found)


def print_agreement(found):
    header("W4A16's top probability", "Positions", "W4A4 agrees", "W4A4's mean top probability")
    bins = np.digitize(found[:, 0], EDGES[1:-1])
    parts = {f"{EDGES[i]} to {EDGES[i + 1]}": found[bins == i] for i in np.unique(bins)}
    for label, part in {**parts, "All": found}.items():
        row(label, f"{len(part):,}", f"{part[:, 2].mean():.1%}", f"{part[:, 1].mean():.2f}")


def kept(engines, prompts, expected, tokens):
    """Each engine's share of drafts kept, and its tokens a round."""
    for engine in engines:
        assert answer(engine, prompts, tokens) == expected
        stats = engine.stats()
        yield stats.accepted / stats.drafted, 1 + stats.accepted / stats.drafted_verifications


def plot(path, found, curves):
    figure = Figure(figsize=(8.4, 3.5), layout="constrained")
    left, right = figure.subplots(1, 2)
    for same, label, colour in ((1, "Same token", "C0"), (0, "Another token", "C3")):
        points = found[found[:, 2] == same]
        left.scatter(*points[:, :2].T, s=5, c=colour, alpha=0.3 if same else 0.9, label=label)
    left.set(xlabel="W4A16's top probability", ylabel="W4A4's top probability")
    for label, curve in curves.items():
        right.plot(LENGTHS, [100 * share for share, _ in curve], "o-", label=label)
    right.set(xlabel="Drafts a round (k)", ylabel="Drafts kept, %")
    for panel in (left, right):
        panel.legend(fontsize=8, frameon=False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path, help="the folder of evaluation sets")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--prompts", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=128, help="in each answer, at most")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()

    texts = workloads.short_prompts(options.data, "gsm8k", "report")[: options.prompts]
    curves, found = {}, None
    for model in map(load_model, options.models):
        engine, method = load(model), model.quantization["method"]
        prompts = [workloads.chat(engine.tokenizer, text) for text in texts]
        work = prompts, answer(engine, prompts, options.tokens), options.tokens
        twins = (engine.twin(draft="a4", spec_tokens=k) for k in LENGTHS)
        curves[method] = list(kept(twins, *work))
        if found is None:
            print_agreement(found := confidences(engine, *work[:2]))
            named = replace(engine.options, draft_model=model.name)
            both = Engine(engine.backend, named, engine.tokenizer, OwnCache(load(model).backend))
            apart = (both.twin(draft="model", spec_tokens=k) for k in LENGTHS)
            curves[f"{method}, no KV overwrite"] = list(kept(apart, *work))
    header("Drafts kept (tokens a round)", *(f"k = {k}" for k in LENGTHS))
    for label, curve in curves.items():
        row(label, *(f"{share:.1%} ({tokens:.2f})" for share, tokens in curve))
    if options.plot:
        plot(options.plot, found, curves)


if __name__ == "__main__":
    main()
