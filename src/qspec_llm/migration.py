"""All that knows what earlier releases stored. The rest of the code knows one format.

Two releases called themselves 0.1.0. The first wrote cache entries with no origin.json, and
checkpoints with no sampling defaults and no digest of their source. The second wrote all three.
"""

import csv
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from qspec_llm.checkpoint.files import replace_text
from qspec_llm.checkpoint.gguf.choice import matching_gguf
from qspec_llm.checkpoint.gguf.file import open_gguf, parts_of
from qspec_llm.checkpoint.hf.adapter_config import is_adapter, named_base
from qspec_llm.checkpoint.native.format import CORRECTIONS, ORIGIN, is_checkpoint
from qspec_llm.checkpoint.native.reader import read_checkpoint, read_description
from qspec_llm.checkpoint.sampling_defaults import SUPPRESSING, suppressed_tokens
from qspec_llm.checkpoint.store import contents, hub
from qspec_llm.checkpoint.store.cache import ModelCache, resolved
from qspec_llm.checkpoint.store.entry import ORIGIN_VERSION, CacheEntry, Origin
from qspec_llm.checkpoint.store.sources import MODEL_FILES, SMALL_FILES, existing_path, local_path
from qspec_llm.core.assets import ModelAssets
from qspec_llm.core.model_ref import ModelRef
from qspec_llm.core.options import EngineOptions
from qspec_llm.models import build_program, same_shapes

# Checkpoints.


def upgraded_checkpoint(stored: ModelAssets, folder: Path) -> ModelAssets:
    """0.1.0 recorded no suppressed tokens, but the stored config may list them."""
    if stored.text is None or "suppress_tokens" in read_description(folder)["text"]:
        return stored
    banned = suppressed_tokens(stored.config, stored.config.get("vocab_size"), folder)
    return replace(stored, text=replace(stored.text, **banned))


def records_source(record: Mapping[str, Any]) -> bool:
    """If not, only the codes can tell a checkpoint's source, and no adapter was merged into it."""
    return "source_digest" in record


# Cache entries.


def entries_of(cache: ModelCache, model: ModelRef) -> list[CacheEntry]:
    """Adds the entry that only its name ties to the model, since it has no origin."""
    entries, path = cache.entries_of(model), cache.folder / released_name(model)
    if is_checkpoint(path) and not (origin := Origin.read(path / ORIGIN)).model:
        full = resolved(model)
        names = {"model": full.name, "revision": model.revision, "lora": full.lora}
        entries.append(CacheEntry(path, origin).amended(**names))
    return entries


def upgraded_entry(
    cache: ModelCache, entry: CacheEntry, model: ModelRef, files: list[Path]
) -> CacheEntry | None:
    """Gives an entry today's records, once. Returns None if it is not made from `files`.

    The checkpoint itself stays as it is. What 0.1.0 missed or misread comes from the model's own
    files, and is kept beside it, since a hub model's files may be deleted.
    """
    if entry.origin.version is not None:
        return entry
    stamps, place = contents.stamps(files), _files_at_hand(entry, model)
    if files and not _was_made_from(entry, model, files):
        return None
    stored = upgraded_checkpoint(read_checkpoint(entry.path, model.name, entry.advice), entry.path)
    is_first_release = "sampling_defaults" not in read_description(entry.path)["text"]
    if is_first_release and (model.lora or (place and is_adapter(place))):
        return None  # It quantized the weights beside an adapter without the adapter.
    fixed = _corrected(stored, place, is_first_release) if place else stored
    corrections = None
    if fixed.config != stored.config or fixed.text != stored.text or _suppresses(fixed):
        corrections = json.loads(json.dumps({"config": fixed.config, "text": vars(fixed.text)}))
    entry = replace(entry, corrections=corrections)
    if place is not None:  # Otherwise this is tried again, in case the files are fetched.
        with suppress(OSError):  # A read-only cache is upgraded in memory at each load.
            cache.create()
            if corrections:
                replace_text(entry.path / CORRECTIONS, json.dumps(corrections))
            if os.access(entry.path, os.W_OK):
                digest = contents.digest_unchanged(files, stamps)
                return entry.amended(version=ORIGIN_VERSION, stamps=stamps, digest=digest)
    return replace(entry, origin=replace(entry.origin, stamps=stamps))


def _suppresses(model: ModelAssets) -> bool:
    return any(getattr(model.text, name) for name in SUPPRESSING)


def _files_at_hand(entry: CacheEntry, model: ModelRef) -> Path | None:
    """Returns the model's folder or GGUF file, without the network."""
    if path := local_path(model.name):
        return path
    repository, _, tag = model.name.partition(":")
    commit = entry.origin.commit or hub.commit_at_hand(model.name, model.revision)
    if commit is None:
        return None
    snapshot = hub.Snapshot(repository, commit)
    if not tag and ((snapshot.folder / "tokenizer.json").exists() or is_adapter(snapshot.folder)):
        return snapshot.folder
    found = matching_gguf(snapshot.at_hand(), tag)
    return snapshot.folder / found[0] if found else None


def _was_made_from(entry: CacheEntry, model: ModelRef, files: list[Path]) -> bool:
    origin = entry.origin
    if origin.digest is not None:
        # The record also covers files that are never read, and new ones of those do not count.
        recorded = origin.stamps or []
        names = {stamp[0] for stamp in recorded}
        covered = [file for file in _all_released_files(model) if file.name in names]
        kept = [stamp for stamp in recorded if _is_read(str(stamp[0]), files)]
        return kept == contents.stamps(files) or (
            set(files) <= set(covered) and contents.digest(covered) == origin.digest
        )
    if entry.id != released_name(model):  # The name covers the files' sizes and mtimes.
        return False
    written = min(file.stat().st_mtime_ns for file in entry.path.iterdir())
    if all(file.stat().st_ctime_ns < written for file in files):
        return True
    if model.lora or is_adapter(place := Path(model.name).expanduser()):
        return False  # An adapter may change only matrices, which cannot be compared.
    from qspec_llm.checkpoint.gguf.model import read_gguf
    from qspec_llm.checkpoint.hf.folder import read_folder

    # Only the vectors are stored exactly as the model has them.
    name, stored = model.name, read_checkpoint(entry.path, model.name, entry.advice)
    source = read_gguf(open_gguf(place), name) if place.is_file() else read_folder(place, name)
    return same_shapes(source.config, stored.config) and all(
        np.array_equal(source.weights.vector(name, length), stored.weights.vector(name, length))
        for name, length in build_program(stored.config).vectors().items()
    )


def _is_read(name: str, files: list[Path]) -> bool:
    """A small file that was recorded and is now gone counts too."""
    return any(file.name == name for file in files) or any(map(Path(name).match, SMALL_FILES))


def _corrected(stored: ModelAssets, place: Path, is_first_release: bool) -> ModelAssets:
    from qspec_llm.checkpoint.hf.tokenizer_files import read_suppressed_tokens, read_text_assets

    if place.is_file():  # Neither release read a GGUF file's pooling or suppressed tokens.
        from qspec_llm.checkpoint.gguf.model import gguf_config
        from qspec_llm.checkpoint.gguf.tokenizer import gguf_text_assets

        file = open_gguf(place)
        config, text = gguf_config(file), gguf_text_assets(file)
    elif is_first_release and all((place / name).exists() for name in MODEL_FILES):
        from qspec_llm.checkpoint.hf.folder import read_folder_config

        # Whether the head is tied was settled by looking at the tensors.
        tied = stored.config.get("tie_word_embeddings")
        config = read_folder_config(place) | {"tie_word_embeddings": tied}
        text = read_text_assets(place, config)
    else:
        assert stored.text is not None
        config = dict(stored.config)
        text = replace(stored.text, **read_suppressed_tokens(place, config))
    if not same_shapes(config, stored.config):
        return stored  # The hub's files have moved on to another model.
    return replace(stored, config=config, text=text)


# How 0.1.0 identified a model. Its jobs and eval samples hold hashes of both values.


def released_name(model: ModelRef) -> str:
    """Returns the name that 0.1.0 gave the model's cache entry, whether or not there is one."""
    names = [model.name] if model.lora is None else [model.name, model.lora]
    identity: list[object] = []
    labels = []
    for name, revision in zip(names, (model.revision, None), strict=False):
        if (path := local_path(name)) is None:
            identity += [name, revision or "main"]
        else:
            files = [path] if path.is_file() else _released_files(name)
            times = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
            identity += [name := str(path.resolve()), times]
        labels.append(Path(name).name)
    label = re.sub(r"[^\w.-]", "_", "-".join(labels))[:64]
    return f"{label}-{hashlib.sha256(repr([1, identity]).encode()).hexdigest()[:16]}"


def released_digest(model: ModelRef) -> str | None:
    """Returns 0.1.0's hash of a local model's files. A hub model had none."""
    return contents.digest(files) if (files := _all_released_files(model)) else None


def _all_released_files(model: ModelRef) -> list[Path]:
    return _released_files(model.name) + (_released_files(model.lora) if model.lora else [])


def _released_files(name: str) -> list[Path]:
    """Every file of a kind that a model may have counted, whether or not it was read."""
    if (path := local_path(name)) is None:
        return []
    if path.is_file():
        return parts_of(path)
    base = existing_path(named_base(path) or "") if is_adapter(path) else None
    patterns = ("*", "additional_chat_templates/*", "*Pooling/config.json")
    return [
        file
        for folder in filter(None, (path, base))
        for file in sorted(found for pattern in patterns for found in folder.glob(pattern))
        if file.suffix in (".json", ".jinja", ".safetensors")
        and file.name != "second-plane.safetensors"
        and file.is_file()
    ]


# Jobs over files. A result holds a hash of its job's settings, in which 0.1.0 named the model.

KEYS_OF_THE_SECOND_RELEASE = ("content", "reasoning", "tool_calls", "kernels", "model_files")


class ReleasedJob:
    """Recognizes the results that 0.1.0 wrote for a job, and remembers what it has seen of them."""

    def __init__(self, model: ModelRef, embedding_model: str | None = None) -> None:
        self._model, self._embedding_model = model, embedding_model
        self._results = self._without_own_settings = 0
        self._began = False
        self.keys_left_out: tuple[str, ...] = ()
        """A file of the first release is finished with the keys that it has."""

    @staticmethod
    def is_json_lines(path: Path) -> bool:
        """0.1.0 wrote JSON Lines under a name of a kind that it did not know, such as out.xlsx."""
        opening = b'{"index": 0, '
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(len(opening)) == opening

    def began(self, path: Path, separator: str | None) -> bool:
        """Whether the results of `qspec generate` have 0.1.0's keys, with nothing to verify by."""
        if not path.is_file():
            return False
        with path.open(encoding="utf-8", errors="replace", newline="") as file:
            try:
                if separator:
                    keys = next(csv.reader(file, delimiter=separator), [])
                else:
                    keys = json.loads(file.readline())
            except (ValueError, RecursionError, csv.Error):
                return False
        self._began = (
            isinstance(keys, list | dict) and "settings" in keys and "made_with" not in keys
        )
        return self._began

    def wrote_result(
        self,
        result: Mapping[str, Any],
        settings: Mapping[str, Any],
        job_hash: Callable[[Mapping[str, Any]], str],
        record_hash: Callable[[str], str],
    ) -> bool:
        """Whether `qspec generate` wrote it. `record_hash` adds a record's own settings."""
        if "model_files" in result and result["model_files"] != self._digest:
            return False
        # A seed of -1 was a seed like any other, and now means none.
        for seed in [None, -1] if settings["seed"] is None else [settings["seed"]]:
            flags = job_hash({**settings, "seed": seed, "model": self._name})
            if "kernels" not in result and result["settings"] == flags:
                self.keys_left_out = KEYS_OF_THE_SECOND_RELEASE
                self._without_own_settings += record_hash(flags) != flags
            elif result["settings"] != record_hash(flags):
                continue
            self._results += 1
            return True
        return False

    def wrote_response(
        self, stored: str, settings: Mapping[str, Any], job_hash: Callable[[Mapping[str, Any]], str]
    ) -> bool:
        """Whether `qspec run-batch` wrote the response whose id ends in the hash `stored`."""
        models = {"model": self._name, "embedding_model": self._embedding_model}
        found = stored == job_hash({**settings, **models, "model_files": self._digest})
        self._results += found
        return found

    def notices(self, path: Path) -> Iterator[str]:
        """Yields what the user should know before the job goes on."""
        if self._results:
            yield (
                f"QSpec 0.1.0 began {path}, and did not record the contents of the weights that it "
                "ran, so the job goes on without checking that they are the same"
            )
        if self._results or self._began:
            yield (
                "The arithmetic has changed since the job began, so the remaining answers may "
                "differ from those of an unbroken run, and qspec verify cannot check this job"
            )
        if count := self._without_own_settings:
            yield f"It made {count} of the results without their records' own settings"

    @cached_property
    def _name(self) -> str:
        return released_name(self._model)

    @cached_property
    def _digest(self) -> str | None:
        return released_digest(self._model)


# Eval results.

SAMPLE_FIELDS = ("score", "responses", "token_ids", "drafted", "accepted")
RELEASED_ARITHMETIC = 0
"""0.1.0 came before the first `arithmetic.VERSION`."""


def results_folder(cache: ModelCache, model: ModelRef) -> Path:
    """0.1.0 named a local model's folder of samples after its files' times, so it is renamed."""
    folder = cache.results_folder(model)
    if (old := folder.with_name(released_name(model))).is_dir() and not folder.exists():
        old.rename(folder)
    return folder


def released_samples(
    records: list[Any],
    name: str,
    options: EngineOptions,
    assets: ModelAssets,
    settings: Mapping[str, Any],
) -> Callable[[object], dict[str, Any] | None]:
    """Returns a function that finds what 0.1.0 saved for an input under the same settings."""
    model = options.model_ref(name)
    old = [r for r in records if isinstance(r, dict) and r.keys() >= {"key", *SAMPLE_FIELDS}]
    if not (old := [record for record in old if "settings" not in record]):
        return lambda input: None
    named = ("kernels", "precision", "draft", "spec_tokens", "max_model_len", "harness")
    parts = [released_name(model), *(settings[key] for key in named)]
    parts += [released_name(ModelRef(options.draft_model))] if options.draft_model else []
    parts += [options.kv_cache_dtype] if options.kv_cache_dtype != "auto" else []
    entries = ModelCache().entries_of(model)
    is_cached = any(not entry.is_note for entry in entries)
    has_fingerprint = is_cached and records_source(assets.quantization or {})
    parts += [assets.identity()] if has_fingerprint else []

    # The second release hashed a local model's files. A sample that says nothing of its model's
    # contents lasts until the model's entry is made again, perhaps from another commit.
    digests = [released_digest(model)] if any(r.get("model_files") for r in old) else []
    if has_fingerprint or not any(entry.origin.created for entry in entries):
        digests.append(None)
    saved = {
        record["key"]: {field: record[field] for field in SAMPLE_FIELDS}
        for record in old
        if record.get("model_files") in digests
    }
    return lambda input: saved.get(
        xxhash.xxh64_hexdigest(json.dumps([parts, input], sort_keys=True).encode())
    )
