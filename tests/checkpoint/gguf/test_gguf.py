"""GGUF files from the `gguf` package and from llama.cpp's quantizer."""

import copy
import sys

import gguf
import numpy as np
import pytest
import torch
from helpers import tiny
from helpers.foreign_files import gguf_tensors, llama_cpp, save_gguf
from helpers.foreign_models import (
    assert_drafts_change_nothing,
    assert_within_eight_bits,
    expected_logits,
    held_bytes,
    info_report,
    logits_of,
)
from helpers.support import PARIS, answers, assert_refused, greedy, qspec, relative_error

from qspec_llm import LLM
from qspec_llm.api.loading import cached_checkpoint, load_model, open_model
from qspec_llm.backends import open_backend
from qspec_llm.checkpoint import foreign
from qspec_llm.core.errors import ModelError
from qspec_llm.models import build_program

ORIGINAL = "original_max_position_embeddings"
# K-quants need rows of 256; down_proj's 320 make llama.cpp fall back to other types.
WIDE = {"hidden_size": 256, "intermediate_size": 320}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("wide"), **WIDE)


@pytest.fixture(scope="module")
def f16(model, tmp_path_factory):
    return save_gguf(tmp_path_factory.mktemp("f16") / "f16.gguf", model)


@pytest.fixture(
    scope="module",
    params=[
        *(f"gguf {kind}" for kind in ("Q4_0", "Q4_1")),
        *(f"llama.cpp {kind}" for kind in ("Q4_0", "Q4_1", "Q4_K_M", "Q5_K_M", "Q3_K_M", "IQ4_XS")),
        *(f"llama.cpp {kind}" for kind in ("Q2_K", "IQ3_S")),
    ],
)
def quantized(request, model, f16, tmp_path_factory):
    writer, kind = request.param.split()
    path = tmp_path_factory.mktemp("gguf") / f"{kind}.gguf"
    if writer == "gguf":
        return save_gguf(path, model, kind)
    llama_cpp("quantize", f16, path, kind, 1)
    return path


def stored_values(path, model):
    """Each parameter's type, and its values as the `gguf` package reads them."""
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for name, stored, rows in gguf_tensors(model, "llama"):
        kind = tensors[stored].tensor_type
        yield name, kind.name, gguf.dequantize(tensors[stored].data, kind)[np.argsort(rows)]


def test_values_equal_the_librarys(quantized, model, monkeypatch):
    monkeypatch.setattr(foreign, "CHUNK_WEIGHTS", 5000)
    weights, kinds = load_model(str(quantized)).weights, set()
    for name, kind, expected in stored_values(quantized, model):
        kinds.add(kind)
        if expected.ndim == 1:
            assert np.array_equal(weights.vector(name, len(expected)), expected)
            continue
        matrix = weights.matrix(name.removesuffix(".weight"), expected.shape)
        assert np.array_equal(matrix.dequantize(), expected)
    assert quantized.stem != "Q4_K_M" or kinds >= {"Q4_K", "Q6_K", "Q5_0", "Q8_0"}
    assert not cached_checkpoint(str(quantized)).exists()


def test_other_types_are_rounded_to_eight_bits(model, f16, tmp_path, caplog):
    path = tmp_path / "m.gguf"
    llama_cpp("quantize", "--output-tensor-type", "tq2_0", f16, path, "Q3_K_S", 1)
    weights = load_model(str(path)).weights
    *_, (_, kind, expected) = stored_values(path, model)
    assert kind == "TQ2_0"
    assert_within_eight_bits(weights.matrix("lm_head", expected.shape).dequantize(), expected)
    assert "converting 1 of 16 matrices to 8 bits (1 TQ2_0)" in caplog.text
    assert "widening" not in caplog.text


def test_logits_match_transformers(quantized, model):
    same = copy.deepcopy(model)
    same.load_state_dict({n: torch.tensor(v) for n, _, v in stored_values(quantized, model)})
    source = load_model(str(quantized))
    native = logits_of(source)
    assert relative_error(native, expected_logits(same)) < 0.06
    assert relative_error(native, logits_of(source, "reference")) < 3e-3


@pytest.mark.slow
def test_drafts_change_nothing(quantized):
    assert_drafts_change_nothing(quantized)


def test_info_gives_the_loaded_size(quantized):
    source = load_model(str(quantized))
    loaded = held_bytes(source)
    packed = open_backend("cpu", build_program(source.config), source.weights, 1).weight_bytes
    assert loaded <= packed <= 1.05 * loaded  # Its tiles fill out the vocabulary.
    found = info_report(quantized)["model"]
    assert found["weight_bytes"] == loaded
    assert found["tensor_types"] == source.quantization["tensor_types"]


def llama3(model, writer):
    plain = 1e4 ** -(np.arange(16) / 16)
    scaled = model.model.rotary_emb.inv_freq.numpy()
    writer.add_tensor("rope_freqs.weight", (plain / scaled).astype(np.float32))


def scaled(model, writer):
    rope = model.config.rope_parameters
    writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
    writer.add_rope_scaling_factor(rope["factor"])
    if ORIGINAL in rope:
        writer.add_rope_scaling_orig_ctx_len(rope[ORIGINAL])


def long_rope(model, writer):
    writer.add_rope_scaling_orig_ctx_len(64)
    writer.add_rope_scaling_attn_factors(model.model.rotary_emb.attention_scaling)
    for name in ("long", "short"):
        factors = model.config.rope_parameters[f"{name}_factor"]
        writer.add_tensor(f"rope_factors_{name}.weight", np.float32(factors))


YARN = {"factor": 4.0, ORIGINAL: 512}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG = {"short_factor": [1.5] * 12, "long_factor": np.linspace(1, 30, 12).tolist()}


@pytest.mark.parametrize(
    ("kind", "config", "rope", "extra"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}, {"rope_theta": 500.0}, None),
        ("llama", {"tie_word_embeddings": True}, LLAMA3 | {ORIGINAL: 64}, llama3),
        ("llama", {}, {"rope_type": "linear", "factor": 4.0}, scaled),
        ("mistral", {"head_dim": 64, "sliding_window": 21}, {}, None),
        ("qwen2", {}, {"rope_type": "yarn", **YARN}, scaled),
        ("qwen3", {"head_dim": 64}, {}, None),
        ("phi3", {"sliding_window": 33}, {}, None),
        (
            "phi3",
            {ORIGINAL: 64},
            {"rope_type": "longrope", "partial_rotary_factor": 0.75, **LONG},
            long_rope,
        ),
    ],
)
def test_families(tmp_path, kind, config, rope, extra):
    model = tiny.save_model(tmp_path, kind, rope_parameters=dict(rope), **config)
    architecture = "llama" if kind == "mistral" else kind
    add = extra and (lambda writer: extra(model, writer))
    path = save_gguf(tmp_path / "f32.gguf", model, "F32", architecture, add)
    assert relative_error(logits_of(open_model(str(path))), expected_logits(model)) < 2e-3
    assert_drafts_change_nothing(save_gguf(tmp_path / "q.gguf", model, "Q4_0", architecture, add))


@pytest.mark.parametrize("kind", ["default", "linear", "yarn"])
def test_attn_factor_multiplies_the_rotations_own_scale(tmp_path, caplog, kind):
    """As in llama.cpp, which also passes over yarn_attn_factor."""
    rope = {"rope_type": kind} | {"linear": {"factor": 4.0}, "yarn": YARN}.get(kind, {})
    model = tiny.save_model(tmp_path, "qwen3", rope_parameters=rope, head_dim=32)

    def extra(writer):
        if kind != "default":
            scaled(model, writer)
        writer.add_rope_scaling_attn_factors(0.8)
        writer.add_rope_scaling_yarn_attn_factor(0.5)

    source = open_model(str(save_gguf(tmp_path / "m.gguf", model, "F32", extra=extra)))
    model.model.rotary_emb.attention_scaling *= 0.8
    assert relative_error(logits_of(source), expected_logits(model)) < 2e-3
    assert "ignoring qwen3.rope.scaling.yarn_attn_factor, as llama.cpp does" in caplog.text


@pytest.mark.slow
def test_a_file_of_floats_is_quantized_like_its_folder(tmp_path):
    path = save_gguf(
        tmp_path / "m.gguf", tiny.save_model(tmp_path / "m", dtype=torch.bfloat16), "BF16"
    )
    from_file, from_folder = (
        LLM(source, kv_cache_tokens=128).chat(PARIS, greedy(8)) for source in (path, tmp_path / "m")
    )
    assert from_file[0].prompt_token_ids == from_folder[0].prompt_token_ids
    assert answers(from_file) == answers(from_folder)
    assert cached_checkpoint(str(path)).exists()


def test_a_split_file(model, tmp_path):
    whole = save_gguf(tmp_path / "whole.gguf", model, "Q4_0")
    llama_cpp("gguf-split", "--split-max-tensors", 8, whole, tmp_path / "m")
    parts = sorted(tmp_path.glob("m-*.gguf"))
    assert len(parts) == 3
    assert np.array_equal(*(logits_of(load_model(str(path))) for path in (parts[1], whole)))
    parts[2].unlink()
    with pytest.raises(ModelError, match=f"{parts[2].name} is missing"):
        load_model(str(parts[0]))


@pytest.mark.slow
def test_the_command_runs_it_and_converts_nothing(f16, tmp_path):
    llama_cpp("quantize", f16, tmp_path / "blob", "Q4_0", 1)
    result = qspec("generate", tmp_path / "blob", "--chat", "-p", "hi", "--max-tokens", 4)
    assert result.returncode == 0
    assert "matrices" not in result.stderr
    assert_refused(qspec("generate", f16.parent, "-p", "hi"), f16.name)


@pytest.mark.parametrize(
    ("extra", "named"),
    [
        (lambda w: w.add_string("general.architecture", "gemma2"), "'gemma2'.*llama, qwen2"),
        (lambda w: w.add_expert_count(8), "num_experts"),
        (lambda w: w.add_block_count(1), "blk.1.*no part of"),
        (lambda w: w.add_feed_forward_length(2**22), "ffn_gate.*metadata implies"),
        (lambda w: w.add_tensor("output.bias", np.ones(403, np.float32)), "output.bias"),
        (lambda w: w.add_rope_scaling_yarn_log_mul(0.1), "RoPE scaling"),
        (lambda w: w.add_type("adapter"), "is an adapter"),
        (lambda w: w.add_uint32("prism.hadamard.version", 1), "rotated"),
        (lambda w: w.add_tokenizer_pre("falcon"), "'falcon'.*llama-bpe"),
        (lambda w: w.add_tokenizer_model("bert"), "'bert'"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(model, tmp_path, extra, named):
    with pytest.raises(ModelError, match=named):
        load_model(str(save_gguf(tmp_path / "m.gguf", model, "Q4_0", extra=extra)))


def test_a_missing_extra_is_named(f16, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(ModelError, match="gguf extra: pip install gguf"):
        open_model(str(f16))
