"""Finds a model by path or hub id, and imports it or quantizes it on first use."""

import hashlib
import logging
import os
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from qspec_llm.checkpoint import hub
from qspec_llm.checkpoint.files import read_json
from qspec_llm.checkpoint.foreign import ForeignWeights
from qspec_llm.checkpoint.format import VERSION
from qspec_llm.checkpoint.gguf_file import is_gguf, open_gguf
from qspec_llm.checkpoint.gguf_model import gguf_config, read_gguf
from qspec_llm.checkpoint.packed import read_scheme
from qspec_llm.checkpoint.random_weights import RandomWeights
from qspec_llm.checkpoint.reader import is_checkpoint, read_checkpoint, read_description
from qspec_llm.checkpoint.transformers_folder import read_folder, read_folder_config
from qspec_llm.core.assets import ModelAssets
from qspec_llm.core.errors import ModelError
from qspec_llm.core.matrix import Run
from qspec_llm.models import build_program

log = logging.getLogger(__name__)
KEPT_TYPES = ("INT4", "INT8", "Q4_0", "Q4_1", "Q4_K", "Q8_0")
"""Imported matrices of any other type go to 8 bits."""


def cache_folder() -> Path:
    if chosen := os.environ.get("QSPEC_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "qspec"


def load_model(model: str, revision: str | None = None) -> ModelAssets:
    """The model with quantized weights."""
    cached = cached_checkpoint(model, revision)
    if not cached.exists():
        source = open_model(model, revision)
        if source.quantization is not None:
            _report_conversions(source.name, source.quantization.get("tensor_types", {}))
            return source
        _quantize_once(source, cached)
    return read_checkpoint(cached, model)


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
    if folder.is_dir() and not (folder / "config.json").exists() and not is_checkpoint(folder):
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
        found = [*path.glob("*"), *path.glob("additional_chat_templates/*")]
        files = sorted(p for p in found if p.suffix in (".json", ".jinja", ".safetensors"))
        files = [path] if path.is_file() else files
        stamps = [(p.name, p.stat().st_size, p.stat().st_mtime_ns) for p in files if p.exists()]
        identity = [model := str(path.resolve()), stamps]
    digest = hashlib.sha256(repr([VERSION, identity]).encode()).hexdigest()[:16]
    label = re.sub(r"[^\w.-]", "_", Path(model).name)[:64]
    return cache_folder() / f"{label}-{digest}"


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


def _quantize_once(source: ModelAssets, destination: Path) -> None:
    # Imported here to keep them out of the start-up of a model that is ready.
    from filelock import FileLock

    from qspec_llm.quantize.pipeline import QuantizeOptions, quantize

    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{destination}.lock"):
            if not destination.exists():
                log.warning("Quantizing %s once, into %s", source.name, destination)
                quantize(source, destination, QuantizeOptions())
    except OSError as error:
        raise ModelError(f"cannot use the cache ({error}); set QSPEC_CACHE to a folder") from None
