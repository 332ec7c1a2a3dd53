"""Tells how a model's weights are stored, and their size once loaded, without reading them."""

import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qspec_llm.checkpoint import footprint
from qspec_llm.checkpoint.gguf.file import is_gguf, open_gguf
from qspec_llm.checkpoint.gguf.model import GgufWeights
from qspec_llm.checkpoint.hf.schemes import read_scheme
from qspec_llm.checkpoint.native.format import CONVERTED_FROM, SECOND_PLANE, is_checkpoint
from qspec_llm.checkpoint.native.reader import read_description
from qspec_llm.checkpoint.native.second_plane import plane_shapes
from qspec_llm.checkpoint.native.tables import stored_bytes
from qspec_llm.checkpoint.tensors import FLOATS
from qspec_llm.core.program import Program


def weight_format(path: Path, config: Mapping[str, Any], program: Program) -> dict[str, Any]:
    if is_checkpoint(path):
        description = read_description(path)
        facts = {
            "checkpoint": str(path),
            "format_version": description["version"],
            "fingerprint": description["fingerprint"],
            **description["quantization"],
        }
        if size := sum(shard.stat().st_size for shard in path.glob("weights-*.safetensors")):
            size -= sum(stored_bytes(table.shape) for table in program.ngram_tables)
            if CONVERTED_FROM in facts:
                return facts | {"weight_bytes": size}
            return facts | {
                "weight_bytes": size,
                "second_plane_bytes": sum(map(math.prod, plane_shapes(path).values())),
                "second_plane_made": (path / SECOND_PLANE).exists(),
            }
        return facts | _default_sizes(program)  # Still on the hub.
    if is_gguf(path):
        types = GgufWeights(open_gguf(path), config).check(program)
        if not set(types.values()) <= set(FLOATS):
            return {
                "method": "gguf",
                "tensor_types": dict(Counter(types.values()).most_common()),
                "weight_bytes": footprint.gguf_bytes(program, types),
            }
    elif scheme := read_scheme(config):
        return {
            "method": scheme.method,
            **({"weight_type": scheme.floats} if scheme.floats else {}),
            "bits": scheme.bits[0],
            "group_size": scheme.group or -1,
            "weight_bytes": footprint.packed_bytes(program, scheme),
        }
    return {"checkpoint": None, **_default_sizes(program)}


def _default_sizes(program: Program) -> dict[str, int]:
    return {
        "weight_bytes": footprint.default_bytes(program),
        "second_plane_bytes": footprint.second_plane_bytes(program),
    }
