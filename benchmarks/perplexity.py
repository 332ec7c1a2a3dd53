"""Perplexity of checkpoints, and their KL divergence from the first model named.

    python benchmarks/perplexity.py wikitext2/test.txt.gz ORIGINAL CHECKPOINT...

Each model runs as it is stored, so an unquantized one gives the 16-bit figure. The text is cut
into windows of 512 tokens and the second half of each is scored, as `llama-perplexity -c 512` does.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np

from qspec_llm.api.loading import open_model
from qspec_llm.core.options import EngineOptions
from qspec_llm.core.rows import Segment, pages_for
from qspec_llm.engine.loop import Engine
from qspec_llm.text.tokenizer import Tokenizer

WINDOW = 512
SCORED = WINDOW // 2 - 1


def log_probabilities(engine: Engine, window: list[int]) -> np.ndarray:
    """[SCORED, vocab]: the predictions of the window's last tokens."""
    segment = Segment(window[:-1], 0, list(range(pages_for(WINDOW))), SCORED)
    logits = engine.backend.logits([segment], 16)
    logits = logits - logits.max(axis=1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def folder_bytes(model: str) -> str:
    folder = Path(model)
    return f"{sum(p.stat().st_size for p in folder.iterdir()):,}" if folder.is_dir() else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="plain or gzipped UTF-8 text")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--skip", type=int, default=0, help="windows to pass over first")
    args = parser.parse_args()

    data = args.text.read_bytes()
    text = (gzip.decompress(data) if args.text.suffix == ".gz" else data).decode()
    options = EngineOptions(draft="off", kv_cache_tokens=WINDOW)
    engines = [Engine.load(open_model(model), options) for model in args.models]
    tokenizer = Tokenizer(engines[0].tokenizer.assets)  # Without the limit on a prompt's length.
    ids, opening = tokenizer.encode(text), tokenizer.encode("")[:1]
    if len(ids) < (args.skip + args.windows) * WINDOW:
        parser.error(f"the text has only {len(ids) // WINDOW} windows")

    losses, divergences = np.zeros((2, len(engines), args.windows))
    for index in range(args.windows):
        window = opening + ids[(args.skip + index) * WINDOW :][len(opening) : WINDOW]
        for row, engine in enumerate(engines):
            found = log_probabilities(engine, window)
            if row == 0:
                reference, mass = found, np.exp(found)
            losses[row, index] = -found[np.arange(SCORED), window[-SCORED:]].mean()
            divergences[row, index] = np.einsum("ij,ij->i", mass, reference - found).mean()

    print("| Model | Bytes | Perplexity | KL from the first |\n| --- | --- | --- | --- |")
    for model, loss, kl in zip(args.models, losses, divergences, strict=True):
        print(f"| {model} | {folder_bytes(model)} | {np.exp(loss.mean()):.2f} | {kl.mean():.4f} |")


if __name__ == "__main__":
    main()
