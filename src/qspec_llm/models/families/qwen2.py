"""Qwen2 and Qwen2.5: biases on queries, keys and values."""

from qspec_llm.core.program import Program
from qspec_llm.models.config import Config
from qspec_llm.models.decoder import Traits, Windows, decoder, windows


def qwen2(config: Config, max_model_len: int | None) -> Program:
    config = config.with_defaults(max_position_embeddings=32768)
    return decoder(config, Traits(qkv_bias=True, window=late_windows(config)), max_model_len)


def late_windows(config: Config) -> Windows:
    if not config.flag("use_sliding_window"):
        return lambda layer: 0
    first = config.size("max_window_layers", 28, least=0)
    return windows(config, 4096, lambda layer: layer >= first)


TYPES = {"qwen2": qwen2}
