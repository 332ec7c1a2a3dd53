"""Folders that mlx-lm converts, against mlx-lm's own values and logits."""

import functools
import json
import shutil

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import torch
from helpers import tiny
from helpers.families import FAMILIES, YARN
from helpers.foreign_models import (
    TOKENS,
    assert_drafts_change_nothing,
    edit_json,
    edit_tensors,
    expected_logits,
    held_bytes,
    info_report,
    logits_of,
)
from helpers.mxfp4 import pack_experts
from helpers.support import relative_error
from safetensors.torch import save_file

from qspec_llm.api.loading import cached_checkpoint, load_model, open_model
from qspec_llm.checkpoint import foreign
from qspec_llm.core import matrix
from qspec_llm.core.errors import ModelError
from qspec_llm.models import build_program

LENGTH = 24
UP = "model.layers.0.mlp.up_proj"
CHANGES = {
    "llama-biases": {},
    "mistral": {"sliding_window": None},  # mlx-lm has no window here.
    "qwen2": {},
    "qwen3": {},
    "phi3": {"sliding_window": None},
    "smollm3": {},
    "granite": {},
    # Every expert runs, so that all are checked and no near tie between two can matter.
    "granitemoe": {"num_experts_per_tok": 6},
    "qwen3_moe": {"num_experts_per_tok": 6},
    "qwen3_5": {"full_attention_interval": 2},
    "qwen3_5_moe": {"full_attention_interval": 2, "num_experts_per_tok": 6},
    "gemma3": {"final_logit_softcapping": None, "rope_scaling": None, "sliding_window_pattern": 2},
    "gemma4-small": {},
    "gemma4-experts": {"global_head_dim": 64, "top_k_experts": 6},
    # mlx-lm always rounds the ends of YaRN's ramp.
    "gpt_oss": {"num_experts_per_tok": 6, "rope_parameters": YARN | {"rope_type": "yarn"}},
    "lfm2_moe": {"num_experts_per_tok": 6, "conv_bias": True},
}


def save_original(folder, family):
    """Spelled and wrapped as published models are, since mlx-lm reads only that."""
    kind, fields = FAMILIES[family][0], FAMILIES[family][1] | CHANGES.get(family, {})
    model = tiny.save_model(folder, kind, **fields)
    if kind == "gpt_oss":
        pack_experts(folder, model)
    config = fields | json.loads((folder / "config.json").read_text())
    if theta := config["rope_parameters"].get("rope_theta"):
        config["rope_theta"] = theta
    if kind == "gpt_oss":
        config["rope_scaling"] = config["rope_parameters"]
    if kind.endswith("_text"):
        prefix = "language_model.model." if family == "gemma3" else "model.language_model."
        tensors = {n.replace("model.", prefix, 1): t.detach() for n, t in model.named_parameters()}
        tensors |= {
            n.replace("model.", prefix, 1): t for n, t in model.named_buffers() if "scalar" in n
        }
        save_file(tensors, folder / "model.safetensors")
        outer = {"model_type": kind.removesuffix("_text"), "vocab_size": tiny.VOCAB}
        config = outer | {"text_config": config}
    (folder / "config.json").write_text(json.dumps(config))
    return model


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    mx.disable_compile()  # On a CPU it calls a C++ compiler.

    @functools.cache
    def original(family):
        folder = tmp_path_factory.mktemp(family)
        return folder, save_original(folder, family)

    @functools.cache
    def convert(family="llama", quantize=True, dtype="bfloat16", **options):
        folder = tmp_path_factory.mktemp("mlx") / "model"
        mlx_lm.convert(str(original(family)[0]), folder, quantize, dtype=dtype, **options)
        return folder

    return convert


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(foreign, "CHUNK_WEIGHTS", 128 * 100)
    monkeypatch.setattr(matrix, "PART_WEIGHTS", 128 * 150)


def in_floats(folder):
    """The model in mlx-lm, set to compute in 32 bits."""
    model, _ = mlx_lm.utils.load_model(folder)
    model.set_dtype(mx.float32)
    return model


def mlx_logits(folder):
    return np.array(in_floats(folder)(mx.array([TOKENS[:LENGTH]]))[0])


@pytest.mark.parametrize("family", CHANGES)
def test_logits_match_mlx(converted, family, caplog):
    folder = converted(family, q_group_size=32)
    source = load_model(str(folder))
    assert relative_error(logits_of(source, length=LENGTH), mlx_logits(folder)) < 2e-3
    assert "ignoring" not in caplog.text and "matrices" not in caplog.text
    assert not cached_checkpoint(str(folder)).exists()


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_5_moe", "gemma4-experts"])
def test_a_folder_of_floats_has_the_originals_logits(converted, family, tmp_path):
    source = open_model(str(converted(family, quantize=False, dtype="float32")))
    assert source.quantization is None
    expected = expected_logits(save_original(tmp_path, family), LENGTH)
    assert relative_error(logits_of(source, length=LENGTH), expected) < 2e-3


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({}, None),
        ({"dtype": "float16", "q_bits": 8}, None),
        ({"q_bits": 5}, None),
        ({"q_mode": "mxfp4"}, None),
        ({"q_bits": 2}, "widening 16 of 16 matrices to 4 bits, with their values unchanged"),
        ({"q_bits": 3, "q_group_size": 32}, "to 4 bits, with their values unchanged (16 INT3)"),
        ({"q_bits": 6}, "to 8 bits, with their values unchanged (16 INT6)"),
        ({"q_group_size": 128}, "converting 2 of 16 matrices to 8 bits (2 BF16)"),
        ({"quant_predicate": "mixed_4_6"}, "INT6"),
    ],
)
def test_values_equal_the_librarys(converted, options, said, caplog):
    folder = converted(**options)
    source, modules = load_model(str(folder)), dict(in_floats(folder).named_modules())
    for name, shape in build_program(source.config).matrices().items():
        if "scales" in (module := modules[name]):
            parts = module.weight, module.scales, module.get("biases")
            form = module.group_size, module.bits, module.mode
            expected = mx.dequantize(*parts, *form, dtype=mx.float32)
            assert np.array_equal(source.weights.matrix(name, shape).dequantize(), expected)
    assert said in caplog.text if said else not caplog.text
    assert relative_error(logits_of(source, length=LENGTH), mlx_logits(folder)) < 0.03
    if "quant_predicate" not in options:
        stated = info_report(folder)["model"]
        assert stated["method"] == "mlx"
        # At 8 bits the zero points often fit in 16, which only reading them would show.
        assert 1 <= stated["weight_bytes"] / held_bytes(source) < 1.07


@pytest.mark.slow
@pytest.mark.parametrize("bits", [4, 5, 8])
def test_drafts_change_nothing(converted, bits):
    assert_drafts_change_nothing(converted(q_bits=bits))


def test_a_saved_head_is_used_though_the_config_ties_it(converted, tmp_path):
    folder = shutil.copytree(converted(), tmp_path / "model")
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert np.array_equal(*(logits_of(load_model(str(path))) for path in (folder, converted())))


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"quantization": {"bits": 4, "group_size": 16, "mode": "nvfp4"}}, "mode of 'nvfp4'"),
        ({"quantization": {"bits": 8, "group_size": 32, "mode": "mxfp8"}}, "mode of 'mxfp8'"),
        ({"quantization": {"bits": 1, "group_size": 128}}, "bits of 1"),
        ({"quantization": {"bits": 4, "group_size": 64, UP: {"mode": "mxfp8"}}}, "mxfp8"),
        ({"quantization": None, "quantization_config": {"bits": 7}}, "bits of 7"),
        ({"model_file": "model.py"}, "model_file"),
    ],
)
def test_other_formats_are_refused_from_the_config_alone(converted, tmp_path, fields, named):
    shutil.copy(converted() / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", **fields)
    with pytest.raises(ModelError, match=named):
        open_model(str(tmp_path))


@pytest.mark.parametrize(
    ("part", "change", "named"),
    [
        ("biases", None, "no tensor"),
        ("scales", None, "config implies"),
        ("weight", lambda tensor: tensor[:, :5].contiguous(), "config implies"),
        ("weight", lambda tensor: tensor.view(torch.float32), "not U32"),
        ("scales", lambda tensor: torch.ones(len(tensor), 3), "3 scales for 128 inputs"),
        ("scales", lambda tensor: tensor.to(torch.uint8), "type U8"),
        ("biases", lambda tensor: tensor[1:], "config implies"),
        ("biases", lambda tensor: tensor / 0, "not finite"),
    ],
)
def test_a_damaged_matrix_is_named(converted, tmp_path, part, change, named):
    def damage(tensors):
        tensor = tensors.pop(f"{UP}.{part}")
        if change:
            tensors[f"{UP}.{part}"] = change(tensor)

    folder = shutil.copytree(converted(), tmp_path / "model")
    edit_tensors(folder, damage)
    with pytest.raises(ModelError, match=named) as refusal:
        logits_of(load_model(str(folder)))
    assert UP in str(refusal.value)
