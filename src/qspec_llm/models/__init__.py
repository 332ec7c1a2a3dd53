"""From a config.json to a Program."""

from collections.abc import Mapping
from typing import Any

from qspec_llm.core.errors import ModelError
from qspec_llm.core.program import Program
from qspec_llm.models.config import Config
from qspec_llm.models.decoder import decoder
from qspec_llm.models.families import FAMILIES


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
        raise ModelError(
            f"max_model_len is {max_model_len}, but the model has {program.max_positions} positions"
        )
    return program
