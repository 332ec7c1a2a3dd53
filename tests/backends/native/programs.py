"""Small programs that expose one op at a time: rows come in as an embedding, out as logits."""

from dataclasses import replace

import numpy as np

from qspec_llm.backends.reference import ReferenceBackend
from qspec_llm.core.matrix import Matrix, Run
from qspec_llm.core.program import Buffer, Embed, Linear, PickRows, Program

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
    plain = Program(tuple(ops), tuple(widths), 1, 1, 1, 16, 1e-5, (1.0,), 1.0, 4096)
    return replace(plain, **changes)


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


def reference(program, tensors, pages=8):
    backend = ReferenceBackend(program, tensors)
    backend.allocate_cache(pages)
    backend.cache.fill(np.nan)
    return backend
