"""Opens the files that other programs write. A model in the cache starts without this module."""

import logging
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from qspec_llm.checkpoint.files import read_json
from qspec_llm.checkpoint.foreign import ForeignWeights
from qspec_llm.checkpoint.gguf.blocks import EXACT
from qspec_llm.checkpoint.gguf.file import is_gguf, open_gguf
from qspec_llm.checkpoint.gguf.model import gguf_config, read_gguf
from qspec_llm.checkpoint.hf.drafter import DrafterWeights, read_drafter
from qspec_llm.checkpoint.hf.float_formats import FP8, NVFP4
from qspec_llm.checkpoint.hf.folder import read_folder, read_folder_config
from qspec_llm.checkpoint.hf.mlx_matrix import HELD_BITS
from qspec_llm.checkpoint.hf.schemes import read_scheme
from qspec_llm.checkpoint.native.format import is_checkpoint
from qspec_llm.checkpoint.native.reader import read_description
from qspec_llm.checkpoint.store.sources import Sources
from qspec_llm.core.assets import ModelAssets
from qspec_llm.core.errors import ModelError
from qspec_llm.models import build_program, ignored_settings
from qspec_llm.models.heads import is_head, is_published, published_programs
from qspec_llm.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)
KEPT_TYPES = (*(f"INT{bits}" for bits in HELD_BITS), NVFP4, *EXACT)
"""Imported matrices of any other type are rounded to 8 bits."""
WIDENED_TYPES = {"INT2": 4, "INT3": 4, "INT6": 8}
"""These keep their values, in codes of more bits than their file has."""


def check_supported(found: Sources) -> None:
    """Refuses an architecture or a format before its weights are fetched."""
    name, path, _ = found.base
    if is_gguf(path):
        if found.adapter:
            raise ModelError(
                f"{name} is a GGUF file, and an adapter is merged only into safetensors"
            )
        return
    if not path.is_dir():
        raise ModelError(f"{name} is a file; name the folder that holds the model")
    config = config_at(path)
    is_packed = config.get("quantization_config") or config.get("quantization")
    if found.adapter and (is_packed or is_checkpoint(path)):
        raise ModelError(
            f"{name} is already quantized, and an adapter is merged before quantizing; "
            "give the original model as the model, and the adapter as lora"
        )
    if is_published(config):
        published_programs(config)
    elif not is_head(config):
        build_program(config)
        read_scheme(config)


def open_foreign(found: Sources, name: str) -> ModelAssets:
    if is_gguf(path := found.base.path):
        return _checked(read_gguf(open_gguf(path), name))
    if is_published(config_at(path)):
        drafter = read_drafter(path, name)
        assert isinstance(drafter.weights, DrafterWeights)
        drafter.weights.check_exactly(published_programs(drafter.config))
        return drafter
    return _checked(read_folder(path, name, found.adapter))


def is_converted_once(model: ModelAssets) -> bool:
    """Rounding all of a model's matrices again takes too long to do at each load."""
    return FP8 in (model.quantization or {}).get("tensor_types", {})


def read_whole(model: ModelAssets) -> None:
    """Raises now whatever loading the model would raise."""
    assert model.text is not None
    Tokenizer(model.text)
    for name, shape in build_program(model.config).matrices().items():
        model.weights.matrix(name, shape)


def config_at(path: Path) -> dict[str, Any]:
    if is_gguf(path):
        return gguf_config(open_gguf(path))
    if not path.is_dir():
        if path.suffix != ".json":
            raise ModelError(f"{path} is not a GGUF file; name the folder that holds the model")
        return read_json(path)
    return (
        dict(read_description(path)["config"]) if is_checkpoint(path) else read_folder_config(path)
    )


def _checked(source: ModelAssets) -> ModelAssets:
    """A back end sizes its memory from the config, so the files must bear it out first."""
    assert isinstance(source.weights, ForeignWeights)
    types = Counter(source.weights.check(build_program(source.config)).values())
    if ignored := ignored_settings(source.config):
        log.warning("%s: ignoring %s, as transformers does", source.name, ", ".join(ignored))
    if source.quantization is None:
        return source
    record = {**source.quantization, "tensor_types": dict(types.most_common())}
    return replace(source, quantization=record)


def report_conversions(model: ModelAssets) -> None:
    name, types = model.name, (model.quantization or {}).get("tensor_types", {})

    def report(verb: str, result: str, kinds: list[str]) -> None:
        if kinds:
            share = f"{sum(types[kind] for kind in kinds)} of {sum(types.values())}"
            listed = ", ".join(f"{types[kind]} {kind}" for kind in kinds)
            log.warning("%s: %s %s matrices to %s (%s)", name, verb, share, result, listed)

    report("converting", "8 bits", [kind for kind in types if kind not in KEPT_TYPES])
    for bits in sorted(set(WIDENED_TYPES.values())):
        widened = [kind for kind in types if WIDENED_TYPES.get(kind) == bits]
        report("widening", f"{bits} bits, with their values unchanged", widened)
