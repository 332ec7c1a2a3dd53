"""The frequencies of rotary position embeddings, and the ways of stretching them."""

import math
from typing import NamedTuple

import numpy as np

from qspec_llm.core import arithmetic
from qspec_llm.core.arithmetic import Doubles
from qspec_llm.core.assets import ROPE_GAIN
from qspec_llm.core.errors import ModelError
from qspec_llm.core.ops import Rope
from qspec_llm.models.config import MAX_POSITIONS, Config

STRETCHED = ("llama3", "yarn", "longrope")
"""The scalings that start from an original length."""
ORIGINAL = "original_max_position_embeddings"
YARN_FIELDS = ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate")
FIELDS = {
    "default": (),
    "linear": ("factor",),
    "proportional": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", *YARN_FIELDS),
    "longrope": ("factor", "attention_factor", "short_factor", "long_factor"),
}
"""What each scaling reads, beyond the fields that all share."""
SHARED_FIELDS = ("type", "rope_type", "rope_theta", "partial_rotary_factor", ORIGINAL, ROPE_GAIN)
SECTION_FIELDS = ("mrope_section", "mrope_interleaved")
QUERY_SCALING = "llama_4_scaling_beta"


class Rotary(NamedTuple):
    rope: Rope
    positions: int


def rotary(
    config: Config, head_dim: int, partial: bool, max_model_len: int | None, sections: bool = False
) -> Rotary:
    """`partial` and `sections` say whether the family knows these kinds of rotation."""
    rope, kind = _settings(config)
    if not sections:
        rope.require("mrope_section", None)
    if not partial and kind != "proportional":
        rope.require("partial_rotary_factor", 1)
    width = int(head_dim * rope.number("partial_rotary_factor", 1))
    theta = rope.number("rope_theta", 10000)
    if width % 2 or not 0 < width <= head_dim or theta <= 1:
        raise ModelError(
            f"the model's rope_theta ({theta:g}) must be above 1, and its partial_rotary_factor "
            f"must leave an even part of a head ({width} of {head_dim})"
        )
    frequencies, scale = _frequencies(theta, width), 1.0
    positions = config.size("max_position_embeddings", limit=MAX_POSITIONS)
    original = rope.size(ORIGINAL, positions, MAX_POSITIONS, least=2) if kind in STRETCHED else 0
    with np.errstate(all="ignore"):
        if kind == "linear":
            frequencies /= rope.number("factor")
            positions = max(positions, int(positions * rope.number("factor")))
        elif kind == "proportional":
            # Pairs lie half a whole head apart, and only the fastest of them turn.
            frequencies = _frequencies(theta, head_dim)
            frequencies /= rope.number("factor", 1)
            frequencies[width // 2 :] = 0
        elif kind == "llama3":
            frequencies = _llama3(rope, frequencies, original)
        elif kind == "yarn":
            factor = rope.number("factor", positions / original)
            frequencies, scale = _yarn(rope, frequencies, original, factor, theta)
            positions = max(positions, int(original * factor))
        elif kind == "longrope":
            # Chosen once: switching as a sequence grows would make keys depend on chunking.
            long = (max_model_len or positions) > original
            frequencies /= rope.numbers("long_factor" if long else "short_factor", width // 2)
            factor = max(rope.number("factor", positions / original), 1)
            growth = arithmetic.log(factor) / arithmetic.log(original)
            scale = rope.number("attention_factor", math.sqrt(1 + growth))
    scale *= rope.number(ROPE_GAIN, 1)
    if not (np.all(frequencies < 1e6) and scale < 1e6):
        raise ModelError(f"the model's {kind} rope_scaling gives rotations that are out of range")
    return Rotary(Rope(tuple(frequencies.tolist()), scale), min(positions, MAX_POSITIONS))


def unread_fields(config: Config) -> list[str]:
    """RoPE settings that neither QSpec nor transformers applies, though another engine may."""
    if _by_layer(config.fields.get("rope_parameters")):
        return []
    rope, kind = _settings(config)
    known = (*SHARED_FIELDS, *SECTION_FIELDS, *FIELDS[kind], "finetuned")
    if config.fields["model_type"] in ("mistral3", "ministral3"):
        known += (QUERY_SCALING, "max_position_embeddings")
    return [name for name, value in rope.fields.items() if name not in known and value != 1]


def _settings(config: Config) -> tuple[Config, str]:
    """The RoPE fields under every spelling, with the precedence that transformers gives them."""
    given = config.fields.get("rope_scaling") or config.fields.get("rope_parameters") or {}
    if not isinstance(given, dict) or _by_layer(given):
        raise ModelError(f"the model's rope_scaling of {given!r:.80} is not supported")
    fields = {name: config.fields.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    fields |= Config(given).fields
    if ORIGINAL in config.fields:
        fields[ORIGINAL] = config.fields[ORIGINAL]
    kind = fields.get("rope_type", fields.get("type", "default"))
    if kind == "mrope":  # Text has one position for all sections, so nothing is scaled.
        kind = "default"
    if kind in ("su", "yarn") and "long_factor" in fields:  # Phi-3's earlier names.
        kind = "longrope"
    if not isinstance(kind, str) or kind not in FIELDS:
        raise ModelError(
            f"the model's rope_scaling has the rope_type {kind!r:.80}, which is not supported; "
            f"QSpec runs: {', '.join(FIELDS)}"
        )
    rope = Config(fields)
    for name in ("long_mscale", "short_mscale"):
        rope.require(name, None)
    return rope, kind


def _by_layer(given: object) -> bool:
    return isinstance(given, dict) and any(isinstance(value, dict) for value in given.values())


def _frequencies(theta: float, width: int) -> Doubles:
    return arithmetic.power(theta, -np.arange(0, width, 2) / width)


def _llama3(rope: Config, frequencies: Doubles, original: int) -> Doubles:
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high < low:
        raise ModelError("the model's high_freq_factor is below its low_freq_factor")
    turns = original * frequencies / (2 * math.pi)
    return _slowed(frequencies, rope.number("factor"), (high - turns) / (high - low))


def _yarn(
    rope: Config, frequencies: Doubles, original: int, factor: float, theta: float
) -> tuple[Doubles, float]:
    pairs = len(frequencies)
    # The pairs that turn beta_fast and beta_slow times over the original context.
    first, last = (
        pairs
        * (arithmetic.log(original / (2 * math.pi)) - arithmetic.log(turns))
        / arithmetic.log(theta)
        for turns in (rope.number("beta_fast", 32), rope.number("beta_slow", 1))
    )
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0.0), min(last, 2.0 * pairs - 1)
    share = (np.arange(pairs) - float(first)) / float(last - first or 0.001)

    growth = 0.1 * arithmetic.log(max(factor, 1))
    scale = 1 + growth
    if rope.fields.get("mscale") and rope.fields.get("mscale_all_dim"):
        scale = (1 + growth * rope.number("mscale")) / (1 + growth * rope.number("mscale_all_dim"))
    return _slowed(frequencies, factor, share), rope.number("attention_factor", scale)


def _slowed(frequencies: Doubles, factor: float, share: Doubles) -> Doubles:
    """Each frequency as it is where `share` is 0 or less, and over `factor` where 1 or more."""
    share = share.clip(0, 1)
    return frequencies * (1 - share + share / factor)
