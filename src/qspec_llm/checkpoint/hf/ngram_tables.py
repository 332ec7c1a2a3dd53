"""Finds Qwen4's n-gram tables, and the constants of their hashes, among a folder's tensors."""

import itertools
import re

import numpy as np

from qspec_llm.checkpoint.disk_table import DiskTable, TablePart
from qspec_llm.checkpoint.hf.float_formats import E4M3
from qspec_llm.checkpoint.tensors import FLOATS, TensorFiles, numpy_type
from qspec_llm.core.errors import ModelError
from qspec_llm.core.matrix import Floats

MODULE = ".ple.ple_embedding."
CONSTANTS = {
    "multipliers": "layer_multipliers",
    "sizes": "ngram_heads_vocab_sizes",
    "offsets": "ngram_heads_offsets",
}
CONSTANT = re.compile(rf"model\.layers\.(\d{{1,4}}){re.escape(MODULE)}(\w+)")
MOST_CONSTANTS = 1024


def stored_hashes(tensors: TensorFiles) -> dict[str, dict[str, list[int]]]:
    """Returns them by layer. In transformers too, they win over those that the config implies."""
    found: dict[str, dict[str, list[int]]] = {}
    keys = {stored: key for key, stored in CONSTANTS.items()}
    for name, entry in tensors.entries.items():
        if (match := CONSTANT.fullmatch(name)) and match[2] in keys:
            if entry.dtype != "I64" or len(entry.shape) != 1 or entry.shape[0] > MOST_CONSTANTS:
                raise ModelError(f"{name} in {entry.path} is not a short list of 64-bit integers")
            found.setdefault(match[1], {})[keys[match[2]]] = tensors.read(name).tolist()
    return found


def folder_table(tensors: TensorFiles, name: str, shape: tuple[int, int]) -> DiskTable:
    """A table is one tensor or numbered shards, and may be padded with more rows."""
    shards = (f"{name}.shard_{index}.weight" for index in itertools.count())
    names = list(itertools.takewhile(tensors.__contains__, shards)) or [f"{name}.weight"]
    kind, parts = tensors.entry(names[0]).dtype, []
    if kind not in (*FLOATS, E4M3):
        raise ModelError(
            f"{names[0]} has type {kind}, and QSpec reads n-gram tables of FP8 or wider floats; "
            "use the original model, its FP8 version or a GGUF file"
        )
    for part in names:
        entry = tensors.typed(part, (*tensors.entry(part).shape[:1], shape[1]), kind)
        parts.append(TablePart(entry.file, entry.offset, entry.shape[0]))
    if (rows := sum(part.rows for part in parts)) < shape[0]:
        raise ModelError(
            f"{name} in {parts[0].file.path.parent} has {rows} rows in {len(parts)} shards, but "
            f"the config implies {shape[0]}"
        )
    if kind != E4M3:
        floats = numpy_type(kind)
        return DiskTable(name, parts, shape[1] * floats.itemsize, lambda data, _: data.view(floats))
    values = _byte_values(tensors, f"{name}.weight_scale")
    return DiskTable(name, parts, shape[1], lambda data, _: values[data])


def _byte_values(tensors: TensorFiles, name: str) -> Floats:
    """Returns what each byte of an FP8 table stands for. All its shards share the scale `name`."""
    import ml_dtypes

    tensors.typed(name, (1,) * len(tensors.entry(name).shape), *FLOATS)
    floats: Floats = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    return floats * float(tensors.read(name).astype(np.float32).item())
