"""Runs the model's last layer on the device and on the CPU, before the device is trusted.

The layer keeps its own weights and shapes, so the kernels that are checked are the ones that will
serve. A small random embedding and head stand in for the model's.
"""

import copy
from dataclasses import replace

import numpy as np

from qspec_llm.backends.cpu import CpuBackend
from qspec_llm.backends.cuda.backend import CudaBackend
from qspec_llm.backends.cuda.device import Device
from qspec_llm.backends.cuda.driver import CudaError
from qspec_llm.backends.reference_sampling import choose_rows
from qspec_llm.checkpoint.random_weights import RandomWeights
from qspec_llm.core.matrix import Floats, Matrix, Weights
from qspec_llm.core.ops import Attend, Embed, Linear, StoreKV
from qspec_llm.core.options import EngineOptions
from qspec_llm.core.program import Program
from qspec_llm.core.rows import Sampling, Segment, pages_for

VOCAB = 272
LENGTH, COMPARED = 264, 16
"""The compared rows lie on both sides of the end of attention's first span."""
ROW_COUNTS = {4: (1, 32), 8: (1, 32), 16: (1, 16, 32, 64, 128)}
"""At the verifier's usual width, which goes last, one for each tile of a product."""
TOLERANCE = 0.01
"""Of a row's relative error at A16."""
SAMPLING = Sampling(0.9, 40, 0.9, 0.01, 0x9E3779B97F4A7C15, 0.5, 0.5, 1.2, 100, ((3, 2.0),))


class LastLayer:
    def __init__(self, program: Program, weights: Weights) -> None:
        ops = program.ops
        store = max(index for index, op in enumerate(ops) if isinstance(op, StoreKV))
        embed, head = ops[0], ops[-1]
        assert isinstance(embed, Embed) and isinstance(head, Linear)
        layer = [
            replace(op, cache=0) if isinstance(op, StoreKV | Attend) else op
            for op in ops[store - 1 : -1]
        ]
        ends = replace(head, weights=(embed.weights,), outputs=(VOCAB,), biases=())
        widths = (*program.widths[:-1], VOCAB)
        self.program = replace(
            program, ops=(embed, *layer, ends), widths=widths, layers=1, caches=program.caches[-1:]
        )
        self._embedding, self._weights = embed.weights, weights

    def matrix(self, name: str, shape: tuple[int, int]) -> Matrix:
        source = RandomWeights(VOCAB) if name == self._embedding else self._weights
        return source.matrix(name, shape)

    def vector(self, name: str, length: int) -> Floats:
        return self._weights.vector(name, length)


def _distance(actual: Floats, wanted: Floats) -> float:
    sizes = np.maximum(np.linalg.norm(wanted, axis=-1), 1e-30)
    return float((np.linalg.norm(actual - wanted, axis=-1) / sizes).max())


def self_check(device: Device, program: Program, weights: Weights, threads: int | None) -> None:
    layer = LastLayer(program, weights)
    options = EngineOptions(max_model_len=LENGTH, gpu_memory_utilization=1.0)
    ours = CudaBackend(device, layer.program, layer, options)
    theirs = CpuBackend(layer.program, layer, threads)
    random = np.random.default_rng(0)
    tokens = random.integers(VOCAB, size=LENGTH).tolist()
    pages = random.permutation(pages_for(LENGTH)).tolist()
    ours.allocate_cache(len(pages))
    theirs.allocate_cache(len(pages))

    def rows(start: int) -> Segment:
        return Segment(tokens[start:], start, pages, LENGTH - start)

    def require(condition: object, failure: str) -> None:
        if not condition:
            raise CudaError(f"the self-check on {device.card.name} failed: {failure}")

    def compare(what: str, actual: Floats, wanted: Floats, limit: float = TOLERANCE) -> None:
        error = _distance(actual, wanted)
        require(error <= limit, f"{what} differ from the CPU's by {error:.2g}, above {limit:.2g}")

    last = [replace(rows(0), outputs=COMPARED)]
    widest = theirs.logits(last, 16)
    for bits, counts in ROW_COUNTS.items():
        whole = ours.logits([rows(0)], bits)
        wanted = theirs.logits(last, bits)
        # A last bit in attention can flip narrow codes, so two sound back ends differ by up to
        # the rounding of each.
        limit = TOLERANCE + 2 * _distance(wanted, widest)
        compare(f"A{bits} logits", whole[-COMPARED:], wanted, limit)
        if bits == 4 and device.int4:
            without = copy.copy(device)
            without.int4 = False
            other = CudaBackend(without, layer.program, layer, options)
            other.allocate_cache(len(pages))
            same = np.array_equal(other.logits(last, 4), whole[-COMPARED:])
            require(same, "the INT4 kernel's sums are not the 8-bit kernel's")
        for count in counts:
            same = np.array_equal(ours.logits([rows(LENGTH - count)], bits), whole[-count:])
            require(same, f"A{bits} rows change when {count} are run in place of {LENGTH}")

    shape = (*program.page_lists, len(pages))
    verify = replace(rows(LENGTH - 8), sampling=SAMPLING, history=tokens, logprobs=2)
    scores, their_scores = np.empty((2, *shape), np.float32)
    kept = ours.keep_scores(len(pages))
    ours.run([replace(verify, scores=kept)], 16)
    choices = ours.run([replace(verify, scores=scores)], 16).choices
    theirs.logits([replace(verify, scores=their_scores)], 16)
    compare("page scores", scores, their_scores)
    for choice, expected in zip(choices, choose_rows(verify, whole[-8:]), strict=True):
        agrees = choice.token == expected.token and abs(choice.logprob - expected.logprob) < 1e-3
        require(agrees or expected.margin < 1e-3, f"the sampler gave {choice}, not {expected}")

    draft = replace(rows(LENGTH - 1), tail=12)
    ranks = np.concatenate([np.full((*shape[:2], 1), np.inf), scores[..., 1:12]], axis=-1)
    blocks = np.sort(np.argsort(-ranks, kind="stable")[..., :4]).astype(np.int32)
    sparse = ours.logits([replace(draft, blocks=ours.best_pages(kept, 4))], 16)
    compare("a sparse draft's logits", sparse, theirs.logits([replace(draft, blocks=blocks)], 16))
