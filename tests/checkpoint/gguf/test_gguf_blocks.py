"""Each GGUF type that keeps its values, on random bytes, against the `gguf` package."""

import gguf
import numpy as np
import pytest
from helpers.gguf_runs import random_blocks, run_bytes

from qspec_llm.checkpoint import foreign
from qspec_llm.checkpoint.gguf.blocks import EXACT, read_exact
from qspec_llm.checkpoint.gguf.file import Tensor
from qspec_llm.checkpoint.open_file import OpenFile
from qspec_llm.core.errors import ModelError

SHAPE = (7, 768)


def imported(folder, kind, blocks):
    blocks.tofile(folder / "blocks")
    tensor = Tensor(OpenFile(folder / "blocks"), kind, SHAPE, 0, blocks.size)
    return foreign.in_chunks(SHAPE, lambda rows: read_exact("ffn_up", tensor, rows))


@pytest.mark.parametrize("rows_in_a_piece", [1, 3, 7])
@pytest.mark.parametrize("kind", EXACT)
def test_values_are_the_librarys_in_the_stated_bits(tmp_path, monkeypatch, kind, rows_in_a_piece):
    monkeypatch.setattr(foreign, "CHUNK_WEIGHTS", rows_in_a_piece * SHAPE[1])
    blocks = random_blocks(kind, SHAPE, seed=rows_in_a_piece)
    run = imported(tmp_path, kind, blocks)
    expected = gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind])
    assert run.dequantize().tobytes() == expected.tobytes()
    assert np.array_equal(run.take_rows([5, 0]).dequantize(), expected[[5, 0]])
    assert 8 * run_bytes(run) == EXACT[kind].bits * expected.size


def test_mxfp4_scales_beyond_sixteen_bits_keep_their_values(tmp_path, monkeypatch):
    monkeypatch.setattr(foreign, "CHUNK_WEIGHTS", SHAPE[1])
    blocks = random_blocks("MXFP4", SHAPE)
    blocks[3:6, 0] = 0, 1, 200
    expected = gguf.dequantize(blocks, gguf.GGMLQuantizationType.MXFP4)
    assert np.array_equal(imported(tmp_path, "MXFP4", blocks).dequantize(), expected)


@pytest.mark.parametrize("kind", EXACT)
def test_a_scale_that_is_not_finite_is_refused(tmp_path, kind):
    blocks = random_blocks(kind, SHAPE)
    blocks[-1] = 255
    with pytest.raises(ModelError, match=r"ffn_up.*not finite"):
        imported(tmp_path, kind, blocks)
