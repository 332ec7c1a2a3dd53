"""What sets each GGUF architecture apart: its own fields, and how its tensors are stored."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from qspec_llm.checkpoint.gguf import qwen4
from qspec_llm.checkpoint.gguf.metadata import Metadata, rotary_factor
from qspec_llm.core.assets import ROPE_GAIN
from qspec_llm.core.errors import ModelError

Fields = Mapping[str, Any]
FULL, SLIDING, RECURRENT = "full_attention", "sliding_attention", "linear_attention"
CONV = "conv"
WINDOW_PATTERN = "attention.sliding_window_pattern"
HEAD_BLOCKS = "num_nextn_predict_layers"
SOFTMAX, SIGMOID = 1, 2
"""These are values of expert_gating_func."""
GRANITE4_LEFTOVERS = ("conv_kernel", "state_size", "group_count", "inner_size", "time_step_rank")
"""Granite 4 has these fields under `ssm` even where it has no Mamba layers."""
GEMMA3_27B_LAYERS = 62
STILL = 1e20
"""A frequency that is divided by more than this stands for no rotation."""


@dataclass(frozen=True)
class Architecture:
    fields: Callable[[Metadata, Fields], Fields] = lambda data, config: {}
    """Returns the changes to the config that all architectures share."""
    names: Mapping[str, str] = field(default_factory=dict)
    """These tensors have other names than in most architectures."""
    interleaved: bool = False
    """A head's rotated pairs lie side by side in q and k. Ours are half a head apart."""
    norms_plus_one: bool = False
    """The file holds what a norm multiplies by, and transformers one less."""
    is_spare: Callable[[Fields, int, str], bool] = lambda config, block, name: False
    """Whether a tensor of a block may go unread."""


def _llama(data: Metadata, config: Fields) -> Fields:
    return {"model_type": "mistral" if config["sliding_window"] else "llama"}


def _mistral3(data: Metadata, config: Fields) -> Fields:
    """Ministral 3's files give the gain by which it scales queries, and Mistral Small's do not."""
    gain = data.get("attention.temperature_scale")
    scaling = {"llama_4_scaling_beta": gain} if gain else {}
    return {"rope_scaling": config["rope_scaling"] | scaling}


def _qwen_vl(model_type: str, data: Metadata, config: Fields) -> Fields:
    """Text has one position for all sections, and only images add to the first layers."""
    data.get("rope.dimension_sections")
    data.get("n_deepstack_layers")
    return {"model_type": model_type}


def _smollm3(data: Metadata, config: Fields) -> Fields:
    return {"no_rope_layers": data.by_layer("attention.rope_pattern")}


def _routing(data: Metadata, gating: tuple[int, ...] = (0, SOFTMAX)) -> dict[str, Any]:
    data.require("expert_gating_func", *gating)
    data.require("expert_weights_norm", True)
    for key in ("expert_weights_scale", "expert_group_count", "expert_group_used_count"):
        data.require(key, 0, 1)
    return {
        "num_experts_per_tok": data.typed("expert_used_count", int),
        "moe_intermediate_size": data.get("expert_feed_forward_length"),
        "norm_topk_prob": True,
    }


def _granite(data: Metadata, config: Fields) -> Fields:
    data.require("rope.scaling.finetuned", True)  # Granite's files switch rotation off with it.
    multipliers = {
        "embedding_multiplier": data.get("embedding_scale") or None,
        "attention_multiplier": data.get("attention.scale")
        or 1 / math.sqrt(max(config["head_dim"], 1)),
        "residual_multiplier": data.get("residual_scale") or None,
        "logits_scaling": data.get("logit_scale") or None,
    }
    if not config["num_experts"]:
        for key in GRANITE4_LEFTOVERS:
            data.get(f"ssm.{key}")
        # In Granite 4, the shared expert is the whole MLP.
        inner = data.get("expert_shared_feed_forward_length") or config["intermediate_size"]
        return multipliers | {"intermediate_size": inner} | {"model_type": "granite"}
    data.require("expert_shared_feed_forward_length", 0)
    experts = {"num_local_experts": config["num_experts"], "num_experts": None}
    return multipliers | _routing(data) | experts | {"model_type": "granitemoe"}


def _qwen3_moe(data: Metadata, config: Fields) -> Fields:
    return _routing(data) | {"model_type": "qwen3_moe"}


def _qwen3_vl_moe(data: Metadata, config: Fields) -> Fields:
    return {**_routing(data), **_qwen_vl("qwen3_vl_moe", data, config)}


def _qwen3_5(data: Metadata, config: Fields) -> dict[str, Any]:
    """The MTP head is a block after the last layer."""
    heads = data.typed("nextn_predict_layers", int, 0)
    layers = data.typed("block_count", int) - heads
    has_head = data.has_tensor(f"blk.{layers}.nextn.eh_proj.weight")
    if has_head and not any(name.startswith("blk.0.") for name in data.file.tensors):
        raise ModelError(f"{data.file.path} holds only an MTP head; name the model's own file")
    own_tables = data.has_tensor("nextn.embed_tokens.weight", "nextn.shared_head_head.weight")
    recurrent = data.by_layer("attention.recurrent_layers")
    value_heads = data.typed("ssm.time_step_rank", int)
    data.get("rope.dimension_sections")  # Text has one position for all sections.
    return {
        "model_type": "qwen3_5",
        "num_hidden_layers": layers,
        HEAD_BLOCKS: heads,
        "mtp_num_hidden_layers": int(has_head and not own_tables),
        "layer_types": recurrent and [RECURRENT if is_so else FULL for is_so in recurrent],
        "full_attention_interval": data.get("full_attention_interval"),
        "linear_conv_kernel_dim": data.typed("ssm.conv_kernel", int),
        "linear_num_key_heads": data.typed("ssm.group_count", int),
        "linear_key_head_dim": data.typed("ssm.state_size", int),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": data.typed("ssm.inner_size", int) // max(value_heads, 1),
    }


def _qwen3_5_moe(data: Metadata, config: Fields) -> Fields:
    shared = {"shared_expert_intermediate_size": data.get("expert_shared_feed_forward_length")}
    return _qwen3_5(data, config) | _routing(data) | shared | {"model_type": "qwen3_5_moe"}


def _qwen4(data: Metadata, config: Fields) -> Fields:
    return {**_qwen3_5_moe(data, config), **qwen4.own_fields(data)}


def _is_unused_head(config: Fields, block: int, name: str) -> bool:
    """Only the first head runs, and only if it has no tables of its own."""
    layers = config["num_hidden_layers"]
    return block in range(layers + config["mtp_num_hidden_layers"], layers + config[HEAD_BLOCKS])


def _gemma3(data: Metadata, config: Fields) -> Fields:
    if ROPE_GAIN in config["rope_scaling"]:
        data.refuse("rope.scaling.attn_factor")
    sliding = data.by_layer(WINDOW_PATTERN)
    if not config["sliding_window"]:
        windows: dict[str, Any] = {"sliding_window_pattern": 1}
    elif sliding:
        windows = {"layer_types": _layer_types(sliding)}
    else:
        windows = {"sliding_window_pattern": data.get(WINDOW_PATTERN)}
    # No field gives the scale of attention. Only the 27B's is not that of its head size.
    scalar = config["head_dim"]
    if config["num_hidden_layers"] == GEMMA3_27B_LAYERS:
        scalar = config["hidden_size"] // max(config["num_attention_heads"], 1)
    base = data.get("rope.freq_base_swa")
    return windows | {"query_pre_attn_scalar": scalar, "rope_local_base_freq": base}


def _gemma4(data: Metadata, config: Fields) -> Fields:
    sliding = data.by_layer(WINDOW_PATTERN)
    if not sliding or sliding[-1]:
        data.refuse(f"{WINDOW_PATTERN} of {sliding!r:.80}")
    head_dim = data.typed("attention.key_length_swa", int)
    data.get("attention.value_length_swa")  # The tensors' shapes bear it out.
    kv_heads = data.by_layer("attention.head_count_kv")
    kv_heads = kv_heads or [config["num_key_value_heads"]] * len(sliding)
    heads = [
        {"head_dim": head_dim if slides else config["head_dim"], "num_key_value_heads": count}
        for slides, count in zip(sliding, kv_heads, strict=True)
    ]
    widths = data.by_layer("feed_forward_length") or [config["intermediate_size"]]
    full = f"blk.{[bool(slides) for slides in sliding].index(False)}."
    rotated = data.typed("rope.dimension_count_swa", int, head_dim)
    local = {
        "rope_theta": data.typed("rope.freq_base_swa", float, 1e4),
        "partial_rotary_factor": rotary_factor(rotated, head_dim),
    }
    fields = heads[0] | {
        "layer_types": _layer_types(sliding),
        "per_layer_config": {str(layer): shape for layer, shape in enumerate(heads)},
        "attention_k_eq_v": not data.has_tensor(f"{full}attn_v.weight", f"{full}attn_qkv.weight"),
        "num_kv_shared_layers": data.get("attention.shared_kv_layers"),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": data.get("embedding_length_per_layer_input") or 0,
        "vocab_size_per_layer_input": config["vocab_size"],
        "rope_parameters": {SLIDING: local, FULL: _proportional_rope(data, config)},
        **dict.fromkeys(("rope_scaling", "rope_theta", "partial_rotary_factor")),
    }
    if not config["num_experts"]:
        return fields
    experts = {"enable_moe_block": True, "top_k_experts": data.get("expert_used_count")}
    return fields | _routing(data) | experts


def _proportional_rope(data: Metadata, config: Fields) -> Fields:
    """The file stops the slower pairs of a head by dividing their frequencies by a huge number."""
    data.file.tensor("rope_freqs.weight", (config["head_dim"] // 2,))
    data.require("rope.scaling.attn_factor", 1)
    divisors = config["rope_scaling"]["short_factor"]
    turning = divisors.count(1)
    if not all(divisor > STILL for divisor in divisors[turning:]):
        data.refuse("a rope_freqs.weight that slows a rotation without stopping it")
    return {
        "rope_type": "proportional",
        "rope_theta": config["rope_theta"],
        "partial_rotary_factor": rotary_factor(2 * turning, config["head_dim"]),
    }


def _is_for_shared_cache(config: Fields, block: int, name: str) -> bool:
    """Layers that read another's cache were published with weights for their own."""
    layers = config["num_hidden_layers"]
    shares = layers - (config["num_kv_shared_layers"] or 0) <= block < layers
    return shares and name in ("attn_k", "attn_v", "attn_k_norm", "attn_qkv")


def _gpt_oss(data: Metadata, config: Fields) -> Fields:
    """Early files do not say that its YaRN leaves the ends of the ramp unrounded."""
    data.require("rope.freq_base_swa", config["rope_theta"])
    sliding, scaling = data.by_layer(WINDOW_PATTERN), config["rope_scaling"]
    if not sliding:
        data.require(WINDOW_PATTERN, 2)
    experts = _routing(data)
    return experts | {
        "model_type": "gpt_oss",
        "intermediate_size": experts["moe_intermediate_size"] or config["intermediate_size"],
        "layer_types": sliding and _layer_types(sliding),
        "rope_scaling": scaling | {"truncate": bool(scaling["truncate"])},
    }


def _lfm(data: Metadata, config: Fields, sliding: list[Any] | None = None) -> dict[str, Any]:
    """A layer with no KV heads is a convolution."""
    if not (counts := data.by_layer("attention.head_count_kv")):
        data.refuse("an attention.head_count_kv that is not one number a layer")
    if len(heads := set(counts) - {0}) > 1:
        data.refuse("an attention.head_count_kv that differs between attention layers")
    if not sliding:
        data.require("attention.sliding_window", 0)
    kinds = _layer_types(sliding or [False] * len(counts))
    return {
        "num_key_value_heads": min(heads, default=1),
        "layer_types": [kind if n else CONV for kind, n in zip(kinds, counts, strict=True)],
        "conv_L_cache": data.typed("shortconv.l_cache", int),
        "conv_bias": data.has_tensor(".shortconv.conv.bias"),
        "block_auto_adjust_ff_dim": False,
    }


def _lfm2_moe(data: Metadata, config: Fields) -> Fields:
    own = {
        "model_type": "lfm2_moe",
        "num_dense_layers": data.typed("leading_dense_block_count", int, 0),
        "use_expert_bias": data.has_tensor(".exp_probs_b.bias"),
    }
    return _lfm(data, config) | _routing(data, (SIGMOID,)) | own


def _lfm3(data: Metadata, config: Fields) -> Fields:
    local = {"rope_theta": data.typed("rope.freq_base_swa", float)}
    data.require("rope.dimension_count", config["head_dim"])
    return _lfm(data, config, data.by_layer(WINDOW_PATTERN)) | {
        "use_sandwich_norm": data.has_tensor(".post_ffw_norm.weight"),
        "use_attention_gate": data.has_tensor(".attn_gate.weight"),
        "rope_parameters": {SLIDING: local, FULL: _proportional_rope(data, config)},
        **dict.fromkeys(("rope_scaling", "rope_theta", "partial_rotary_factor")),
    }


def _layer_types(sliding: list[Any]) -> list[str]:
    return [SLIDING if slides else FULL for slides in sliding]


POST_NORM = {"post_attention_layernorm": "post_attention_norm"}
LFM2_NORM = {"model.embedding_norm": "token_embd_norm"}
ARCHITECTURES = {
    "llama": Architecture(_llama, interleaved=True),  # Mistral's files say llama too.
    "qwen2": Architecture(),
    "qwen3": Architecture(),
    "qwen3moe": Architecture(_qwen3_moe),
    "qwen35": Architecture(_qwen3_5, POST_NORM, norms_plus_one=True, is_spare=_is_unused_head),
    "qwen35moe": Architecture(
        _qwen3_5_moe, POST_NORM, norms_plus_one=True, is_spare=_is_unused_head
    ),
    "qwen4exp": Architecture(_qwen4, norms_plus_one=True, is_spare=_is_unused_head),
    "qwen2vl": Architecture(partial(_qwen_vl, "qwen2_5_vl")),
    "qwen3vl": Architecture(partial(_qwen_vl, "qwen3_vl")),
    "qwen3vlmoe": Architecture(_qwen3_vl_moe),
    "mistral3": Architecture(_mistral3, interleaved=True),
    "phi3": Architecture(),
    "smollm3": Architecture(_smollm3, interleaved=True),
    "granite": Architecture(_granite, interleaved=True),
    "granitemoe": Architecture(_granite, interleaved=True),
    "gemma3": Architecture(_gemma3, POST_NORM, norms_plus_one=True),
    "gemma4": Architecture(_gemma4, POST_NORM, is_spare=_is_for_shared_cache),
    "gpt-oss": Architecture(_gpt_oss, POST_NORM),
    "lfm2": Architecture(_lfm, LFM2_NORM),
    "lfm2moe": Architecture(_lfm2_moe, LFM2_NORM),
    "lfm3": Architecture(_lfm3),
}


def check_architecture(architecture: str, file: object) -> None:
    if architecture not in ARCHITECTURES:
        raise ModelError(
            f"the architecture {architecture!r:.80} of {file} is not supported; "
            f"QSpec runs GGUF files of these: {', '.join(ARCHITECTURES)}"
        )
