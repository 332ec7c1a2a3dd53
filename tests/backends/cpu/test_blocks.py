"""GGUF's blocks, which native code repacks, and of which the smallest stay as small in memory."""

from dataclasses import replace

import gguf
import numpy as np
import pytest
from helpers.gguf_runs import block_matrix
from helpers.kernels.linear import OUTPUTS, one_linear
from helpers.kernels.programs import HIDDEN, LOGITS, Tensors, floats, program, reference
from helpers.support import relative_error

from qspec_llm.backends.cpu.backend import CpuBackend
from qspec_llm.checkpoint.gguf.blocks import EXACT, layout_of
from qspec_llm.core.blocks import Field
from qspec_llm.core.matrix import Matrix
from qspec_llm.core.ops import Embed, Linear, PickRows
from qspec_llm.core.planes import in_two_planes
from qspec_llm.core.rows import Segment

WIDTH = 768
"""A compact matrix of this width has a whole run and a short one."""


def rows(backend, tokens, bits=16, first_plane=False):
    return backend.logits([Segment(list(tokens), 0, range(8), len(tokens))], bits, first_plane)


def embedding(table):
    """Its logits are the table's rows."""
    width = table.shape[1]
    ops = [Embed("rows", HIDDEN), PickRows((HIDDEN,)), Linear(("head",), (width,), HIDDEN, LOGITS)]
    return program(ops, (width, 1, 1, 1, width)), Tensors(rows=table, head=floats(np.eye(width)))


@pytest.mark.parametrize("kind", EXACT)
def test_an_embedding_has_the_librarys_values(native, kind):
    table = block_matrix(kind, (WIDTH, WIDTH))
    expected = gguf.dequantize(table.runs.data[::24], gguf.GGMLQuantizationType[kind])
    assert np.array_equal(rows(native(*embedding(table)), range(0, WIDTH, 24)), expected)


@pytest.mark.parametrize("kind", EXACT)
def test_products_have_the_bits_of_the_unpacked_matrix_in_any_batch(native, kind):
    matrix = block_matrix(kind, (OUTPUTS, WIDTH))
    model, tensors = one_linear(np.random.default_rng(0), matrix)
    backend, plain = (
        native(model, tensors),
        native(model, Tensors(tensors, w=Matrix((*matrix.runs,)))),
    )
    for bits in (16, 8, 4):
        expected = rows(plain, range(OUTPUTS), bits)
        for tokens in ([3], range(5), np.arange(101) % OUTPUTS):
            assert np.array_equal(rows(backend, tokens, bits), expected[tokens])
        assert relative_error(expected[3:5], rows(reference(model, tensors), (3, 4), bits)) < 1e-5


@pytest.mark.parametrize("kind", ["Q2_K", "IQ1_M", "IQ3_XXS", "MXFP4"])
def test_every_back_end_runs_the_small_types(any_backend, kind):
    model = one_linear(np.random.default_rng(0), block_matrix(kind, (OUTPUTS, 256)))
    actual, wanted = (rows(b, (3, 4)) for b in (any_backend(*model), reference(*model)))
    assert relative_error(actual, wanted) < 1e-5


def test_eight_bit_blocks_split_into_two_planes(native):
    whole = block_matrix("Q8_0", (OUTPUTS, WIDTH))
    split = in_two_planes(whole)
    model, tensors = one_linear(np.random.default_rng(0), split)
    backend, plain = (
        native(model, tensors),
        native(model, Tensors(tensors, w=Matrix((*split.runs,)))),
    )
    draft, both = (rows(backend, range(5), 16, first) for first in (True, False))
    assert np.array_equal(draft, rows(plain, range(5), 16, True))
    assert np.array_equal(both, rows(plain, range(5)))
    assert not np.array_equal(draft, both)


@pytest.mark.parametrize("kind", EXACT)
def test_memory_is_as_stated_and_near_the_files(kind):
    table = block_matrix(kind, (256, 256))
    model, tensors = embedding(table)
    held = CpuBackend(model, Tensors(tensors, head=table), 1).weight_bytes / 2
    assert 8 * held == layout_of(kind).held_bits * 256 * 256
    assert held <= 1.08 * table.runs.data.size


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("Q4_0", {"scales": Field(np.arange(140, 156, dtype=np.int32)[None])}, "out of range"),
        ("Q4_0", {"weight_type": "int8"}, "does not suit"),
        ("IQ2_XS", {"weight_type": "IQ2_S"}, "does not suit"),
        ("IQ2_XS", {"codebook": np.zeros((256, 8), np.uint8)}, "codebook"),
    ],
)
def test_a_layout_that_would_be_read_out_of_bounds_is_refused(kind, changes, message):
    blocks = block_matrix(kind, (256, 256)).runs
    table = Matrix(replace(blocks, format=replace(blocks.format, **changes)))
    with pytest.raises(ValueError, match=message):
        CpuBackend(*embedding(table), 1)
