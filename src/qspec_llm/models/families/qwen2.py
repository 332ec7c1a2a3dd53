"""Qwen2, Qwen2.5 and their vision models' text: biases on queries, keys and values."""

from qspec_llm.core.program import Program
from qspec_llm.models.config import Config
from qspec_llm.models.decoder import Traits, Windows, decoder, windows


def qwen2(config: Config, max_model_len: int | None) -> Program:
    config = config.with_defaults(max_position_embeddings=32768)
    return decoder(config, Traits(qkv_bias=True, window=late_windows(config)), max_model_len)


def qwen2_5_vl(config: Config, max_model_len: int | None) -> Program:
    config = config.with_defaults(
        max_position_embeddings=32768, max_window_layers=80, rms_norm_eps=1e-5, rope_theta=1e6
    )
    traits = Traits(qkv_bias=True, window=late_windows(config), rope_sections=True)
    return decoder(config, traits, max_model_len)


def late_windows(config: Config) -> Windows:
    if not config.flag("use_sliding_window"):
        return lambda layer: 0
    first = config.size("max_window_layers", 28, least=0)
    return windows(config, 4096, lambda layer: layer >= first)


TYPES = {
    "qwen2": qwen2,
    **dict.fromkeys(("qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text"), qwen2_5_vl),
}
