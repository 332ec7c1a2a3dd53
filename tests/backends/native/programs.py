"""Small programs that expose one op at a time: rows come in as an embedding, out as logits."""

import numpy as np

from qspec_llm.backends.reference import ReferenceBackend
from qspec_llm.backends.reference_positions import new_pool
from qspec_llm.core.matrix import Matrix, Run
from qspec_llm.core.ops import Buffer, Embed, Linear, PickRows
from qspec_llm.core.program import Cache, Program

HIDDEN, QKV, ATTENDED, INNER, LOGITS = Buffer


class Tensors(dict):
    def matrix(self, name, shape):
        assert self[name].shape == shape
        return self[name]

    def vector(self, name, length):
        assert self[name].shape == (length,)
        return self[name]


def floats(values):
    return Matrix((Run(16, np.asarray(values, np.float32)),))


def program(ops, widths, **changes):
    plain = {"layers": 1, "caches": (Cache(1, 16),), "eps": 1e-5, "max_positions": 4096}
    return Program(ops=tuple(ops), widths=tuple(widths), **plain | changes)


def identity_model(rows):
    """Token i gets row i as its logits."""
    vocab = len(rows)
    width = -(-vocab // 32) * 32
    tensors = Tensors(
        rows=floats(np.eye(vocab, width)), head=floats(np.pad(rows.T, ((0, 0), (0, width - vocab))))
    )
    ops = [Embed("rows", HIDDEN), PickRows((HIDDEN,)), Linear(("head",), (vocab,), HIDDEN, LOGITS)]
    return program(ops, (width, 1, 1, 1, vocab)), tensors


def random_run(random, outputs, columns, bits, group=64, scale_type=np.float16, offsets=False):
    codes = random.integers(256, size=(outputs, columns * bits // 8), dtype=np.uint8)
    scales, shifts = random.normal(0, 2.0**-bits, (2, outputs, columns // group)).astype(scale_type)
    return Run(bits, codes, scales, shifts if offsets else None)


def reference(program, tensors, pages=8, states=1):
    backend = ReferenceBackend(program, tensors)
    backend.allocate_cache(pages, states=states)
    for index, cache in enumerate(program.caches):
        backend.memory.pools[index] = np.full_like(new_pool(cache, pages), np.nan)
    return backend
