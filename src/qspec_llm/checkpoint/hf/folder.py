"""Reads a model folder as transformers or mlx-lm saves it."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qspec_llm.checkpoint.files import read_json
from qspec_llm.checkpoint.foreign import CHUNK_WEIGHTS, ForeignWeights, rounded_matrix
from qspec_llm.checkpoint.hf import ngram_tables
from qspec_llm.checkpoint.hf.adapter import MergedTensors, adapted_text
from qspec_llm.checkpoint.hf.adapter_config import AdapterConfig
from qspec_llm.checkpoint.hf.float_formats import E4M3, Fp8Matrix, Nvfp4Matrix
from qspec_llm.checkpoint.hf.mlx_matrix import MlxMatrix
from qspec_llm.checkpoint.hf.mxfp4_matrix import Mxfp4Matrix
from qspec_llm.checkpoint.hf.packed import PackedMatrix
from qspec_llm.checkpoint.hf.pooling_files import with_pooling
from qspec_llm.checkpoint.hf.schemes import INTEGER_METHODS, Scheme, read_scheme
from qspec_llm.checkpoint.hf.tensor_names import EMBEDDING, HEAD, PlusOne, canonical
from qspec_llm.checkpoint.hf.tokenizer_files import read_text_assets
from qspec_llm.checkpoint.hf.weight_files import INDEX, WHOLE, weight_files
from qspec_llm.checkpoint.tensors import FLOATS, TensorFiles
from qspec_llm.core.assets import ModelAssets, text_config
from qspec_llm.core.errors import ModelError
from qspec_llm.core.matrix import Floats, Matrix, Run, row_chunks
from qspec_llm.core.ngrams import HASHES, RowReader
from qspec_llm.core.pooling import POOLING
from qspec_llm.core.program import Program

log = logging.getLogger(__name__)

PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
ADAPTER_TENSORS = (".lora_", ".base_layer.", ".ia3_", ".modules_to_save.")
MERGE = "it must be saved apart, as peft's save_pretrained does, or merged with merge_and_unload"
SPARE_TENSORS = (
    "inv_freq",
    ".q_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    ".k_zero_point",
    ".v_zero_point",
)
"""These follow from the config, or are for quantized attention."""
QuantizedMatrix = PackedMatrix | MlxMatrix | Fp8Matrix | Nvfp4Matrix | Mxfp4Matrix


class FloatWeights(ForeignWeights):
    def __init__(self, tensors: TensorFiles) -> None:
        self.tensors = tensors

    def check(self, program: Program) -> dict[str, str]:
        types = super().check(program)
        # transformers also runs such a model, and warns. Its makers' own code may read these.
        if unused := [name for name in self._unused(program) if not self._is_zero_bias(name)]:
            log.warning(
                "%s: ignoring %d tensors that the config has no use for, such as %s",
                self.tensors.paths[0].parent,
                len(unused),
                min(unused),
            )
        return types

    def stored_type(self, name: str, shape: tuple[int, int]) -> str:
        return self.tensors.typed(f"{name}.weight", shape, *FLOATS).dtype

    def matrix(self, name: str, shape: tuple[int, int]) -> Matrix:
        return Matrix((Run(16, self.tensors.read(f"{name}.weight", shape)),))

    def float_rows(self, name: str, shape: tuple[int, int], rows: range) -> NDArray[Any]:
        return self.tensors.read(f"{name}.weight", shape, rows)

    def vector(self, name: str, length: int) -> Floats:
        entry = self.tensors.typed(name, (length,), *FLOATS)
        values = self.tensors.read(name).astype(np.float32)
        return values - 1 if isinstance(entry, PlusOne) else values

    def table(self, name: str, shape: tuple[int, int]) -> RowReader:
        return ngram_tables.folder_table(self.tensors, name, shape)

    def _unused(self, program: Program) -> list[str]:
        matrices, vectors = {*program.matrices(), "lm_head"}, program.vectors()
        tables = tuple(table.name.rpartition(".")[0] for table in program.ngram_tables)
        return [
            name
            for name in self.tensors.entries
            if name not in vectors
            and not name.endswith(SPARE_TENSORS)
            and not name.startswith(tables)
            and (name.rpartition(".")[0] not in matrices or name.endswith(".bias"))
        ]

    def _is_zero_bias(self, name: str) -> bool:
        """Early AutoGPTQ gave one to every layer."""
        entry = self.tensors.entry(name)
        is_bias = name.endswith(".bias") and entry.dtype in FLOATS and len(entry.shape) == 1
        return is_bias and not self.tensors.read(name).any()


class PackedWeights(FloatWeights):
    """Packed matrices keep their values. FP8 and those that were left as floats go to 8 bits."""

    def __init__(self, tensors: TensorFiles, scheme: Scheme) -> None:
        super().__init__(tensors)
        self._scheme = scheme

    def stored_type(self, name: str, shape: tuple[int, int]) -> str:
        if packed := self._packed(name, shape):
            return packed.kind
        return super().stored_type(name, shape)

    def matrix(self, name: str, shape: tuple[int, int]) -> Matrix:
        if packed := self._packed(name, shape):
            return packed.read()
        return rounded_matrix(self, name, shape)

    def _packed(self, name: str, shape: tuple[int, int]) -> QuantizedMatrix | None:
        if self._scheme.method == "mlx":
            is_packed = f"{name}.scales" in self.tensors
            return MlxMatrix(self.tensors, name, shape) if is_packed else None
        if f"{name}.blocks" in self.tensors:
            return Mxfp4Matrix(self.tensors, name, shape)
        codes = self.tensors.entries.get(f"{name}.{self._scheme.codes}")
        stored = codes or self.tensors.entry(f"{name}.weight")
        if stored.dtype == E4M3:
            return Fp8Matrix(self.tensors, name, shape, self._scheme.blocks)
        if stored.dtype == "U8":
            return Nvfp4Matrix(self.tensors, name, shape)
        if codes and self._scheme.method in INTEGER_METHODS:
            return PackedMatrix(self.tensors, name, shape, self._scheme)
        return None


def read_folder(folder: Path, name: str, adapter: AdapterConfig | None = None) -> ModelAssets:
    config = read_folder_config(folder)
    scheme = read_scheme(config)
    tensors = open_tensors(folder, config)
    if adapted := [n for n in tensors.entries if any(word in n for word in ADAPTER_TENSORS)]:
        raise ModelError(
            f"{folder} has an adapter among its weights ({min(adapted):.120}), and {MERGE}"
        )
    if EMBEDDING.removeprefix("model.") in tensors:  # Saved by AutoModel, as embedding models are.
        tensors.entries = {f"model.{name}": entry for name, entry in tensors.entries.items()}
    has_head = config.get("tie_word_embeddings") or any("lm_head." in n for n in tensors.entries)
    if POOLING in config and not has_head:  # The embedding stands in, and is never used so.
        config["tie_word_embeddings"], config[POOLING]["has_head"] = True, False
    if scheme is not None and scheme.method == "mlx":
        # mlx-lm saves a head only if it runs one, and then may quantize it in a way of its own.
        may_tie = config.get("tie_word_embeddings") is not False
        config["tie_word_embeddings"] = may_tie and HEAD not in tensors
    if adapter is not None:
        tensors = MergedTensors(tensors, adapter, config)
    if config.get("tie_word_embeddings") and HEAD in tensors:
        if EMBEDDING not in tensors:
            tensors.entries[EMBEDDING] = tensors.entries[HEAD]
        elif not _same_values(tensors, EMBEDDING, HEAD):  # As in transformers, the tensors win.
            config["tie_word_embeddings"] = False
    text = read_text_assets(folder, config)
    if adapter is not None:
        text = adapted_text(text, adapter, config)
    names_head = config.get("mtp_num_hidden_layers") or config.get("num_mtp_layers")
    if names_head and not _has_mtp_head(tensors):
        config["mtp_num_hidden_layers"] = 0
    if hashes := ngram_tables.stored_hashes(tensors):
        config[HASHES] = hashes
    if scheme is None:
        merged = str(adapter.folder) if adapter else None
        return ModelAssets(name, config, FloatWeights(tensors), text, None, adapter=merged)
    return ModelAssets(
        name, config, PackedWeights(tensors, scheme), text, {"method": scheme.method}
    )


def read_folder_config(folder: Path) -> dict[str, Any]:
    """config.json, with the settings that ModelOpt, early AutoGPTQ and AutoAWQ keep beside it."""
    config = text_config(read_json(folder / "config.json"))
    for file, method in (("quantize_config.json", "gptq"), ("quant_config.json", "awq")):
        if not config.get("quantization_config") and (folder / file).exists():
            config["quantization_config"] = {"quant_method": method} | read_json(folder / file)
    modelopt = read_json(folder / "hf_quant_config.json", optional=True).get("quantization")
    # With no algorithm, ModelOpt has quantized only the KV cache.
    if isinstance(modelopt, dict) and modelopt.get("quant_algo"):
        config["quantization_config"] = config.get("quantization_config") or modelopt
    if (folder / "hadamard_packing.json").exists():
        raise ModelError(f"{folder} has weights rotated for another engine (hadamard_packing.json)")
    return with_pooling(config, folder)


def open_tensors(folder: Path, config: Mapping[str, Any]) -> TensorFiles:
    names = sorted(path.name for path in folder.iterdir())
    if not (chosen := weight_files(folder, names)):
        pickle = next((name for name in names if name.endswith(PICKLES)), None)
        raise ModelError(
            f"{folder / WHOLE} is missing, and so is {INDEX}; QSpec reads weights only from "
            "safetensors" + (f", since a pickle such as {pickle} can run code" if pickle else "")
        )
    tensors = TensorFiles(folder / name for name in chosen)
    tensors.entries = canonical(tensors.entries, config)
    return tensors


def _has_mtp_head(tensors: TensorFiles) -> bool:
    """transformers drops it when it saves a model. So does mlx-lm, whose norms it may not share."""
    is_from_mlx = any(isinstance(entry, PlusOne) for entry in tensors.entries.values())
    return not is_from_mlx and any(name.startswith("mtp.") for name in tensors.entries)


def _same_values(tensors: TensorFiles, first: str, second: str) -> bool:
    shape = tensors.entry(first).shape
    if len(shape) != 2 or 0 in shape or tensors.entry(second).shape != shape:
        return True  # One of them is no head, and the config says to use the other.
    for rows in row_chunks(shape, CHUNK_WEIGHTS):
        a, b = (tensors.read(name, rows=rows) for name in (first, second))
        if not np.array_equal(a.astype(np.float32), b.astype(np.float32)):
            return False
    return True
