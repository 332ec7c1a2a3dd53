"""The output head in two stages chooses the whole head's token, and the same one on every path."""

from dataclasses import replace

import numpy as np
import pytest
from helpers.kernels.programs import HIDDEN, LOGITS, Tensors, floats, program, reference
from helpers.kernels.segments import random_segment

from qspec_llm.backends.cpu.backend import CpuBackend
from qspec_llm.core.matrix import Matrix, Run
from qspec_llm.core.ops import Embed, Linear, PickRows, SoftCap
from qspec_llm.core.rounding import round_to_nearest
from qspec_llm.core.rows import GREEDY, SHORTLIST_BLOCK, Sampling, Segment

VOCAB, WIDTH, INPUTS = 4099, 128, 64
SAMPLINGS = (GREEDY, Sampling(1.0, stream=3), Sampling(0.7, top_k=3, top_p=0.9, stream=4))


def model(head, rows=None, cap=None):
    """Token i gives the head row i. With no rows, the embedding is the head itself."""
    tensors = Tensors(head=Matrix((head,)), norm=np.linspace(0.5, 2, WIDTH, dtype=np.float32))
    if rows is not None:
        tensors["rows"] = floats(np.resize(rows, (VOCAB, WIDTH)))
    ops = [
        Embed("head" if rows is None else "rows", HIDDEN),
        PickRows((HIDDEN,)),
        Linear(("head",), (VOCAB,), HIDDEN, LOGITS, norm="norm" if rows is None else None),
        *([SoftCap(LOGITS, cap)] if cap else []),
    ]
    return program(ops, (WIDTH, 1, 1, 1, VOCAB)), tensors


def trained_head(random):
    sizes = random.uniform(0.1, 0.3, (VOCAB, 1))
    return round_to_nearest(sizes * random.normal(size=(VOCAB, WIDTH)), 8, 64)


def tokens(backend, segments, bits=16, **changes):
    """Runs each segment alone, so that its own settings decide which stage comes first."""
    runs = (backend.run([replace(segment, **changes)], bits) for segment in segments)
    return [choice.token for result in runs for choice in result.choices]


def with_every_option(random):
    segment = random_segment(random)
    top_k = min(segment.sampling.top_k, int(random.choice([2, 7, 300])))
    sampling = replace(segment.sampling, top_k=top_k, id_limit=VOCAB - int(random.integers(70)))
    masks = random.integers(-(2**31), 2**31, (1, -(-VOCAB // 32)), dtype=np.int32)
    masks = None if segment.masks is None else masks
    return replace(segment, outputs=1, targets=(), sampling=sampling, masks=masks, logprobs=-1)


@pytest.mark.parametrize("kind", ["plain", "tied", "capped", "zero points"])
def test_every_option_gives_the_whole_heads_token(native, kind):
    random = np.random.default_rng(0)
    head = trained_head(random)
    if kind == "zero points":
        head = replace(head, zero_points=head.scales * np.float16(40))
    rows = None if kind == "tied" else random.normal(size=(INPUTS, WIDTH))
    built = model(head, rows, cap=6.0 if kind == "capped" else None)
    backend, segments = native(*built), [with_every_option(random) for _ in range(40)]
    expected = [choice.token for choice in reference(*built).run(segments, 16).choices]
    assert tokens(backend, segments) == expected
    for size in (3, len(segments)):
        batches = (segments[first : first + size] for first in range(0, len(segments), size))
        assert [c.token for batch in batches for c in backend.run(batch, 16).choices] == expected


def hidden_winner(random):
    """Token 77 wins row 0 by its low bits alone, far beyond the deviations that a bound allows."""
    row = random.choice([-1.0, 1.0], WIDTH)
    codes = random.integers(120, 136, (VOCAB, WIDTH), dtype=np.uint8)
    codes[77] = np.where(row > 0, 143, 128)
    codes[2000] = np.where(row > 0, 144, 143)
    codes[2000, np.flatnonzero(row < 0)[:50]] = 132
    return Run(8, codes, np.full((VOCAB, 1), 2**-5, np.float16)), row[None]


@pytest.mark.parametrize("bits", [16, 8])
def test_a_logit_past_its_bound_is_cut_alike_on_every_path(native, bits):
    built = model(*hidden_winner(np.random.default_rng(1)))
    backend = native(*built, pages=40)
    segments = [Segment([0], 0, [i], 1, replace(SAMPLINGS[i % 3], stream=i)) for i in range(40)]
    alone = tokens(backend, segments, bits)
    assert alone[0] == 2000
    assert tokens(backend, segments, bits, logprobs=2) == alone
    assert [choice.token for choice in backend.run(segments, bits).choices] == alone

    (choice,) = backend.run([replace(segments[0], logprobs=2)], bits).choices
    (whole,) = reference(*built).run([replace(segments[0], logprobs=2)], bits).choices
    assert (whole.token, choice.rank) == (77, 2)
    assert dict(choice.top) == pytest.approx(dict(whole.top), abs=1e-4)


@pytest.mark.parametrize("levels", [(-1, 1), (-1, 0, 1)])
def test_a_head_that_was_trained_in_few_bits_gives_the_whole_heads_token(native, levels):
    """Its low bits follow its weights, so every likely token would be above its bound."""
    random = np.random.default_rng(6)
    weights = random.choice(levels, (VOCAB, WIDTH)) * random.uniform(0.1, 0.12, (VOCAB, 1))
    rivals = weights[random.integers(VOCAB, size=(INPUTS, 2))]
    built = model(round_to_nearest(weights, 8, 64), 12 * rivals.sum(axis=1))
    pairs = [(i, replace(each, stream=i)) for i in range(INPUTS) for each in SAMPLINGS]
    segments = [Segment([i], 0, [0], 1, each) for i, each in pairs]
    expected = [choice.token for choice in reference(*built).run(segments, 16).choices]
    assert tokens(native(*built), segments) == expected


def test_a_draft_nearly_always_has_the_whole_heads_token_and_margin(native):
    random = np.random.default_rng(2)
    built = model(trained_head(random), random.normal(size=(INPUTS, WIDTH)))
    backend, segments = native(*built), [Segment([i], 0, [0], drafting=True) for i in range(INPUTS)]
    drafts = [backend.run([segment], 16).choices[0] for segment in segments]
    pairs = zip(drafts, reference(*built).run(segments, 16).choices, strict=True)
    assert np.mean([a.token == b.token and abs(a.margin - b.margin) < 1e-3 for a, b in pairs]) > 0.9


def test_a_bound_follows_the_span_that_holds_the_large_inputs(native):
    """Only the last span has large weights and inputs, so another's scale would cut the winner."""
    random, sizes = np.random.default_rng(6), np.repeat([0.01, 0.01, 1], 192)
    head = round_to_nearest(sizes * random.normal(size=(VOCAB, len(sizes))), 8, 192)
    tensors = Tensors(head=Matrix((head,)), rows=floats(head.dequantize()[::-1] + sizes))
    ops = [Embed("rows", HIDDEN), PickRows((HIDDEN,)), Linear(("head",), (VOCAB,), HIDDEN, LOGITS)]
    backend = native(program(ops, (len(sizes), 1, 1, 1, VOCAB)), tensors)
    segments = [Segment([0], 0, [0], 1, Sampling(20.0, top_k=4, stream=i)) for i in range(40)]
    whole = reference(backend.program, tensors).run(segments, 16).choices
    assert tokens(backend, segments) == [choice.token for choice in whole]


def test_a_draft_head_borrows_both_stages_and_keeps_to_its_shortlist():
    built = model(trained_head(np.random.default_rng(5)))
    lender = CpuBackend(*built, threads=2)
    borrower = CpuBackend(built[0], Tensors(norm=built[1]["norm"]), threads=2, lender=lender)
    for backend in (lender, borrower):
        backend.allocate_cache(1)
    assert (lender.skipped_bytes > 0, lender.second_plane_bytes) == (True, 0)
    listed = np.array([100, 3], np.int32)
    ids = (listed[:, None] * SHORTLIST_BLOCK + np.arange(SHORTLIST_BLOCK)).ravel()
    segments = [Segment([token], 0, [0]) for token in range(20)]
    expected = ids[lender.logits(segments, 16)[:, ids].argmax(axis=1)].tolist()
    assert tokens(borrower, segments, shortlist=listed, drafting=True) == expected


@pytest.mark.parametrize("fault", ["infinite scale", "NaN scale", "NaN input", "overflow", "ties"])
def test_odd_values_give_the_whole_heads_result(native, fault):
    random = np.random.default_rng(3)
    head, rows = trained_head(random), random.normal(size=(8, WIDTH))
    if fault == "ties":
        head = head.take_rows(np.arange(VOCAB) % 500)
    elif fault.endswith("scale"):
        head.scales[[9, 3000], 0] = np.nan if fault == "NaN scale" else np.inf
    else:
        rows[::2, 5] = np.nan if fault == "NaN input" else 3e38
    staged, tensors = model(head, rows)
    # An input scale of 1 changes no logit, and keeps the head in one stage.
    whole = Tensors(tensors, head=Matrix((head,), input_scale=np.ones(WIDTH, np.float32)))
    segments = [Segment([i], 0, [0], 1, each) for i in range(8) for each in SAMPLINGS]
    assert tokens(native(staged, tensors), segments) == tokens(native(staged, whole), segments)


def test_a_mask_of_one_token_and_a_bias_of_100_reach_past_the_cut(native):
    random = np.random.default_rng(4)
    backend = native(*model(trained_head(random), random.normal(size=(1, WIDTH))))
    order = np.argsort(backend.logits([Segment([0], 0, [0])], 16)[0]).tolist()
    mask = np.packbits(np.arange(-(-VOCAB // 32) * 32) == order[0], bitorder="little")
    for sampling in SAMPLINGS:
        masked = Segment([0], 0, [0], 1, sampling, masks=mask.view(np.int32)[None])
        raised = Segment([0], 0, [0], 1, replace(sampling, logit_bias=((order[0], 100.0),)))
        assert tokens(backend, [masked, raised]) == [order[0]] * 2
    lowered = Sampling(logit_bias=tuple((token, -100.0) for token in order[-300:]))
    assert tokens(backend, [Segment([0], 0, [0], 1, lowered)]) == [order[-301]]
