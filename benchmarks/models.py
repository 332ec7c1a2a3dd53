"""The models that the cases run: SmolLM2 by its size, and published shapes with random weights."""

import json
import shutil
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from ml_dtypes import bfloat16
from safetensors.numpy import save_file

from benchmarks.processes import QSPEC, call, run
from qspec_llm.core.assets import GGUF_MATRICES
from qspec_llm.models import build_program

SMOLLM2_SIZES = ("135M", "360M", "1.7B")
TINY = {
    "model_type": "mistral",
    "vocab_size": 49152,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "tie_word_embeddings": True,
    "max_position_embeddings": 1 << 16,
    "sliding_window": 64,
}
"""It costs little beside the work around it, and its window keeps attention linear in the text."""
QWEN3_5 = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "tie_word_embeddings": True,
    "mtp_num_hidden_layers": 1,
    "rope_theta": 1e7,
}
LFM2 = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 8}
SHAPES = {
    "SmolLM3": {
        "model_type": "smollm3",
        "vocab_size": 128256,
        "hidden_size": 2048,
        "intermediate_size": 11008,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "rope_theta": 5e6,
    },
    "Granite": {  # granite-3.1-1b-a400m
        "model_type": "granitemoe",
        "vocab_size": 49155,
        "tie_word_embeddings": True,
        "max_position_embeddings": 131072,
        "hidden_size": 1024,
        "intermediate_size": 512,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_local_experts": 32,
        "num_experts_per_tok": 8,
        "rope_theta": 1.5e6,
        "embedding_multiplier": 12.0,
        "attention_multiplier": 0.015625,
        "residual_multiplier": 0.22,
        "logits_scaling": 6.0,
    },
    "Qwen3.5-0.8B": QWEN3_5
    | {
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
    },
    "Qwen3.5-4B": QWEN3_5
    | {
        "hidden_size": 2560,
        "intermediate_size": 9216,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "linear_num_value_heads": 32,
    },
    "Gemma-4-E2B": {
        "model_type": "gemma4_text",
        "hidden_size": 1536,
        "intermediate_size": 6144,
        "num_hidden_layers": 35,
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
        "num_key_value_heads": 1,
        "num_kv_shared_layers": 20,
        "use_double_wide_mlp": True,
        "final_logit_softcapping": 30.0,
    },
    # Where a shape has a part of its layers, it has that part of its vocabulary too, so that the
    # output head keeps its share of a pass.
    "gpt-oss-20B-eighth": {
        "model_type": "gpt_oss",
        "vocab_size": 25152,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 3,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "num_local_experts": 32,
        "rope_theta": 1.5e5,
    },
    "Qwen4-MoE-twelfth": {  # Qwen3.8-Flash-Next, with 32 of its 512 experts and a small table.
        "model_type": "qwen4_exp",
        "vocab_size": 20704,
        "hidden_size": 2560,
        "num_hidden_layers": 4,
        "num_attention_heads": 24,
        "num_key_value_heads": 2,
        "partial_rotary_factor": 0.25,
        "rope_theta": 1e7,
        "linear_num_value_heads": 48,
        "output_gate_type": "sigmoid",
        "indexer_head_dim": 128,
        "num_experts": 32,
        "moe_intermediate_size": 640,
        "shared_expert_intermediate_size": 640,
        "ple_layer_ids": [2],
        "ngram_vocab_size_base": 20000,
        "eos_token_id": 1,
        GGUF_MATRICES: True,
    },
    "Ministral-3-3B-quarter": {
        "model_type": "ministral3",
        "vocab_size": 30240,
        "tie_word_embeddings": True,
        "hidden_size": 3072,
        "intermediate_size": 9216,
        "num_hidden_layers": 6,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "Qwen3-VL-2B-half": {
        "model_type": "qwen3_vl",
        "vocab_size": 75968,
        "tie_word_embeddings": True,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 14,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
    },
    "Qwen2.5-VL-3B-quarter": {
        "model_type": "qwen2_5_vl",
        "vocab_size": 37984,
        "tie_word_embeddings": True,
        "hidden_size": 2048,
        "intermediate_size": 11008,
        "num_hidden_layers": 9,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
    },
    "Granite-4.0-350M": {  # It has the type that its GGUF file gives it.
        "model_type": "granite",
        "vocab_size": 100352,
        "tie_word_embeddings": True,
        "max_position_embeddings": 32768,
        "hidden_size": 1024,
        "intermediate_size": 2048,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "embedding_multiplier": 12.0,
        "attention_multiplier": 0.015625,
        "residual_multiplier": 0.263,
        "logits_scaling": 4.0,
    },
    "LFM2-1.2B": LFM2
    | {
        "model_type": "lfm2",
        "vocab_size": 65536,
        "intermediate_size": 12288,
        "num_hidden_layers": 16,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
    },
    "LFM2-8B-A1B-third": LFM2
    | {
        "model_type": "lfm2_moe",
        "vocab_size": 21856,
        "intermediate_size": 7168,
        "num_hidden_layers": 8,
        "num_dense_layers": 1,
        "full_attn_idxs": [2, 6],
    },
    "LFM3-1.7B-half": {
        "model_type": "lfm3",
        "vocab_size": 64000,
        "hidden_size": 2048,
        "intermediate_size": 7680,
        "num_hidden_layers": 12,
        "layer_types": ["conv", "full_attention", "conv", "sliding_attention"] * 3,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
    },
}


def hub_id(model):
    """A bare size means that SmolLM2-Instruct model. Any other name stays as it is."""
    return f"HuggingFaceTB/SmolLM2-{model}-Instruct" if model in SMOLLM2_SIZES else model


def write_random_model(config, folder):
    """Writes random 16-bit weights of this shape, with SmolLM2's tokenizer and chat template."""
    program, random, folder = build_program(config), np.random.default_rng(0), Path(folder)
    folder.mkdir(exist_ok=True)
    # Each row is a random stretch of one long draw, which is far quicker than drawing them all.
    pool = (0.02 * random.standard_normal(1 << 22, np.float32)).astype(bfloat16)
    norms = {name: np.ones(length, bfloat16) for name, length in program.vectors().items()}
    save_file(norms, folder / "norms.safetensors")
    index = dict.fromkeys(norms, "norms.safetensors")
    for name, (rows, columns) in program.matrices().items():
        starts = random.choice(len(pool) - columns, rows, replace=False)
        weights = np.lib.stride_tricks.sliding_window_view(pool, columns)[starts]
        index[f"{name}.weight"] = f"{name}.safetensors"
        save_file({f"{name}.weight": weights}, folder / f"{name}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(hub_id("135M"), name), folder / name)


def tiny_checkpoint(folder):
    """Quantizes TINY into `folder`, and so leaves nothing in the user's model cache."""
    call(write_random_model, TINY, folder / "source")
    run(*QSPEC, "quantize", folder / "source", "-o", folder / "tiny")
    return folder / "tiny"
