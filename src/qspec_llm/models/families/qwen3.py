"""Qwen3, dense or with experts: queries and keys are normed head by head."""

from dataclasses import replace
from typing import Any

from qspec_llm.core.errors import ModelError
from qspec_llm.core.program import Program
from qspec_llm.models.builder import MAX_EXPERTS, Builder
from qspec_llm.models.config import MAX_POSITIONS, Config
from qspec_llm.models.decoder import Traits, decoder
from qspec_llm.models.families.qwen2 import late_windows


def qwen3(config: Config, max_model_len: int | None) -> Program:
    config = config.with_defaults(max_position_embeddings=32768, head_dim=128)
    return decoder(config, replace(_traits(config), window=late_windows(config)), max_model_len)


def qwen3_vl(config: Config, max_model_len: int | None) -> Program:
    config = config.with_defaults(max_position_embeddings=128000, head_dim=128, rope_theta=5e5)
    return decoder(config, replace(_traits(config), rope_sections=True), max_model_len)


def qwen3_vl_moe(config: Config, max_model_len: int | None) -> Program:
    """It always divides the chosen experts' shares by their sum, and never has a window."""
    config = config.with_defaults(
        max_position_embeddings=128000,
        rope_theta=5e5,
        moe_intermediate_size=1408,
        num_experts=config.fields.get("num_local_experts", 60),
        num_experts_per_tok=4,
    )
    config.require("norm_topk_prob", True)
    config.require("use_sliding_window", False)
    return qwen3_moe(config.changed(norm_topk_prob=True), max_model_len, rope_sections=True)


def qwen3_moe(config: Config, max_model_len: int | None, rope_sections: bool = False) -> Program:
    config = config.with_defaults(
        max_position_embeddings=32768,
        moe_intermediate_size=768,
        num_experts=config.fields.get("num_local_experts", 128),
        num_experts_per_tok=8,
    )
    step, dense = config.size("decoder_sparse_step", 1), config.fields.get("mlp_only_layers", [])
    if not isinstance(dense, list):
        raise ModelError(f"the model's mlp_only_layers of {dense!r:.80} is not a list")
    window = 0
    if config.flag("use_sliding_window") and "sliding_window" not in config.nulls:
        window = config.size("sliding_window", 4096, MAX_POSITIONS)
    traits = replace(
        _traits(config),
        window=lambda layer: window,
        sparse=lambda layer: layer not in dense and (layer + 1) % step == 0,
        add_experts=add_experts,
        rope_sections=rope_sections,
        reads=("num_experts", "num_local_experts"),
    )
    return decoder(config, traits, max_model_len)


def add_experts(model: Builder, at: str, norm: str | None, **options: Any) -> None:
    """`options` are those of `Builder.experts`."""
    config = model.config
    router = {"gate": config.size("num_experts", limit=MAX_EXPERTS)}
    model.experts(
        f"{at}mlp.experts.",
        model.linear(f"{at}mlp.", router, model.source, "scores", norm=norm, delicate=True),
        config.size("num_experts_per_tok"),
        config.size("moe_intermediate_size"),
        norm,
        among_chosen=config.flag("norm_topk_prob"),
        **options,
    )


def _traits(config: Config) -> Traits:
    bias = config.flag("attention_bias")
    return Traits(qkv_bias=bias, output_bias=bias, head_norms=True)


TYPES = {
    "qwen3": qwen3,
    "qwen3_moe": qwen3_moe,
    "qwen3_vl": qwen3_vl,
    "qwen3_vl_text": qwen3_vl,
    "qwen3_vl_moe": qwen3_vl_moe,
    "qwen3_vl_moe_text": qwen3_vl_moe,
}
