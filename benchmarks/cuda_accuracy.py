"""How far a real model's logits on CUDA are from the reference's, and whether a row is exact.

The CPU back end's distance is printed beside it. The last row is then run alone, over the cache
that the first pass left, and must have the same bits.
"""

import argparse

import numpy as np
from cuda_setup import header, numbers, row

from qspec_llm.api.loading import load_model
from qspec_llm.backends import open_backend
from qspec_llm.core.rows import Segment, pages_for
from qspec_llm.models import build_program
from qspec_llm.quantize.pipeline import builtin_text
from qspec_llm.text.tokenizer import Tokenizer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=300)
    parser.add_argument("--bits", type=numbers, default=[16, 8, 4])
    arguments = parser.parse_args()
    model = load_model(arguments.model)
    program = build_program(model.config)
    tokens = Tokenizer(model.text, 2**20).encode(builtin_text())[: arguments.tokens]
    pages = range(pages_for(len(tokens)))
    backends = [open_backend(d, program, model.weights, None) for d in ("cuda", "cpu", "reference")]
    for backend in backends:
        backend.allocate_cache(len(pages))

    print(f"{arguments.model}, {len(tokens)} tokens, on {backends[0].name}")
    header("Width", "Worst row's relative error", "The CPU's", "Same best token", "Last row exact")
    for bits in arguments.bits:
        whole = [Segment(tokens, 0, pages, len(tokens))]
        ours, cpu, wanted = (backend.logits(whole, bits) for backend in backends)
        sizes = np.linalg.norm(wanted, axis=1)
        errors = [float((np.linalg.norm(x - wanted, axis=1) / sizes).max()) for x in (ours, cpu)]
        same = f"{(ours.argmax(1) == wanted.argmax(1)).sum()} of {len(tokens)}"
        alone = backends[0].logits([Segment(tokens[-1:], len(tokens) - 1, pages)], bits)
        row(f"A{bits}", *errors, same, "yes" if np.array_equal(alone[0], ours[-1]) else "NO")


if __name__ == "__main__":
    main()
