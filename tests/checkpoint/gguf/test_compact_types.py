"""A model whose embedding, head, attention and experts all have types of fewer than four bits."""

import itertools

import gguf
import pytest
from helpers import tiny
from helpers.families import FAMILIES
from helpers.foreign_models import assert_drafts_change_nothing, info_report, logits_of
from helpers.gguf_families import save_family
from helpers.gguf_runs import COMPACT, random_blocks
from helpers.support import relative_error

from qspec_llm.api.loading import load_model, open_model
from qspec_llm.backends import open_backend
from qspec_llm.core.blocks import BlockLayout
from qspec_llm.models import build_program

WIDE = {"hidden_size": 256, "moe_intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Gives the file, and one of floats with the values that the `gguf` package reads in it."""
    folder, (kind, config) = tmp_path_factory.mktemp("compact"), FAMILIES["qwen3_moe"]
    model = tiny.save_model(folder, kind, **config | WIDE | {"intermediate_size": 256})
    kinds, stored = itertools.cycle(COMPACT), {}

    def blocks(name, values):
        kind = gguf.GGMLQuantizationType[next(kinds)]
        shape = (values.size // values.shape[-1], values.shape[-1])
        data = random_blocks(kind.name, shape, seed=len(stored))
        stored[name] = gguf.dequantize(data, kind).reshape(values.shape)
        return data.reshape(*values.shape[:-1], -1), kind

    compact = save_family(folder / "q.gguf", model, blocks=blocks)
    return compact, save_family(folder / "f.gguf", model, edit=lambda _, t: t.update(stored))


def test_logits_are_those_of_the_files_own_values(files):
    compact, expected = load_model(str(files[0])), logits_of(open_model(str(files[1])), length=8)
    assert set(compact.quantization["tensor_types"]) == set(COMPACT)
    for device in ("cpu", "reference"):
        assert relative_error(logits_of(compact, device, length=8), expected) < 3e-3


def test_the_cpu_holds_it_at_its_own_size_and_unpacks_nothing(files, monkeypatch, caplog):
    monkeypatch.delattr(BlockLayout, "unpack")
    model = load_model(str(files[0]))
    held = open_backend("cpu", build_program(model.config), model.weights, 1).weight_bytes
    stored = sum(tensor.n_bytes for tensor in gguf.GGUFReader(files[0]).tensors)
    assert info_report(files[0])["model"]["weight_bytes"] <= held <= 1.1 * stored
    assert "matrices" not in caplog.text


@pytest.mark.slow
def test_drafts_change_nothing(files):
    assert_drafts_change_nothing(files[0])
