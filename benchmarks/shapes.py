"""The shapes of published models, for timing them with random weights."""

from qspec_llm.checkpoint.random_weights import DefaultRandomWeights
from qspec_llm.core.assets import ModelAssets
from qspec_llm.models import build_program

QWEN3_5 = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "tie_word_embeddings": True,
    "mtp_num_hidden_layers": 1,
    "rope_theta": 1e7,
}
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
}


def hub_id(size):
    return f"HuggingFaceTB/SmolLM2-{size}-Instruct"


def random_assets(name):
    program = build_program(SHAPES[name])
    weights = DefaultRandomWeights(program)
    return ModelAssets(name, SHAPES[name], weights, None, {"method": "random"})
