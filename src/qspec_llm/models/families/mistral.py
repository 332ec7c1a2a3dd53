"""Mistral, which is Llama with a sliding window, and the text models of Mistral 3."""

from dataclasses import replace
from typing import Any

from qspec_llm.core.assets import TEXT_MODEL_TYPE
from qspec_llm.core.program import Program
from qspec_llm.models.config import MAX_POSITIONS, Config
from qspec_llm.models.decoder import Traits, decoder, windows
from qspec_llm.models.rope import ORIGINAL, QUERY_SCALING

MINISTRAL3_ROPE = {
    "type": "yarn",
    "rope_theta": 1e6,
    "factor": 16,
    "mscale": 1,
    "mscale_all_dim": 1,
    ORIGINAL: 16384,
    QUERY_SCALING: 0.1,
}


def mistral(config: Config, max_model_len: int | None) -> Program:
    config = config.with_defaults(max_position_embeddings=131072)
    config.require("attention_bias", False)
    return decoder(config, Traits(window=windows(config, 4096, lambda _: True)), max_model_len)


def ministral3(config: Config, max_model_len: int | None) -> Program:
    """Past its original length, it scales queries by their position."""
    config = config.with_defaults(max_position_embeddings=262144, head_dim=128, rms_norm_eps=1e-5)
    if not _rope_fields(config):
        config = config.changed(rope_parameters=MINISTRAL3_ROPE)
    rope = Config(_rope_fields(config))
    config.require("attention_bias", False)
    traits = Traits(window=windows(config, 0, lambda _: True))
    original = rope.size(ORIGINAL, limit=MAX_POSITIONS)
    # A short context does without the op, and so runs on CUDA too.
    if rope.fields.get(QUERY_SCALING) != 0 and (max_model_len or MAX_POSITIONS) > original:
        traits = replace(traits, query_scaling=(rope.factor(QUERY_SCALING), original))
    return decoder(config, traits, max_model_len)


def mistral3(config: Config, max_model_len: int | None) -> Program:
    """A vision model around Mistral or Ministral 3. In GGUF, only the RoPE settings tell which."""
    config.require("kv_lora_rank", None)  # Mistral 4 has the same wrapper.
    config.require(TEXT_MODEL_TYPE, "mistral", "ministral3")  # So has LightOnOCR, around Qwen3.
    if config.fields.get(TEXT_MODEL_TYPE) == "ministral3" or QUERY_SCALING in _rope_fields(config):
        return ministral3(config, max_model_len)
    return mistral(config, max_model_len)


def _rope_fields(config: Config) -> dict[str, Any]:
    given = config.fields.get("rope_scaling") or config.fields.get("rope_parameters")
    return given if isinstance(given, dict) else {}


TYPES = {"mistral": mistral, "ministral3": ministral3, "mistral3": mistral3}
