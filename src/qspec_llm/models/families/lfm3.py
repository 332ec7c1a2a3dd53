"""LFM3: LFM2 with windows in some layers, a gate on each head, and a norm after each block."""

from qspec_llm.core.ops import Activation, Gate, Rope
from qspec_llm.core.program import Program
from qspec_llm.models.builder import HIDDEN, Builder, Heads
from qspec_llm.models.config import Config
from qspec_llm.models.decoder import FULL, SLIDING, refuse_foreign_fields
from qspec_llm.models.families.gemma3 import add_normed, rope_fields, window_of
from qspec_llm.models.families.lfm2 import CONV, FINAL_NORM, convolve, gate_and_up, start
from qspec_llm.models.rope import rotary

DEFAULTS = {
    "head_dim": 128,
    "sliding_window": 256,
    "rope_parameters": {FULL: {"partial_rotary_factor": 0.5}, SLIDING: {"rope_theta": 1e4}},
}
PATTERN = (SLIDING, CONV, FULL, CONV)


def lfm3(config: Config, max_model_len: int | None) -> Program:
    refuse_foreign_fields(config)
    config.require("rope_scaling", {})
    model = start(config.with_defaults(**DEFAULTS))
    config = model.config
    kinds = config.layer_types(PATTERN, lambda i: PATTERN[i % len(PATTERN)] if i else CONV)
    full, positions = rotary(_rope_config(config, FULL), Heads.of(config).dim, False, max_model_len)
    sliding, _ = rotary(_rope_config(config, SLIDING), Heads.of(config).dim, False, None)

    def add_block(name: str, source: int, norm: str, bias: bool = False) -> None:
        if config.flag("use_sandwich_norm", True):
            output = model.linear(name, {"": model.hidden}, source, "block", bias=bias)
            add_normed(model, output, norm)
        else:
            model.add_to_hidden(name, source, bias=bias)

    for layer, kind in enumerate(kinds):
        at = f"model.layers.{layer}."
        if kind == CONV:
            name, bias, mixed = "conv.out_proj", "conv_bias", convolve(model, at, taps=7)
        else:
            name, bias = "self_attn.o_proj", "attention_bias"
            mixed = _attend(model, at, full if kind == FULL else sliding, window_of(config, kind))
        add_block(at + name, mixed, f"{at}post_operator_norm", config.flag(bias))
        add_block(f"{at}feed_forward.w2", gate_and_up(model, at), f"{at}post_ffn_norm")
    return model.finish(positions, FINAL_NORM)


def _attend(model: Builder, at: str, rope: Rope, window: int) -> int:
    config, heads = model.config, Heads.of(model.config)
    norm, at = f"{at}operator_norm.weight", f"{at}self_attn."
    qkv = {"q_proj": heads.queries, "k_proj": heads.keys, "v_proj": heads.keys}
    attended = model.attend(
        model.linear(at, qkv, HIDDEN, "qkv", norm=norm, bias=config.flag("attention_bias")),
        heads,
        model.cache(heads, window),
        rope,
        query_norm=f"{at}q_norm.weight",
        key_norm=f"{at}k_norm.weight",
    )
    if config.flag("use_attention_gate", True):
        gates = model.linear(at, {"g_proj": heads.count}, HIDDEN, "gates", norm=norm, delicate=True)
        model.add(Gate(gates, attended, Activation.SIGMOID))
    return attended


def _rope_config(config: Config, kind: str) -> Config:
    """The published configs say "default" for a partial rotation that stops the slowest pairs.

    The model's own code and llama.cpp read it so, and transformers calls that "proportional".
    """
    fields = dict(rope_fields(config, kind))
    if fields.get("rope_type", fields.get("type", "default")) == "default":
        fields |= {"rope_type": "proportional", "factor": None}
    return config.changed(rope_scaling=fields, rope_parameters=None)


TYPES = {"lfm3": lfm3}
