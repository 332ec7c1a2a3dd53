"""The frequencies of rotary position embeddings."""

import numpy as np

from qspec_llm.errors import ModelError
from qspec_llm.models.config import Config


def rotary_frequencies(config: Config, head_dim: int) -> tuple[float, ...]:
    given = config.fields.get("rope_scaling") or config.fields.get("rope_parameters") or {}
    if not isinstance(given, dict):
        raise ModelError(f"the model's rope_scaling of {given!r:.80} is not an object")
    rope = Config({"rope_type": given.get("type"), **config.fields, **given})
    rope.require("rope_type", "default")
    rope.require("partial_rotary_factor", 1)
    frequencies = rope.number("rope_theta", 10000.0) ** (-np.arange(0, head_dim, 2) / head_dim)
    return tuple(frequencies.tolist())
