"""Reads a model folder as transformers saves it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from qspec_llm.assets import ModelAssets, TextAssets
from qspec_llm.checkpoint.files import file_in, read_json, read_text
from qspec_llm.checkpoint.tensors import TensorFiles
from qspec_llm.errors import ModelError
from qspec_llm.matrix import Floats, Matrix, Run


class FloatWeights:
    def __init__(self, tensors: TensorFiles) -> None:
        self.tensors = tensors

    def matrix(self, name: str, shape: tuple[int, int]) -> Matrix:
        return Matrix((Run(16, self.tensors.read(f"{name}.weight", shape)),))

    def vector(self, name: str, length: int) -> Floats:
        return self.tensors.read(name, (length,)).astype(np.float32)


def read_folder(folder: Path, name: str) -> ModelAssets:
    config = read_json(folder / "config.json")
    if config.get("quantization_config"):
        raise ModelError(f"{name} was quantized by another tool; use the unquantized model")
    weights = FloatWeights(open_tensors(folder))
    return ModelAssets(name, config, weights, read_text_assets(folder, config), None)


def open_tensors(folder: Path) -> TensorFiles:
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists() or not index.exists():
        return TensorFiles([folder / "model.safetensors"])
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise ModelError(f"{index} has no weight_map")
    return TensorFiles(sorted({file_in(folder, shard) for shard in shards.values()}))


def read_text_assets(folder: Path, config: Mapping[str, Any]) -> TextAssets:
    settings = read_json(folder / "special_tokens_map.json", optional=True)
    for key, value in read_json(folder / "tokenizer_config.json", optional=True).items():
        if value is not None:
            settings[key] = value
    special = {}
    for key, value in settings.items():
        content = value.get("content") if isinstance(value, dict) else value
        if key.endswith("_token") and isinstance(content, str):
            special[key] = content

    template = settings.get("chat_template")
    if (folder / "chat_template.jinja").exists():
        template = read_text(folder / "chat_template.jinja")

    ends: list[int] = []
    for source in (read_json(folder / "generation_config.json", optional=True), config):
        ids = source.get("eos_token_id")
        ends += [i for i in (ids if isinstance(ids, list) else [ids]) if isinstance(i, int)]
    return TextAssets(
        read_text(folder / "tokenizer.json"),
        template if isinstance(template, str) else None,
        special,
        tuple(dict.fromkeys(ends)),
    )
