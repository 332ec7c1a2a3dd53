"""LFM2, dense or with experts. Most layers have a short convolution in place of attention."""

from qspec_llm.core.errors import ModelError
from qspec_llm.core.ops import Epilogue, ShortConv
from qspec_llm.core.program import Program
from qspec_llm.models.builder import HIDDEN, MAX_EXPERTS, Builder, Heads, activation_of
from qspec_llm.models.config import Config
from qspec_llm.models.decoder import FULL, refuse_foreign_fields
from qspec_llm.models.rope import rotary

CONV = "conv"
MAX_TAPS = 64
FINAL_NORM = "model.embedding_norm.weight"


def dense(config: Config, max_model_len: int | None) -> Program:
    refuse_foreign_fields(config)
    inner = config.size("block_ff_dim", config.fields.get("intermediate_size"))
    if config.flag("block_auto_adjust_ff_dim", True):
        inner = int(config.factor("block_ffn_dim_multiplier", 1) * (2 * inner // 3))
        inner += -inner % config.size("block_multiple_of", 256)
    return _program(config.changed(intermediate_size=inner), None, max_model_len)


def with_experts(config: Config, max_model_len: int | None) -> Program:
    refuse_foreign_fields(config, "num_experts")
    return _program(config, config.size("num_dense_layers", 2, least=0), max_model_len)


def start(config: Config) -> Builder:
    """Gives the settings that all LFM models share the names that they have in other families."""
    if "Bidirectional" in str(config.fields.get("architectures")):
        raise ModelError(
            "this LFM model is an encoder, whose attention and convolutions look both ways, which "
            "is not supported; the causal ones run, such as LiquidAI/LFM2.5-350M"
        )
    config.require("block_use_swiglu", True)
    config.require("use_pos_enc", True)
    tied = config.flag("tie_word_embeddings", True) and config.flag("tie_embedding", True)
    config = config.changed(
        rms_norm_eps=config.number("norm_eps", config.fields.get("rms_norm_eps", 1e-5)),
        tie_word_embeddings=tied,
    ).with_defaults(max_position_embeddings=128000, rope_theta=config.fields.get("theta", 1e6))
    model = Builder(config, activation_of(config, "hidden_act", "silu", "swish"))
    model.embed()
    return model


def convolve(model: Builder, at: str, taps: int) -> int:
    """Adds a convolution layer up to its output matrix, and returns what that reads."""
    norm, at, bias = f"{at}operator_norm.weight", f"{at}conv.", model.config.flag("conv_bias")
    mixed = model.linear(at, {"in_proj": 3 * model.hidden}, HIDDEN, "mixed", norm=norm, bias=bias)
    target = model.buffer("attended", model.hidden)
    taps = model.config.size("conv_L_cache", taps, MAX_TAPS)
    vectors = f"{at}conv.weight", f"{at}conv.bias" if bias else None
    model.add(ShortConv(mixed, target, taps, *vectors, gated=True))
    return target


def gate_and_up(model: Builder, at: str) -> int:
    outputs = dict.fromkeys(("w1", "w3"), model.config.size("intermediate_size"))
    options = {"norm": f"{at}ffn_norm.weight", "epilogue": Epilogue.GATED}
    return model.linear(f"{at}feed_forward.", outputs, HIDDEN, "inner", **options)


def _program(config: Config, dense_layers: int | None, max_model_len: int | None) -> Program:
    """The layers after the first `dense_layers` have experts."""
    model = start(config)
    config, heads = model.config, Heads.of(config)
    rope, positions = rotary(config, heads.dim, False, max_model_len)
    attending = config.fields.get("full_attn_idxs", range(model.layers))
    if not isinstance(attending, list | range):
        raise ModelError(f"the model's full_attn_idxs of {attending!r:.80} is not a list")
    kinds = config.layer_types((FULL, CONV), lambda layer: FULL if layer in attending else CONV)
    qkv = {"q_proj": heads.queries, "k_proj": heads.keys, "v_proj": heads.keys}

    for layer, kind in enumerate(kinds):
        at = f"model.layers.{layer}."
        if kind == CONV:
            mixed = convolve(model, at, taps=3)
            model.add_to_hidden(f"{at}conv.out_proj", mixed, bias=config.flag("conv_bias"))
        else:
            attention = f"{at}self_attn."
            attended = model.attend(
                model.linear(attention, qkv, HIDDEN, "qkv", norm=f"{at}operator_norm.weight"),
                heads,
                model.cache(heads),
                rope,
                query_norm=f"{attention}q_layernorm.weight",
                key_norm=f"{attention}k_layernorm.weight",
            )
            model.add_to_hidden(f"{attention}out_proj", attended)
        if dense_layers is None or layer < dense_layers:
            model.add_to_hidden(f"{at}feed_forward.w2", gate_and_up(model, at))
        else:
            _add_experts(model, f"{at}feed_forward.", f"{at}ffn_norm.weight")
    return model.finish(positions, FINAL_NORM)


def _add_experts(model: Builder, at: str, norm: str) -> None:
    config = model.config
    router = {"gate": config.size("num_experts", 32, MAX_EXPERTS)}
    model.experts(
        f"{at}experts.",
        model.linear(at, router, HIDDEN, "scores", norm=norm, delicate=True),
        config.size("num_experts_per_tok", 4),
        config.size("moe_intermediate_size", 1792),
        norm,
        scale=config.factor("routed_scaling_factor", 1),
        among_chosen=config.flag("norm_topk_prob", True),
        sigmoid=True,
        choice_bias=f"{at}expert_bias" if config.flag("use_expert_bias", True) else None,
    )


TYPES = {"lfm2": dense, "lfm2_moe": with_experts}
