"""Milliseconds for decode attention in all layers, beside FlashAttention through PyTorch.

Both read the same random cache: QSpec through scattered pages, the peer as plain tensors and with
no causal mask. "Scored" also gives the page scores that a sparse draft needs.
"""

import argparse
import functools
import itertools
import random

import torch
from cuda_setup import graph_ms, header, numbers, random_backend, row
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from qspec_llm.api.loading import read_config
from qspec_llm.backends.cuda import parts, tiles
from qspec_llm.backends.cuda.stages import Stage
from qspec_llm.core.rows import Segment, pages_for
from qspec_llm.models import build_program

KERNELS = ("attend", "merge", "score_pages")


def ours(backend, batch, context, rows, scored):
    """Runs one pass to fill the tables and queries, and returns its attention launches."""
    count, generator = pages_for(context), random.Random(0)
    pages = generator.sample(range(batch * count), batch * count)
    segments = [
        Segment(
            generator.choices(range(backend.program.vocab), k=rows),
            context - rows,
            pages[first : first + count],
            scores=backend.keep_scores(count) if scored else None,
        )
        for first in range(0, len(pages), count)
    ]
    if len(parts.cut(segments, backend.limits)) > 1:
        raise SystemExit(f"{batch} x {rows} rows at {context} tokens do not fit one part")
    backend.run(segments, 16)
    stage = Stage("body", tiles.bucket(batch * rows), 16, scores=scored)
    return [each for each in backend.stages.launches(stage) if each.kernel.__name__ in KERNELS]


def flash(backend, batch, context, rows):
    p, calls = backend.program, []
    queries = torch.randn(batch, p.heads, rows, p.head_dim, device=backend.device.place).half()
    for layer in backend.cache:
        size = batch * context * p.kv_bytes_per_token // p.layers // 2
        keys, values = layer.flatten()[:size].view(2, batch, p.kv_heads, context, p.head_dim)
        attend = scaled_dot_product_attention
        calls.append(functools.partial(attend, queries, keys, values, enable_gqa=True))
    return calls


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", help="a model's config.json")
    parser.add_argument("--batch", type=numbers, default=[1, 32])
    parser.add_argument("--context", type=numbers, default=[1024, 4096, 8192])
    parser.add_argument("--rows", type=numbers, default=[1, 8])
    parser.add_argument("--repeats", type=int, default=25)
    arguments = parser.parse_args()
    config = read_config(arguments.config)
    # The heads keep their shape, and the linear layers shrink to nothing.
    narrow = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 101}
    config |= narrow | {"head_dim": build_program(config).caches[0].head_dim}
    backend, _ = random_backend(config, max_model_len=max(arguments.context))
    backend.allocate_cache(max(arguments.batch) * pages_for(max(arguments.context)))
    for layer in backend.cache:
        layer.normal_()

    print(f"{arguments.config} on {backend.name}")
    header("Batch", "Context", "Rows", "QSpec", "Scored", "FlashAttention", "Ratio")
    for cell in itertools.product(arguments.batch, arguments.context, arguments.rows):
        device, repeats = backend.device, arguments.repeats
        plain, scored = (graph_ms(device, ours(backend, *cell, s), repeats) for s in (False, True))
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            peer = graph_ms(device, flash(backend, *cell), repeats)
        row(*cell, plain, scored, peer, plain / peer)


if __name__ == "__main__":
    main()
