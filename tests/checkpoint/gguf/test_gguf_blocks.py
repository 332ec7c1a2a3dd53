"""Each GGUF type that keeps its values, on random bytes, against the `gguf` package."""

import gguf
import numpy as np
import pytest
from helpers.gguf_runs import random_blocks

from qspec_llm.checkpoint.gguf.blocks import EXACT, read_blocks
from qspec_llm.checkpoint.gguf.file import Tensor
from qspec_llm.checkpoint.open_file import OpenFile
from qspec_llm.core import blocks as core_blocks
from qspec_llm.core.errors import ModelError
from qspec_llm.core.matrix import Matrix, stacked

SHAPE = (7, 768)


def imported(folder, kind, blocks):
    blocks.tofile(folder / "blocks")
    tensor = Tensor(OpenFile(folder / "blocks"), kind, SHAPE, 0, blocks.size)
    return Matrix(read_blocks("ffn_up", tensor))


@pytest.mark.parametrize("rows_in_a_piece", [3, 7])
@pytest.mark.parametrize("kind", EXACT)
def test_values_are_the_librarys(tmp_path, monkeypatch, kind, rows_in_a_piece):
    monkeypatch.setattr(core_blocks, "CHUNK_WEIGHTS", rows_in_a_piece * SHAPE[1])
    blocks = random_blocks(kind, SHAPE, seed=rows_in_a_piece)
    matrix = imported(tmp_path, kind, blocks)
    expected = gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind])
    assert matrix.dequantize().tobytes() == expected.tobytes()
    assert np.array_equal(matrix.take_rows([5, 0]).dequantize(), expected[[5, 0]])


def test_blocks_stack_with_their_own_type_and_are_not_unpacked(tmp_path):
    kinds = ("IQ2_S", "IQ2_S", "IQ2_XS")
    parts = [imported(tmp_path, k, random_blocks(k, SHAPE, seed)) for seed, k in enumerate(kinds)]
    both, last = stacked(parts)
    assert last is parts[2] and both.shape == (14, 768)
    assert not any("unpacked" in vars(matrix.runs) for matrix in (*parts, both))
    assert np.array_equal(both.dequantize(), np.vstack([part.dequantize() for part in parts[:2]]))


def test_mxfp4_scales_beyond_sixteen_bits_keep_their_values(tmp_path):
    blocks = random_blocks("MXFP4", SHAPE)
    blocks[3:7, 0] = 0, 1, 200, 252
    expected = gguf.dequantize(blocks, gguf.GGMLQuantizationType.MXFP4)
    assert np.array_equal(imported(tmp_path, "MXFP4", blocks).dequantize(), expected)


@pytest.mark.parametrize("kind", EXACT)
def test_a_scale_that_is_not_finite_is_refused(tmp_path, kind):
    blocks = random_blocks(kind, SHAPE)
    blocks[-1] = 255
    with pytest.raises(ModelError, match=r"ffn_up.*not finite"):
        imported(tmp_path, kind, blocks)
