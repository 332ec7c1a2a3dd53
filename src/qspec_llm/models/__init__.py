"""From a config.json to a Program."""

from collections.abc import Mapping
from typing import Any

from qspec_llm.core.errors import ModelError
from qspec_llm.core.program import Program
from qspec_llm.models.config import Config
from qspec_llm.models.decoder import decoder
from qspec_llm.models.families import FAMILIES
from qspec_llm.models.rope import unread_fields

CUSTOM_FIELDS = (
    "attention_chunk_size",
    "logit_scale",
    "no_rope_layers",
    "query_pre_attn_scalar",
    "rope_local_base_freq",
    "scale_depth",
    "scale_emb",
    "sliding_window_pattern",
)
"""Left over from a conversion, or read only by code that comes with the model."""


def build_program(config: Mapping[str, Any], max_model_len: int | None = None) -> Program:
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise ModelError(
            f"the architecture {kind!r:.80} is not supported; "
            f"QSpec runs dense text models of these types: {', '.join(FAMILIES)}"
        )
    fields = Config(config)
    program = decoder(fields, FAMILIES[kind](fields), max_model_len)
    if max_model_len is not None and max_model_len > program.max_positions:
        chunked = config.get("dual_chunk_attention_config")
        raise ModelError(
            f"max_model_len is {max_model_len}, but the model has {program.max_positions} positions"
            + (" without dual chunk attention, which is not supported" if chunked else "")
        )
    return program


def ignored_settings(config: Mapping[str, Any]) -> list[str]:
    """Fields that transformers passes over too, so the logits are the same as its."""
    fields = Config(config)
    return [
        *(f"rope_scaling.{name}" for name in unread_fields(fields)),
        *(name for name in CUSTOM_FIELDS if fields.fields.get(name) not in (None, False, 1, [])),
    ]
