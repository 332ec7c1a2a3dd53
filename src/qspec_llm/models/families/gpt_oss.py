"""gpt-oss: attention with sinks, a window in every other layer, and experts with biases."""

from qspec_llm.core.ops import CLAMP_LIMIT, CLAMPED_SLOPE, Activation
from qspec_llm.core.program import Program
from qspec_llm.models.builder import HIDDEN, MAX_EXPERTS, Builder, Heads
from qspec_llm.models.config import Config
from qspec_llm.models.decoder import refuse_foreign_fields, windows
from qspec_llm.models.rope import ORIGINAL, rotary

DEFAULTS = {
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000,
    "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": False, ORIGINAL: 4096},
}


def gpt_oss(config: Config, max_model_len: int | None) -> Program:
    config = config.with_defaults(**DEFAULTS)
    refuse_foreign_fields(config, "num_experts", "num_local_experts")
    config.require("hidden_act", "silu", "swish")
    config.require("swiglu_limit", CLAMP_LIMIT)
    config.require("swiglu_alpha", CLAMPED_SLOPE)
    model, heads = Builder(config, Activation.CLAMPED_SILU), Heads.of(config)
    rope, positions = rotary(config, heads.dim, False, max_model_len)
    window = windows(config, 128, lambda layer: layer % 2 == 0)
    qkv = {"q_proj": heads.queries, "k_proj": heads.keys, "v_proj": heads.keys}
    bias = config.flag("attention_bias", True)
    count = config.size("num_experts", config.fields.get("num_local_experts", 128), MAX_EXPERTS)
    active = config.size("num_experts_per_tok", config.fields.get("experts_per_token", 4))

    model.embed()
    for layer in range(model.layers):
        at = f"model.layers.{layer}."
        attention, norm = f"{at}self_attn.", f"{at}input_layernorm.weight"
        attended = model.attend(
            model.linear(attention, qkv, HIDDEN, "qkv", norm=norm, bias=bias),
            heads,
            model.cache(heads, window(layer)),
            rope,
            sinks=f"{attention}sinks",
        )
        model.add_to_hidden(f"{attention}o_proj", attended, bias=bias)
        norm = f"{at}post_attention_layernorm.weight"
        scores = model.linear(
            f"{at}mlp.", {"router": count}, HIDDEN, "scores", norm=norm, bias=True, delicate=True
        )
        inner = config.size("intermediate_size")
        model.experts(f"{at}mlp.experts.", scores, active, inner, norm, bias=True)
    return model.finish(positions)


TYPES = {"gpt_oss": gpt_oss}
