import numpy as np
import pytest
from helpers.kernels.attention import PAGES, attention, part, sequences
from helpers.kernels.programs import reference
from helpers.support import relative_error

from qspec_llm.core.rows import Segment, pages_for

SHAPES = {
    "grouped": {"heads": 6, "kv_heads": 2, "dim": 64},
    "windowed, with norms": {"heads": 2, "kv_heads": 2, "dim": 80, "window": 37, "norms": True},
    "narrow, partly rotated": {"heads": 4, "kv_heads": 2, "dim": 8, "pairs": 3},
    "in bytes": {"heads": 6, "kv_heads": 2, "dim": 64, "bits": 8},
    "in bytes, padded": {"heads": 4, "kv_heads": 2, "dim": 40, "norms": True, "bits": 8},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_ragged_rows_and_page_edges_match_the_reference(native, shape):
    model = attention(**SHAPES[shape])
    backend, expected = native(*model, PAGES), reference(*model, PAGES)
    a, b, c = sequences(290, 49, 17)
    for segments in (
        [part(a, 0, 250), part(b, 0, 15), part(c, 0, 1)],
        [part(c, 1, 16), part(a, 250, 259), part(b, 15, 48)],
        [part(a, 259, 290), part(b, 48, 49), part(c, 16, 17)],
    ):
        actual, wanted = backend.logits(segments, 16), expected.logits(segments, 16)
        assert max(map(relative_error, actual, wanted)) < 1e-3


@pytest.mark.parametrize("shape", SHAPES)
def test_prefill_verify_and_decode_give_the_same_bits(native, shape):
    model = attention(**SHAPES[shape])
    (sequence,) = sequences(530)
    whole = native(*model, PAGES, threads=1).logits([part(sequence, 0, 530)], 16)
    backend, start = native(*model, PAGES, threads=3), 0
    for end in (1, 15, 17, 254, 255, 256, 257, 262, 509, 518, 519, 530):
        scores = np.empty((2, 2, pages_for(end)), np.float32) if end % 2 else None
        rows = backend.logits([part(sequence, start, end, scores=scores)], 16)
        assert np.array_equal(rows, whole[start:end])
        start = end


@pytest.mark.parametrize("shape", SHAPES)
def test_page_scores_and_sparse_views_match_the_reference(native, shape):
    model = attention(**SHAPES[shape])
    (sequence,) = sequences(405)
    random = np.random.default_rng(1)
    blocks = np.sort([[random.permutation(22)[:17] for _ in range(2)] for _ in range(2)])
    outcomes = []
    for backend in (native(*model, PAGES), reference(*model, PAGES)):
        first, second = np.zeros((2, 2, 2, 25), np.float32)
        backend.logits([part(sequence, 0, 395, scores=first)], 16)
        backend.logits([part(sequence, 395, 398, scores=second)], 16)
        view = part(sequence, 398, 405, blocks=blocks.astype(np.int32), tail=23)
        sparse, dense = backend.logits([view], 16), backend.logits([part(sequence, 398, 405)], 16)
        outcomes.append((first, second, sparse))
        assert relative_error(sparse, dense) > 0.01
    assert max(map(relative_error, *outcomes)) < 1e-3


def test_keys_and_values_past_the_range_of_the_cache_saturate(native):
    model, tensors = attention(**SHAPES["grouped"])
    tensors["x"].runs[0].codes[3, -64:] = 1e6
    segments = [Segment([1, 2, 3, 4], 0, [5], 4)]
    actual, wanted = (
        b.logits(segments, 16) for b in (native(model, tensors), reference(model, tensors))
    )
    assert np.isfinite(actual).all()
    assert max(map(relative_error, actual, wanted)) < 1e-3


@pytest.mark.parametrize("bits", [16, 8])
def test_the_largest_codes_give_many_queries_the_bits_of_one(native, bits):
    # On AMD, many queries add a key to a query, and a value to a weight, in 16 bits. Every head
    # here is one channel alone, so that codes and weights are as large as they can be.
    model, tensors = attention(2, 1, 32, pairs=1, bits=bits)
    x, random = tensors["x"].runs[0].codes, np.random.default_rng(0)
    heads = np.eye(32)[random.integers(2, 6, (len(x), 4))] * random.choice([-9, 9], (len(x), 4, 1))
    heads[:, 3] = random.choice([-1, 1], (len(x), 32))
    heads[0, 0], heads[0, 2] = np.eye(32)[[8, 8]] * 9
    x[:] = heads.reshape(x.shape)
    tokens, pages = sequences(300)[0]
    sequence = [0 if i in (0, 290) else max(token, 1) for i, token in enumerate(tokens)], pages
    backend = native(model, tensors, PAGES)
    whole = backend.logits([part(sequence, 0, 300)], 16)
    alone = [backend.logits([part(sequence, i, i + 1)], 16)[0] for i in range(260, 300)]
    assert np.array_equal(alone, whole[260:])
