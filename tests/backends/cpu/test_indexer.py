"""Attention over an indexer's choice, in every build."""

import numpy as np
import pytest
from helpers.kernels.programs import ATTENDED, INNER, LOGITS, QKV, Tensors, floats, program
from helpers.kernels.programs import reference as open_reference

from qspec_llm.core import ops
from qspec_llm.core.program import Cache
from qspec_llm.core.rows import Segment, pages_for

LENGTH, WIDTH, HEAD_DIM = 420, 64, 16
PAGES = np.random.default_rng(0).permutation(pages_for(LENGTH)).tolist()
SHAPES = [(11, 24, 4, 128), (16, 32, 2, 8), (19, 8, 16, 320), (15, 10, 1, 5)]
"""Each is the indexer's heads, their size, its block and its budget."""


def model(heads, dim, block, budget):
    """Token i has random queries, keys and values of its own, and its logits are what it sees."""
    random, rope = np.random.default_rng(heads), ops.Rope((1.0, 0.1, 0.01), 1.2)
    index = (heads + 1) * dim
    tensors = Tensors(
        qkv=floats(random.normal(size=(LENGTH, 2 * WIDTH))),
        index=floats(random.normal(size=(LENGTH, index))),
        head=floats(np.eye(LENGTH, WIDTH)),
        query=random.uniform(0.5, 2, dim).astype(np.float32),
        key=random.uniform(0.5, 2, dim).astype(np.float32),
    )
    indexer = ops.Indexer(1, INNER, heads, rope, "query", "key", block, budget)
    steps = [
        ops.Embed("qkv", QKV),
        ops.Embed("index", INNER),
        ops.StoreKV(0, QKV, 4, rope),
        ops.Attend(0, QKV, ATTENDED, 4, 4.0, indexer=indexer),
        ops.PickRows((ATTENDED,)),
        ops.Linear(("head",), (LENGTH,), ATTENDED, LOGITS),
    ]
    caches = Cache(2, HEAD_DIM), Cache(1, dim)
    return program(steps, (1, 2 * WIDTH, WIDTH, index, LENGTH), caches=caches), tensors


def rows(start, end, **options):
    return Segment(range(start, end), start, PAGES, end - start, **options)


def share_alike(found, expected):
    """Rounding may swap two blocks whose scores are all but equal, so a few rows may differ."""
    return np.mean(np.abs(found - expected).max(axis=1) < 2e-3)


@pytest.mark.parametrize("shape", SHAPES)
def test_it_matches_the_reference_with_or_without_a_view(native, shape):
    backends = (
        native(*model(*shape), len(PAGES)),
        open_reference(*model(*shape), len(PAGES), 1, "f4"),
    )
    assert share_alike(*(backend.logits([rows(0, 400)], 16) for backend in backends)) > 0.97
    blocks = np.tile(np.arange(1, 23, dtype=np.int32)[np.arange(22) % 9 > 0], (2, 2, 1))
    viewed = rows(400, LENGTH, blocks=blocks, tail=24)
    assert share_alike(*(backend.logits([viewed], 16) for backend in backends)) >= 0.9


@pytest.mark.parametrize("shape", SHAPES)
def test_a_row_has_the_same_bits_in_any_chunk_and_after_rejected_drafts(native, shape):
    whole = native(*model(*shape), len(PAGES), threads=1).logits([rows(0, LENGTH)], 16)
    backend, random, start = native(*model(*shape), len(PAGES) + 3, 3), np.random.default_rng(1), 0
    other = Segment(range(40), 0, range(len(PAGES), len(PAGES) + 3))
    while start < LENGTH:
        end = min(start + int(random.choice([1, 2, 3, 7, 45, 100])), LENGTH)
        drafts = random.integers(LENGTH, size=min(random.integers(9), LENGTH - end)).tolist()
        own = Segment([*range(start, end), *drafts], start, PAGES, end - start + len(drafts))
        assert np.array_equal(backend.logits([other, own], 16)[1:][: end - start], whole[start:end])
        start = end


def test_of_equal_scores_the_first_win(native):
    whole, tensors = model(*SHAPES[0])
    tensors["query"][:] = 0
    backends = (
        native(whole, tensors, len(PAGES)),
        open_reference(whole, tensors, len(PAGES), 1, "f4"),
    )
    assert share_alike(*(backend.logits([rows(0, 200)], 16) for backend in backends)) == 1


def test_a_pages_score_is_how_many_of_its_tokens_the_last_row_chose(native):
    scores = np.empty((2, 2, pages_for(302)), np.float32)
    native(*model(*SHAPES[0]), len(PAGES)).logits([rows(0, 302, scores=scores)], 16)
    assert scores[0].sum(axis=1).tolist() == [130, 130]
