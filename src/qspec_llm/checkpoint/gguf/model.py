"""Presents a GGUF file as a model in transformers' terms: a config, and weights by their names."""

import logging
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qspec_llm.checkpoint.disk_table import DiskTable, TablePart
from qspec_llm.checkpoint.foreign import ForeignWeights, finite, in_chunks, rounded_run
from qspec_llm.checkpoint.gguf.blocks import EXACT, floats_of, read_blocks, read_floats
from qspec_llm.checkpoint.gguf.families import ARCHITECTURES, check_architecture
from qspec_llm.checkpoint.gguf.file import GgufFile
from qspec_llm.checkpoint.gguf.layout import TensorLayout, TensorLocation
from qspec_llm.checkpoint.gguf.metadata import ROPE_TENSORS, Metadata, common_config
from qspec_llm.checkpoint.gguf.names import LAYER_TABLE, StoredName
from qspec_llm.checkpoint.gguf.tokenizer import gguf_text_assets
from qspec_llm.checkpoint.tensors import FLOATS
from qspec_llm.core import arithmetic
from qspec_llm.core.assets import ModelAssets
from qspec_llm.core.errors import ModelError
from qspec_llm.core.matrix import Floats, Matrix, Run
from qspec_llm.core.ngrams import RowReader
from qspec_llm.core.program import Program

log = logging.getLogger(__name__)

DELICATE = (
    "ffn_gate_inp",
    "ffn_gate_inp_shexp",
    "ssm_alpha",
    "ssm_beta",
    "hc_attn_inject",
    "hc_ffn_inject",
)
"""Routers and decay rates are small, and are not rounded if the file has them as floats."""
OPTIONAL = {("attn_output", ".bias"): 0.0, ("layer_output_scale", ".weight"): 1.0}
"""What a missing vector is filled with. Some models have biases on q, k and v alone."""
NGRAM_TABLE = f"{LAYER_TABLE}.weight"
BLOCK = re.compile(r"blk\.(\d{1,9})\.(\w+)")


def read_gguf(file: GgufFile, name: str) -> ModelAssets:
    config, unread = _read_config(file)
    if unread:  # llama.cpp reads them only for other architectures, so the logits are as its.
        log.warning("%s: ignoring %.300s, as llama.cpp does", file.path, ", ".join(unread))
    record = {"method": "gguf"} if _is_quantized(file) else None
    return ModelAssets(name, config, GgufWeights(file, config), gguf_text_assets(file), record)


def gguf_config(file: GgufFile) -> dict[str, Any]:
    return _read_config(file)[0]


def _read_config(file: GgufFile) -> tuple[dict[str, Any], list[str]]:
    """The config, and the fields that play no part in it."""
    if file.fields.get("general.type") == "adapter":
        raise ModelError(
            f"{file.path} is an adapter, and QSpec does not apply adapters; merge it into its "
            "model, as llama-export-lora does"
        )
    if rotations := [key for key in file.fields if key.startswith("prism.hadamard.")]:
        raise ModelError(f"{file.path} has weights rotated for another engine ({rotations[0]:.80})")
    data = Metadata(file)
    check_architecture(data.architecture, file.path)
    config = common_config(data)
    config.update(ARCHITECTURES[data.architecture].fields(data, config))
    return config, data.unread()


class GgufWeights(ForeignWeights):
    def __init__(self, file: GgufFile, config: Mapping[str, Any]) -> None:
        self._file, self._config, self._is_quantized = file, config, _is_quantized(file)
        self._layout = TensorLayout(file, config)

    def check(self, program: Program) -> dict[str, str]:
        """Like vectors, the small matrices that stay floats are not among the types."""
        types, used = super().check(program), Counter[str]()
        for name, shape in program.matrices().items():
            stored, found = self._matrix(name, shape)
            used[found.name] += found.tensor.size
            if _stays_float(stored, found):
                del types[name]
        for name, length in program.vectors().items():
            if self._layout.holds(stored := self._layout.name(name)):
                found = self._layout.find(stored, (length,))
                used[found.name] += found.tensor.size
        if program.ngram_tables:
            used[NGRAM_TABLE] = self._file.tensor(NGRAM_TABLE).size
        for name, tensor in sorted(self._file.tensors.items()):
            if used[name] == tensor.size or self._is_spare(name):
                continue
            if used[name]:
                self._file.refuse_shape(name, "implies another size")
            raise ModelError(
                f"{self._file.path} has the tensor {name!r:.80}, which is no part of the "
                "architecture that it names"
            )
        return types

    def stored_type(self, name: str, shape: tuple[int, int]) -> str:
        return self._matrix(name, shape)[1].tensor.kind

    def matrix(self, name: str, shape: tuple[int, int]) -> Matrix:
        stored, found = self._matrix(name, shape)

        def convert(rows: range) -> Run:
            values = read_floats(*found, rows)
            if not self._is_quantized:
                return Run(16, values)
            if _stays_float(stored, found):
                return Run(16, finite(found.name, values.astype(np.float32)))
            return rounded_run(found.name, values)

        is_exact, rows = found.tensor.kind in EXACT, self._layout.row_order(stored, shape[0])
        runs = read_blocks(*found) if is_exact else (in_chunks(shape, convert),)
        # Columns share their scales, so they stay where they are and the inputs move instead.
        columns = self._layout.column_order(stored, shape[1])
        permutation = None if columns is None else np.argsort(columns).astype(np.int32)
        matrix = Matrix(runs, permutation)
        return matrix if rows is None else matrix.take_rows(rows)

    def float_rows(self, name: str, shape: tuple[int, int], rows: range) -> NDArray[Any]:
        stored, found = self._matrix(name, shape)
        if (order := self._layout.row_order(stored, shape[0])) is None:
            values = read_floats(*found, rows)
        else:
            wanted = order[rows.start : rows.stop]
            span = range(wanted.min(), wanted.max() + 1)
            values = read_floats(*found, span)[wanted - span.start]
        columns = self._layout.column_order(stored, shape[1])
        return values if columns is None else values[:, columns]

    def vector(self, name: str, length: int) -> Floats:
        stored = self._layout.name(name)
        filling = OPTIONAL.get((stored.module, stored.ending))
        if filling is not None and not self._layout.holds(stored):
            return np.full(length, filling, np.float32)
        values: Floats = read_floats(*self._layout.find(stored, (length,))).astype(np.float32)
        is_norm = "norm" in stored.module and stored.module != "ssm_norm"
        with np.errstate(all="ignore"):  # What is not finite is refused by `check`.
            if stored.module == "ssm_a":
                # The file has the rate of decay itself, negated.
                values = arithmetic.log(-values).astype(np.float32)
            elif is_norm and self._layout.architecture.norms_plus_one:
                values -= 1
        order = self._layout.row_order(stored, length)
        return values if order is None else values[order]

    def table(self, name: str, shape: tuple[int, int]) -> RowReader:
        """The file's one table keeps its own type on disk, and may be padded with more rows."""
        tensor = self._file.tensor(NGRAM_TABLE)
        if tensor.shape[1:] != shape[1:] or tensor.shape[0] < shape[0]:
            self._file.refuse_shape(NGRAM_TABLE, f"implies {shape}")
        read_floats(NGRAM_TABLE, tensor, range(1))  # An unsupported type is refused now.
        whole, size = TablePart(tensor.file, tensor.offset, shape[0]), tensor.part(0, 1).size
        return DiskTable(name, [whole], size, lambda data, _: floats_of(NGRAM_TABLE, tensor, data))

    def _matrix(self, name: str, shape: tuple[int, int]) -> tuple[StoredName, TensorLocation]:
        stored = self._layout.name(f"{name}.weight")
        return stored, self._layout.find(stored, shape)

    def _is_spare(self, name: str) -> bool:
        if block := BLOCK.match(name):
            return self._layout.architecture.is_spare(self._config, int(block[1]), block[2])
        return name in ROPE_TENSORS


def _is_quantized(file: GgufFile) -> bool:
    return any(tensor.kind not in FLOATS for tensor in file.tensors.values())


def _stays_float(stored: StoredName, found: TensorLocation) -> bool:
    return stored.module in DELICATE and found.tensor.kind in FLOATS
