"""Llama, and the many models that keep its shape."""

from qspec_llm.core.program import Program
from qspec_llm.models.config import Config
from qspec_llm.models.decoder import Traits, decoder


def llama(config: Config, max_model_len: int | None) -> Program:
    config = config.with_defaults(max_position_embeddings=2048)
    bias = config.flag("attention_bias")
    traits = Traits(qkv_bias=bias, output_bias=bias, mlp_bias=config.flag("mlp_bias"))
    return decoder(config, traits, max_model_len)


TYPES = {"llama": llama}
