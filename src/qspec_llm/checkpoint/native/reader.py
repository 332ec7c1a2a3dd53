"""Opens a QSpec checkpoint, checking every byte as it is read."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qspec_llm.checkpoint import sampling_defaults
from qspec_llm.checkpoint.files import file_in, read_json, read_text
from qspec_llm.checkpoint.native import format as layout
from qspec_llm.checkpoint.native.tables import stored_table
from qspec_llm.checkpoint.tensors import TensorFiles
from qspec_llm.core.assets import ModelAssets, TextAssets
from qspec_llm.core.errors import ModelError
from qspec_llm.core.matrix import Floats, Matrix, Run
from qspec_llm.core.ngrams import RowReader


class FormatVersionError(ModelError):
    """The checkpoint is not damaged, so nothing may repair or replace it."""


def read_description(folder: Path) -> dict[str, Any]:
    path = folder / layout.DESCRIPTION
    description = read_json(path)
    if description.get("format") != layout.FORMAT:
        raise ModelError(f"{path} does not describe a QSpec checkpoint")
    if description.get("version") != layout.VERSION:
        raise FormatVersionError(
            f"{path} has format version {description.get('version')!r:.20}, and this QSpec reads "
            f"version {layout.VERSION}; upgrade QSpec, or quantize the model into another folder"
        )
    if description.get("fingerprint") != layout.fingerprint(description):
        raise ModelError(f"{path} is damaged or was edited: its fingerprint does not match")
    return description


def read_checkpoint(folder: Path, name: str, advice: str | None = None) -> ModelAssets:
    """`advice` says how to repair it, and is added to any report of damage."""
    with checking(folder, advice):
        description = read_description(folder)
        tokenizer = read_text(folder / layout.TOKENIZER)
        if layout.text_checksum(tokenizer) != description["checksums"][layout.TOKENIZER]:
            raise ModelError(f"{folder / layout.TOKENIZER} is damaged: its checksum does not match")
        return ModelAssets(
            name,
            dict(description["config"]),
            CheckpointWeights(folder, description, advice),
            text_assets(tokenizer, description["text"], folder) if tokenizer else None,
            dict(description["quantization"]),
            identity=lambda: str(description["fingerprint"]),
        )


def text_assets(tokenizer_json: str, text: Mapping[str, Any], folder: Path) -> TextAssets:
    """`text` is the part of a description with that name."""
    return TextAssets(
        tokenizer_json,
        text["chat_template"],
        dict(text["special_tokens"]),
        tuple(map(int, text["eos_token_ids"])),
        sampling_defaults.checked(text.get("sampling_defaults", {}), folder),
        **sampling_defaults.suppressed_tokens(text, None, folder),
    )


class CheckpointWeights:
    def __init__(self, folder: Path, description: dict[str, Any], advice: str | None) -> None:
        self._folder, self._advice = folder, advice
        self._description = description
        shards = [file_in(folder, shard) for shard in description["shards"]]
        self._tensors = TensorFiles(shards, checksummed=True)

    def matrix(self, name: str, shape: tuple[int, int]) -> Matrix:
        with checking(self._folder, self._advice):
            entry = self._description["matrices"][name]
            runs = []
            for index, bits in enumerate(entry["bits"]):
                prefix = f"{name}.{index}."
                codes = self._read(prefix + "codes")
                scales = self._optional(prefix + "scales")
                zero_points = self._optional(prefix + "offsets")
                levels = tuple(entry["levels"][index]) if "levels" in entry else ()
                runs.append(Run(bits, codes, scales, zero_points, levels=levels))
            matrix = Matrix(
                tuple(runs),
                self._optional(f"{name}.permutation"),
                self._optional(f"{name}.input_scale"),
                entry["hadamard"],
            )
        if matrix.shape != shape:
            raise ModelError(
                f"{name} in {self._folder} has shape {matrix.shape}, but the config implies {shape}"
            )
        return matrix

    def vector(self, name: str, length: int) -> Floats:
        with checking(self._folder, self._advice):
            return self._read(name, (length,)).astype(np.float32)

    def table(self, name: str, shape: tuple[int, int]) -> RowReader:
        with checking(self._folder, self._advice):
            return stored_table(self._tensors, name, shape, self._advice)

    def _optional(self, name: str) -> NDArray[Any] | None:
        return self._read(name) if name in self._description["checksums"] else None

    def _read(self, name: str, shape: tuple[int, ...] | None = None) -> NDArray[Any]:
        array = self._tensors.read(name, shape)
        if layout.tensor_checksum(array) != self._description["checksums"].get(name):
            path = self._tensors.entry(name).path
            raise ModelError(
                f"{path} is damaged, as by a download or copy that did not finish: the checksum "
                f"of {name} does not match"
            )
        return array


@contextmanager
def checking(folder: Path, advice: str | None) -> Iterator[None]:
    """Turns whatever is wrong with a checkpoint into one error."""
    ending = f"; {advice}" if advice else ""
    try:
        yield
    except FormatVersionError:
        raise
    except ModelError as error:
        raise ModelError(f"{error}{ending}") from None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ModelError(f"{folder / layout.DESCRIPTION} is malformed: {error!r}{ending}") from None
