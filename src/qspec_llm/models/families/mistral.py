"""Mistral: Llama with a sliding window."""

from qspec_llm.core.program import Program
from qspec_llm.models.config import Config
from qspec_llm.models.decoder import Traits, decoder, windows


def mistral(config: Config, max_model_len: int | None) -> Program:
    config = config.with_defaults(max_position_embeddings=131072)
    config.require("attention_bias", False)
    return decoder(config, Traits(window=windows(config, 4096, lambda _: True)), max_model_len)


TYPES = {"mistral": mistral}
