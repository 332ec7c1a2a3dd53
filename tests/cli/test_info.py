"""`qspec info` on the shapes of well-known models."""

import json

import pytest
import torch
import transformers
from helpers.foreign_models import info_report
from helpers.support import assert_refused, qspec

NAMES = (
    "model_type",
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "tie_word_embeddings",
)
SHAPES = {
    "Llama 2 13B": ("llama", 32000, 5120, 13824, 40, 40, 40, 128, False),
    "Llama 3 8B": ("llama", 128256, 4096, 14336, 32, 32, 8, 128, False),
    "Mistral 7B": ("mistral", 32768, 4096, 14336, 32, 32, 8, 128, False),
    "Qwen2.5 7B": ("qwen2", 152064, 3584, 18944, 28, 28, 4, 128, False),
    "Qwen3 0.6B": ("qwen3", 151936, 1024, 3072, 28, 16, 8, 128, True),
    "Phi-3 mini": ("phi3", 32064, 3072, 8192, 32, 32, 32, 96, False),
}


def write_config(folder, name, **more):
    config = dict(zip(NAMES, SHAPES[name], strict=True)) | more
    (folder / "config.json").write_text(json.dumps(config))
    return folder / "config.json"


@pytest.mark.parametrize("name", SHAPES)
def test_sizes_match_transformers(tmp_path, name):
    found = info_report(write_config(tmp_path, name), "--batch", 8, "--context", 1000)
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(tmp_path)
        model = transformers.AutoModelForCausalLM.from_config(config)
    parameters = sum(p.numel() for p in model.parameters() if p.ndim == 2)
    assert found["model"]["parameters"] == parameters
    memory = found["memory"]
    assert 4.25 < 8 * memory["weight_bytes"] / parameters < 5.5
    # Each key and value is 16-bit codes and a 16-bit scale.
    per_token = (
        2 * config.num_hidden_layers * config.num_key_value_heads * 2 * (config.head_dim + 1)
    )
    assert memory["kv_cache_bytes"] == 8 * 1008 * per_token
    assert memory["total_bytes"] == memory["weight_bytes"] + memory["kv_cache_bytes"]


def test_a_quantized_config_is_described_as_text(tmp_path):
    gptq = {"quant_method": "gptq", "bits": 4, "group_size": -1, "desc_act": True, "sym": True}
    result = qspec(
        "info", write_config(tmp_path, "Llama 2 13B", quantization_config=gptq), "--batch", 60000
    )
    lines = {" ".join(line.split()) for line in result.stdout.splitlines()}
    assert {"method gptq", "weight 6.7 GB", "context 2048", "fits in free memory no"} <= lines


@pytest.mark.slow
def test_other_architectures_are_refused_with_the_supported_ones(tmp_path):
    config = write_config(tmp_path, "Qwen2.5 7B", model_type="nemotron_h")
    assert_refused(qspec("info", config), "nemotron_h", "gemma4", "llama", "mistral", "phi3, qwen2")


@pytest.mark.slow
def test_a_context_beyond_the_model_is_refused(tmp_path):
    config = write_config(tmp_path, "Llama 3 8B", max_position_embeddings=8192)
    assert_refused(qspec("info", config, "--context", 8193), "--context", 8192)
