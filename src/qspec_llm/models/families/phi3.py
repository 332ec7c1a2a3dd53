"""Phi-3 and Phi-4: fused matrices, and heads that may be rotated only in part."""

from qspec_llm.core.program import Program
from qspec_llm.models.config import Config
from qspec_llm.models.decoder import Traits, decoder, windows


def phi3(config: Config, max_model_len: int | None) -> Program:
    config = config.with_defaults(max_position_embeddings=4096, rms_norm_eps=1e-5)
    config.require("attention_bias", False)
    traits = Traits(fused=True, partial_rotary=True, window=windows(config, 0, lambda _: True))
    return decoder(config, traits, max_model_len)


TYPES = {"phi3": phi3}
