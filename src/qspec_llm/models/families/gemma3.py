"""Gemma 3: norms before and after each block, and a window in five layers of six."""

import math
from collections.abc import Mapping
from typing import Any

from qspec_llm.core.errors import ModelError
from qspec_llm.core.ops import Epilogue, Norm
from qspec_llm.core.program import Program
from qspec_llm.models.builder import HIDDEN, Builder, Heads, activation_of
from qspec_llm.models.config import MAX_POSITIONS, Config
from qspec_llm.models.decoder import FULL, SLIDING, refuse_foreign_fields
from qspec_llm.models.rope import rotary

DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "sliding_window": 4096,
}
"""The published configs leave out whatever equals these."""


def gemma3(config: Config, max_model_len: int | None) -> Program:
    config = config.with_defaults(**DEFAULTS)
    refuse_foreign_fields(config, "final_logit_softcapping")
    model, heads = start(config), Heads.of(config)
    pattern = config.size("sliding_window_pattern", 6)
    kinds = config.layer_types((FULL, SLIDING), lambda i: SLIDING if (i + 1) % pattern else FULL)
    full, positions = rotary(_rope_config(config, FULL), heads.dim, False, max_model_len)
    sliding, _ = rotary(_rope_config(config, SLIDING), heads.dim, False, None)
    qkv = {"q_proj": heads.queries, "k_proj": heads.keys, "v_proj": heads.keys}
    bias = config.flag("attention_bias")

    for layer, kind in enumerate(kinds):
        at = f"model.layers.{layer}."
        attention, norm = f"{at}self_attn.", f"{at}input_layernorm.weight"
        attended = model.attend(
            model.linear(attention, qkv, HIDDEN, "qkv", norm=norm, bias=bias),
            heads,
            model.cache(heads, window_of(config, kind)),
            full if kind == FULL else sliding,
            math.sqrt(config.factor("query_pre_attn_scalar", 256)),
            query_norm=f"{attention}q_norm.weight",
            key_norm=f"{attention}k_norm.weight",
        )
        output = model.linear(attention, {"o_proj": model.hidden}, attended, "block", bias=bias)
        add_normed(model, output, f"{at}post_attention_layernorm")
        output = mlp(model, at, config.size("intermediate_size"))
        add_normed(model, output, f"{at}post_feedforward_layernorm")
    # Its scaling of positions is already counted in max_position_embeddings.
    positions = min(positions, config.size("max_position_embeddings"))
    return model.finish(positions, cap=logit_cap(config), norm_offset=1.0)


def start(config: Config) -> Builder:
    model = Builder(config, activation_of(config, "hidden_activation", "gelu_pytorch_tanh"))
    model.embed(math.sqrt(model.hidden))
    return model


def mlp(model: Builder, at: str, size: int) -> int:
    inner = model.gate_and_up(f"{at}mlp.", size, f"{at}pre_feedforward_layernorm.weight")
    return model.linear(f"{at}mlp.", {"down_proj": model.hidden}, inner, "block")


def add_normed(model: Builder, source: int, norm: str, target: int = HIDDEN) -> None:
    model.add(Norm(source, target, f"{norm}.weight", Epilogue.ADD))


def window_of(config: Config, kind: str) -> int:
    return config.size("sliding_window", limit=MAX_POSITIONS) if kind == SLIDING else 0


def logit_cap(config: Config) -> float | None:
    capped = config.fields.get("final_logit_softcapping")
    return config.factor("final_logit_softcapping") if capped else None


def rope_fields(config: Config, kind: str) -> Mapping[str, Any]:
    """The part of rope_parameters for one kind of layer."""
    given = config.fields.get("rope_parameters", {})
    fields = given.get(kind) or {} if isinstance(given, dict) else None
    if not isinstance(fields, dict) or given.keys() - {FULL, SLIDING}:
        raise ModelError(f"the model's rope_parameters of {given!r:.80} is not supported")
    return fields


def _rope_config(config: Config, kind: str) -> Config:
    """Older configs have rope_scaling and rope_theta for full layers, and one base for the rest."""
    fields, theta = rope_fields(config, kind), config.number("rope_local_base_freq", 1e4)
    if kind == FULL:
        scaling, theta = config.fields.get("rope_scaling", {}), config.number("rope_theta", 1e6)
        fields = {**fields, **scaling} if isinstance(scaling, dict) else scaling
    return config.changed(rope_scaling=fields, rope_parameters=None, rope_theta=theta)


TYPES = {"gemma3": gemma3, "gemma3_text": gemma3}
