import numpy as np
import pytest
from helpers.kernels.linear import OUTPUTS, WIDTH, matrices, one_linear
from helpers.kernels.programs import (
    HIDDEN,
    INNER,
    LOGITS,
    Tensors,
    floats,
    identity_model,
    program,
    random_run,
    reference,
)
from helpers.support import relative_error

from qspec_llm.core.matrix import Matrix, Run
from qspec_llm.core.ops import Embed, Epilogue, Linear, PickRows
from qspec_llm.core.rows import Segment


def rows(backend, tokens, bits, first_plane=False):
    return backend.logits([Segment(list(tokens), 0, range(8), len(tokens))], bits, first_plane)


@pytest.mark.parametrize("index", range(14))
def test_every_format_matches_the_reference_at_every_width(any_backend, index):
    random = np.random.default_rng(index)
    model = one_linear(random, matrices(random)[index])
    backend, expected = any_backend(*model), reference(*model)
    for bits in (16, 8, 4):
        actual, wanted = rows(backend, range(27), bits), rows(expected, range(27), bits)
        assert max(map(relative_error, actual, wanted)) < 1e-5


@pytest.mark.parametrize("index", [7, 8, 9])
def test_a_draft_reads_the_first_plane_as_if_there_were_no_other(any_backend, index):
    random = np.random.default_rng(index)
    model, tensors = one_linear(random, matrices(random)[index])
    backend = any_backend(model, tensors)
    expected = reference(model, Tensors(tensors, w=tensors["w"].first_plane()))
    for bits in (16, 8, 4):
        actual, wanted = rows(backend, range(5), bits, True), rows(expected, range(5), bits)
        assert max(map(relative_error, actual, wanted)) < 1e-5
        assert relative_error(actual, rows(backend, range(5), bits)) > 1e-2


@pytest.mark.parametrize("index", [0, 4, 6, 7, 11, 13])
def test_a_row_has_the_same_bits_in_a_batch_of_any_size(native, index):
    random = np.random.default_rng(index)
    model = one_linear(random, matrices(random)[index])
    backend, other = native(*model), native(*model, threads=3)
    for bits in (16, 8, 4):
        whole = rows(backend, range(OUTPUTS), bits)
        for count in (*range(1, 14), 25):
            assert np.array_equal(rows(other, range(3, 3 + count), bits), whole[3 : 3 + count])


@pytest.mark.parametrize(("group", "zero_points"), [(64, True), (32, False), (192, False)])
def test_long_rows_have_the_same_bits_alone_and_among_hundreds(native, group, zero_points):
    # Kernels that unpack weights once take a part of the columns, and of the rows, at a time.
    random = np.random.default_rng(group)
    run = random_run(random, OUTPUTS, 1344, 4, group, zero_points=zero_points)
    backend = native(*one_linear(random, Matrix((run,))))
    tokens = random.integers(3, size=(3, 67))
    for bits in (16, 8):
        many = backend.logits([Segment(t.tolist(), 0, range(8), len(t)) for t in tokens], bits)
        assert np.array_equal(many, rows(backend, range(3), bits)[tokens.ravel()])


def test_more_rows_than_stay_in_cache_are_split_without_a_trace(native):
    random = np.random.default_rng(0)
    backend = native(*one_linear(random, matrices(random)[0]))
    tokens = random.integers(OUTPUTS, size=(7, 101))
    many = backend.logits([Segment(t.tolist(), 0, range(8), len(t)) for t in tokens], 16)
    assert np.array_equal(many, rows(backend, range(OUTPUTS), 16)[tokens.ravel()])


@pytest.mark.parametrize(("gate", "up"), [(1, 1), (0, 4)], ids=["stacked", "apart"])
def test_gating_and_the_residual(any_backend, gate, up):
    random = np.random.default_rng(0)
    tensors = Tensors(
        x=floats(random.normal(size=(OUTPUTS, WIDTH))),
        gate=matrices(random, 96)[gate],
        up=matrices(random, 96)[up],
        down=floats(random.normal(size=(WIDTH, 96)) / 100),
        head=floats(np.eye(OUTPUTS, WIDTH)),
        a=random.normal(size=96).astype("f"),
        b=random.normal(size=96).astype("f"),
    )
    ops = [
        Embed("x", HIDDEN),
        Linear(("gate", "up"), (96, 96), HIDDEN, INNER, None, Epilogue.GATED, ("a", "b")),
        Linear(("down",), (WIDTH,), INNER, HIDDEN, None, Epilogue.ADD),
        PickRows((HIDDEN,)),
        Linear(("head",), (OUTPUTS,), HIDDEN, LOGITS),
    ]
    model = program(ops, (WIDTH, 1, 1, 96, OUTPUTS)), tensors
    actual, wanted = (rows(b, range(9), 16) for b in (any_backend(*model), reference(*model)))
    assert relative_error(actual, wanted) < 1e-5


@pytest.mark.parametrize("index", [1, 3, 8, 9, 10, 11, 12, 13])
def test_an_embedding_is_read_back_from_its_packed_form(any_backend, index):
    model, tensors = identity_model(np.eye(WIDTH))
    tensors["rows"] = Matrix(matrices(np.random.default_rng(0), WIDTH)[index].runs)
    actual = rows(any_backend(model, tensors), range(40), 16)
    np.testing.assert_allclose(actual, tensors["rows"].dequantize()[:40], atol=1e-6)


@pytest.mark.parametrize(("bits", "most"), [(4, 16), (8, 240)])
def test_activations_really_are_codes_of_that_width(native, bits, most):
    # Through an identity matrix of 4-bit weights, the output is the quantized input itself.
    model, tensors = identity_model(np.eye(64))
    x = np.random.default_rng(0).uniform(-1, 1, (64, 64))
    x[:, 0] = -1
    codes = (8 + np.eye(64)).astype(np.uint8)
    eye = Run(4, codes[:, ::2] | codes[:, 1::2] << 4, np.ones((64, 1), np.float16))
    tensors.update(rows=floats(x), head=Matrix((eye,)))
    assert len(np.unique(rows(native(model, tensors), range(64), bits))) == most


@pytest.mark.parametrize("from_zero", [False, True])
def test_every_pairing_of_extreme_codes_is_exact(native, from_zero):
    # Sums in 16 bits and Winograd's factors in 8 are at their limits here. A value opposite the
    # block's peak takes the most positive code.
    random = np.random.default_rng(0)
    x = random.choice([-1.0, 1.0], (64, 64))
    x[0], x[1], x[1, 0] = -1, 1, -1
    codes = random.choice([0x00, 0x0F, 0xF0, 0xFF], (64, 32)).astype(np.uint8)
    codes[::16], codes[1::16] = 0x00, 0xFF
    model, tensors = identity_model(np.eye(64))
    head = Run(4, codes, np.ones((64, 1), np.float16), from_zero=from_zero)
    tensors.update(rows=floats(x), head=Matrix((head,)))
    backend, expected = native(model, tensors), reference(model, tensors)
    for bits in (16, 8):
        wanted = rows(expected, range(64), bits)
        for count in (1, 2, 4, 5, 64):
            actual = rows(backend, range(count), bits)
            np.testing.assert_allclose(actual, wanted[:count], rtol=1e-6, atol=1e-4)


@pytest.mark.parametrize("weight_bits", [4, 8])
def test_the_largest_codes_do_not_overflow(any_backend, weight_bits):
    model, tensors = identity_model(np.eye(64))
    codes = np.full((64, 8 * weight_bits), 255, np.uint8)
    head = Matrix((Run(weight_bits, codes, np.ones((64, 1), np.float16)),))
    tensors.update(rows=floats(np.ones((64, 64))), head=head)
    backend = any_backend(model, tensors)
    for bits in (16, 8, 4):
        np.testing.assert_allclose(
            rows(backend, [0], bits), 64 * (2 ** (weight_bits - 1) - 1), 1e-6
        )
