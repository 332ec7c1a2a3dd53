"""Opens a model only if it can run as it is, which is all that a server does for a client.

Nothing here fetches, quantizes, converts or repairs.
"""

import shlex
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NoReturn

from qspec_llm.api import formats
from qspec_llm.api.footprint import weight_format
from qspec_llm.api.loading import find_entry, open_model, read_entry
from qspec_llm.checkpoint.hf.adapter_config import is_adapter
from qspec_llm.checkpoint.store.cache import ModelCache
from qspec_llm.checkpoint.store.sources import existing_path
from qspec_llm.core.assets import ModelAssets
from qspec_llm.core.errors import ModelError
from qspec_llm.core.model_ref import ModelRef
from qspec_llm.models import build_program
from qspec_llm.models.heads import is_head


@dataclass
class ReadyModel:
    assets: ModelAssets
    path: Path
    """The folder or GGUF file that has its weights."""

    def weight_bytes(self, planes: int = 1) -> int:
        """Returns what the weights will take once loaded. A draft head counts as its files."""
        if is_head(self.assets.config):
            return sum(file.stat().st_size for file in self.path.glob("*.safetensors"))
        second = self._format.get("second_plane_bytes", 0) if planes == 2 else 0
        return int(self._format["weight_bytes"] + second)

    @cached_property
    def _format(self) -> dict[str, Any]:
        return weight_format(self.path, self.assets.config, build_program(self.assets.config))


def open_ready(model: ModelRef | str) -> ReadyModel:
    model = ModelRef.of(model)
    if entry := find_entry(model):
        return ReadyModel(read_entry(entry, model, partial(_no_second_plane, model)), entry.path)
    notes = (entry.weights for entry in ModelCache().entries_of(model) if entry.is_note)
    path = existing_path(model.name) or next(notes, None)
    # By its path, a download is opened with no word to the hub. An adapter could name a hub model.
    if path and path.exists() and not model.lora and not is_adapter(path):
        assets = open_model(str(path.absolute()))
        if assets.quantization is not None and not formats.is_converted_once(assets):
            return ReadyModel(replace(assets, name=model.name), path)
    raise ModelError(
        f"{model.name} has changed or been removed since it was prepared; {_advice(model)}"
    )


def _no_second_plane(model: ModelRef, fault: ModelError) -> NoReturn:
    advice = _advice(model, "--planes", "2")
    raise ModelError(f"{model.name} needs its second plane, and {fault}; {advice}")


def _advice(model: ModelRef, *flags: str) -> str:
    words = ["qspec", "pull", model.name, *flags]
    for flag, value in (("--revision", model.revision), ("--lora", model.lora)):
        words += [flag, value] if value else []
    return f"on the server, run `{shlex.join(words)}`"
