"""Experts, the delta net and Gemma's ops, in every build, on small models that use them all."""

from dataclasses import replace

import numpy as np
import pytest
from helpers.kernels.families import MODELS, TOKENS, model, rows
from helpers.kernels.programs import reference
from helpers.kernels.states import assert_states_forget_and_are_restored
from helpers.support import relative_error

from qspec_llm.core.rows import SHORTLIST_BLOCK


@pytest.fixture
def opened(native):
    return lambda name, threads=2: native(*model(name), pages=10, threads=threads, states=4)


@pytest.mark.parametrize("name", MODELS)
def test_logits_and_hidden_states_match_the_reference(opened, name, request):
    limit = 1e-2 if "cuda" in request.node.name else 2e-3  # Its cache holds 16-bit floats.
    segments = [rows(0, 45, outputs=3), rows(0, 7, 1, outputs=0, output_hidden_states=True)]
    backends = opened(name), reference(*model(name), pages=10, states=4, cache_type=np.float32)
    assert relative_error(*(backend.logits(segments, 16) for backend in backends)) < limit
    actual, wanted = (backend.run(segments, 16).hidden_states for backend in backends)
    assert relative_error(actual[0], wanted[0]) < limit


@pytest.mark.parametrize("bits", [16, 4])
@pytest.mark.parametrize("name", MODELS)
def test_a_row_has_the_same_bits_in_any_chunk_and_company(opened, name, bits):
    whole = opened(name, threads=1).logits([rows(0, 80)], bits)
    backend, start = opened(name, threads=3), 0
    for end in (1, 3, 38, 39, 47, 80):
        other = rows(start, end, 1, TOKENS[::-1], outputs=1)
        assert np.array_equal(backend.logits([other, rows(start, end)], bits)[1:], whole[start:end])
        start = end


@pytest.mark.parametrize("name", MODELS)
def test_the_hidden_states_of_any_layers_come_out_and_change_no_logit(native, name, request):
    if "cuda" in request.node.name:
        pytest.skip("the CUDA back end gives only the last hidden state")
    plain, weights = model(name)
    tapped = plain.with_hidden_layers([plain.layers - 1, 0, plain.layers, 1])
    segments = [rows(0, 9, outputs=1, output_hidden_states=True), rows(0, 20, 1, outputs=2)]
    before, after = (native(program, weights, pages=10, states=4) for program in (plain, tapped))
    assert np.array_equal(before.logits(segments, 16), after.logits(segments, 16))
    expected = reference(tapped, weights, pages=10, states=4, cache_type=np.float32)
    last, actual, wanted = (b.run(segments, 16).hidden_states[0] for b in (before, after, expected))
    assert actual.shape == (9, tapped.hidden_states_width)
    assert np.array_equal(actual[:, 128:192], last)
    assert relative_error(actual, wanted) < 2e-3


def test_a_state_forgets_rejected_rows_and_is_saved_and_restored(opened):
    assert_states_forget_and_are_restored(opened("recurrent"))


def test_a_shortlist_gives_its_own_logits_and_no_others(opened, request):
    if "cuda" in request.node.name:
        pytest.skip("the CUDA back end gives every logit")
    backend, segment = opened("recurrent"), rows(0, 3)
    whole = backend.logits([segment], 8).copy()
    listed = backend.logits([replace(segment, shortlist=np.array([3, 0], np.int32))], 8)
    whole[:, SHORTLIST_BLOCK : 3 * SHORTLIST_BLOCK] = -np.inf
    assert np.array_equal(listed, whole)
