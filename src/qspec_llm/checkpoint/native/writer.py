"""Writes a QSpec checkpoint, all of it or none."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

from qspec_llm.checkpoint.native import format as layout
from qspec_llm.checkpoint.native.staging import staged
from qspec_llm.checkpoint.native.tables import stored_parts
from qspec_llm.core.assets import TextAssets
from qspec_llm.core.matrix import Floats, Matrix
from qspec_llm.core.ngrams import RowReader

SHARD_BYTES = 256 << 20
"""Tensors wait in memory until they fill a shard, so this bounds what writing costs."""


class CheckpointWriter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._pending: dict[str, NDArray[Any]] = {}
        self._shards: list[str] = []
        self._matrices: dict[str, Any] = {}
        self._checksums: dict[str, str] = {}

    def add_matrix(self, name: str, matrix: Matrix) -> None:
        self._matrices[name] = {"bits": [r.bits for r in matrix.runs], "hadamard": matrix.hadamard}
        if any(run.levels for run in matrix.runs):
            self._matrices[name]["levels"] = [list(run.levels) for run in matrix.runs]
        for index, run in enumerate(matrix.runs):
            for part, array in run.stored_arrays().items():
                self._add(f"{name}.{index}.{part}", array)
        if matrix.permutation is not None:
            self._add(f"{name}.permutation", matrix.permutation)
        if matrix.input_scale is not None:
            self._add(f"{name}.input_scale", matrix.input_scale)

    def add_table(self, name: str, shape: tuple[int, int], read: RowReader) -> None:
        """Rounds an n-gram table to 8 bits, a part at a time."""
        for part, rows in stored_parts(name, shape, read):
            self._add(part, rows)

    def add_vector(self, name: str, vector: Floats) -> None:
        self._add(name, vector)

    def finish(
        self, config: Mapping[str, Any], text: TextAssets, quantization: Mapping[str, Any]
    ) -> None:
        self._flush()
        (self._folder / layout.TOKENIZER).write_bytes(text.tokenizer_json.encode())
        self._checksums[layout.TOKENIZER] = layout.text_checksum(text.tokenizer_json)
        description = {
            "format": layout.FORMAT,
            "version": layout.VERSION,
            "quantization": dict(quantization),
            "config": dict(config),
            "text": {key: value for key, value in vars(text).items() if key != "tokenizer_json"},
            "shards": self._shards,
            "matrices": self._matrices,
            "checksums": self._checksums,
        }
        description["fingerprint"] = layout.fingerprint(description)
        (self._folder / layout.DESCRIPTION).write_text(json.dumps(description, indent=1) + "\n")

    def _add(self, name: str, array: NDArray[Any]) -> None:
        self._pending[name] = np.ascontiguousarray(array)
        self._checksums[name] = layout.tensor_checksum(array)
        if sum(waiting.nbytes for waiting in self._pending.values()) >= SHARD_BYTES:
            self._flush()

    def _flush(self) -> None:
        if self._pending:
            self._shards.append(f"weights-{len(self._shards) + 1:05}.safetensors")
            save_file(self._pending, self._folder / self._shards[-1])
            self._pending.clear()


@contextmanager
def write_checkpoint(destination: Path, permissions: int = 0o777) -> Iterator[CheckpointWriter]:
    with staged(destination, permissions) as folder:
        yield CheckpointWriter(folder)
