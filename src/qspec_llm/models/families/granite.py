"""Granite, dense or with experts: Llama with four multipliers."""

from dataclasses import replace

from qspec_llm.core.program import Program
from qspec_llm.models.builder import HIDDEN, MAX_EXPERTS, Builder
from qspec_llm.models.config import Config
from qspec_llm.models.decoder import Traits, decoder

MULTIPLIERS = (
    "embedding_multiplier",
    "attention_multiplier",
    "residual_multiplier",
    "logits_scaling",
)


def granite(config: Config, max_model_len: int | None) -> Program:
    config = config.with_defaults(max_position_embeddings=2048)
    traits = replace(_traits(config), mlp_bias=config.flag("mlp_bias"))
    return decoder(config, traits, max_model_len)


def granite_moe(config: Config, max_model_len: int | None) -> Program:
    config = config.with_defaults(max_position_embeddings=2048)
    config.require("shared_intermediate_size", 0)
    traits = replace(
        _traits(config),
        sparse=lambda layer: True,
        add_experts=_add_experts,
        reads=(*MULTIPLIERS, "num_local_experts"),
    )
    return decoder(config, traits, max_model_len)


def _traits(config: Config) -> Traits:
    embedding, attention, residual, logits = (config.factor(name, 1) for name in MULTIPLIERS)
    bias = config.flag("attention_bias")
    return Traits(
        qkv_bias=bias,
        output_bias=bias,
        embedding_scale=embedding,
        attention_divisor=1 / attention,
        residual_scale=residual,
        logit_scale=1 / logits,
        reads=MULTIPLIERS,
    )


def _add_experts(model: Builder, at: str, norm: str) -> None:
    config, at = model.config, f"{at}block_sparse_moe."
    router = {"router": config.size("num_local_experts", 8, MAX_EXPERTS)}
    model.experts(
        f"{at}experts.",
        model.linear(at, router, HIDDEN, "scores", norm=norm, delicate=True),
        config.size("num_experts_per_tok", 2),
        config.size("intermediate_size"),
        norm,
        scale=config.factor("residual_multiplier", 1),
    )


TYPES = {"granite": granite, "granitemoe": granite_moe}
