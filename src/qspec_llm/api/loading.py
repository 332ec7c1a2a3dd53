"""Finds a model by path or hub id, and imports it or quantizes it on first use."""

import hashlib
import logging
import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qspec_llm.checkpoint import hub
from qspec_llm.checkpoint.cache import CacheEntry
from qspec_llm.checkpoint.files import read_json
from qspec_llm.checkpoint.foreign import ForeignWeights
from qspec_llm.checkpoint.format import VERSION
from qspec_llm.checkpoint.gguf_file import is_gguf, open_gguf, parts_of
from qspec_llm.checkpoint.gguf_model import gguf_config, read_gguf
from qspec_llm.checkpoint.gguf_tokenizer import gguf_text_assets
from qspec_llm.checkpoint.packed import read_scheme
from qspec_llm.checkpoint.random_weights import RandomWeights
from qspec_llm.checkpoint.reader import (
    has_sampling_defaults,
    is_checkpoint,
    read_checkpoint,
    read_description,
)
from qspec_llm.checkpoint.tokenizer_files import read_text_assets
from qspec_llm.checkpoint.transformers_folder import read_folder, read_folder_config, refuse_adapter
from qspec_llm.core.assets import ModelAssets
from qspec_llm.core.errors import ModelError
from qspec_llm.core.matrix import Run
from qspec_llm.models import build_program, ignored_settings

log = logging.getLogger(__name__)
KEPT_TYPES = ("INT4", "INT8", "Q4_0", "Q4_1", "Q4_K", "Q8_0")
"""Imported matrices of any other type go to 8 bits."""
MODEL_FILES = ("config.json", "tokenizer.json")


def cache_folder() -> Path:
    if chosen := os.environ.get("QSPEC_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "qspec"


def load_model(model: str, revision: str | None = None) -> ModelAssets:
    """The model with quantized weights."""
    entry = cache_entry(model, revision)
    if not _is_current(entry, model):
        source = open_model(model, revision)
        if source.quantization is not None:
            _report_conversions(source.name, source.quantization.get("tensor_types", {}))
            return source
        _quantize_once(source, entry, revision)
    stored = read_checkpoint(entry.folder, model, entry.advice)
    if entry.commit() and hub.commit_at_hand(model, revision) not in (None, entry.commit()):
        log.warning(
            "Another commit of %s has been fetched since; to use it, %s", model, entry.advice
        )
    if has_sampling_defaults(entry.folder):
        return stored
    return _read_again(stored, _local(model) or hub.at_hand(model, revision))


def open_model(model: str, revision: str | None = None) -> ModelAssets:
    """The model as it is stored, quantized or not, with every header checked against its config."""
    path = locate(model, revision)
    if is_gguf(path):
        return _checked(read_gguf(open_gguf(path), model, _round))
    if not path.is_dir():
        raise ModelError(f"{model} is a file; name the folder that holds the model")
    # An unsupported architecture or format is refused before its weights are fetched.
    config = _config_at(path)
    build_program(config)
    read_scheme(config)
    folder = _local(model) or hub.download(model, revision, hub.SMALL_FILES + hub.WEIGHT_FILES)
    if is_checkpoint(folder):
        return read_checkpoint(folder, model)
    return _checked(read_folder(folder, model, _round))


def read_config(model: str, revision: str | None = None) -> dict[str, object]:
    """The config of a model, or a bare config.json."""
    return _config_at(locate(model, revision))


def locate(model: str, revision: str | None = None) -> Path:
    """A file, or a folder. Of a hub model's folder, only the small files are fetched."""
    path = _local(model)
    if path is None and ":" in model:
        return hub.download_gguf(model, revision)
    folder = path or hub.download(model, revision, hub.SMALL_FILES)
    refuse_adapter(folder)
    if not folder.is_dir() or is_checkpoint(folder):
        return folder
    # A repository of GGUF files may have a config.json too, but seldom a tokenizer.
    if path is None and not all((folder / name).exists() for name in MODEL_FILES):
        files = hub.list_files(model, revision)
        if hub.matching_gguf(files, "") and not any(n.endswith(".safetensors") for n in files):
            return hub.download_gguf(model, revision)
    if not (folder / "config.json").exists():
        if path is None:
            raise ModelError(
                f"{model} has no config.json; if it holds GGUF files, name one as {model}:Q4_0"
            )
        if found := min(folder.glob("*.gguf"), default=None):
            raise ModelError(f"{folder} has no config.json; name a file in it, such as {found}")
    return folder


def random_model(model: str, revision: str | None = None) -> ModelAssets:
    config = read_config(model, revision)
    weights = RandomWeights(build_program(config).vocab)
    return ModelAssets(model, config, weights, None, {"method": "random"})


def cached_checkpoint(model: str, revision: str | None = None) -> Path:
    """Where the model's quantized form is kept. Working this out needs no network."""
    identity: list[object] = [model, revision or "main"]
    if path := _local(model):
        files = [path] if path.is_file() else _source_files(path)
        stamps = [(p.name, p.stat().st_size, p.stat().st_mtime_ns) for p in files]
        identity = [model := str(path.resolve()), stamps]
    digest = hashlib.sha256(repr([VERSION, identity]).encode()).hexdigest()[:16]
    label = re.sub(r"[^\w.-]", "_", Path(model).name)[:64]
    return cache_folder() / f"{label}-{digest}"


def cache_entry(model: str, revision: str | None = None) -> CacheEntry:
    path = _local(model)
    return CacheEntry(cached_checkpoint(model, revision), _source_files(path) if path else [])


def _source_files(path: Path) -> list[Path]:
    if path.is_file():
        return parts_of(path)
    found = [*path.glob("*"), *path.glob("additional_chat_templates/*")]
    return sorted(
        p for p in found if p.suffix in (".json", ".jinja", ".safetensors") and p.is_file()
    )


def _is_current(entry: CacheEntry, model: str) -> bool:
    if (current := entry.is_current()) is not None:
        return current
    # Only the vectors are stored exactly as the model has them.
    source, stored = open_model(model), read_checkpoint(entry.folder, model, entry.advice)
    return _same_shapes(source.config, stored.config) and all(
        np.array_equal(source.weights.vector(name, length), stored.weights.vector(name, length))
        for name, length in build_program(stored.config).vectors().items()
    )


def _read_again(stored: ModelAssets, path: Path | None) -> ModelAssets:
    """An entry of QSpec 0.1.0 has no sampling defaults, and may have misread some settings.

    Its weights are good, so the rest comes from the model's own files where they are at hand.
    """
    if path is None:
        return stored
    refuse_adapter(path)
    if is_gguf(path):
        file = open_gguf(path)
        config, text = gguf_config(file), gguf_text_assets(file)
    elif all((path / name).exists() for name in MODEL_FILES):
        # Whether the head is tied was settled by looking at the tensors.
        tied = stored.config.get("tie_word_embeddings")
        config = read_folder_config(path) | {"tie_word_embeddings": tied}
        text = read_text_assets(path, config)
    else:
        return stored
    if not _same_shapes(config, stored.config):
        return stored  # The hub's files have moved on to another model.
    return replace(stored, config=config, text=text)


def _same_shapes(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    one, other = build_program(first), build_program(second)
    return one.matrices() == other.matrices() and one.vectors() == other.vectors()


def _local(model: str) -> Path | None:
    """The path, or None for a hub id."""
    if model and os.path.exists(path := os.path.expanduser(model)):  # noqa: PTH110, PTH111 (never raise)
        return Path(path)
    hub.check_hub_id(model)
    return None


def _config_at(path: Path) -> dict[str, Any]:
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


def _report_conversions(name: str, types: dict[str, int]) -> None:
    converted = {kind: count for kind, count in types.items() if kind not in KEPT_TYPES}
    if converted:
        log.warning(
            "%s: converting %d of %d matrices to 8 bits (%s)",
            name,
            sum(converted.values()),
            sum(types.values()),
            ", ".join(f"{count} {kind}" for kind, count in converted.items()),
        )


def _round(weights: NDArray[Any], bits: int, group: int) -> Run:
    from qspec_llm.quantize.rounding import round_to_nearest  # Most models start without it.

    return round_to_nearest(weights, bits, group)


def _quantize_once(source: ModelAssets, entry: CacheEntry, revision: str | None) -> None:
    # Imported here to keep it out of the start-up of a model that is ready.
    from qspec_llm.quantize.pipeline import QuantizeOptions, quantize

    model = source.name
    commit = None if _local(model) else hub.commit_at_hand(model, revision)
    try:
        with entry.lock():
            if not _is_current(entry, model):
                log.warning("Quantizing %s once, into %s", model, entry.folder)
                with entry.remake(commit):
                    quantize(source, entry.folder, QuantizeOptions())
    except OSError as error:
        raise ModelError(f"cannot use the cache ({error}); set QSPEC_CACHE to a folder") from None
