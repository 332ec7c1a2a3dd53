"""Where a matrix or a vector lies in a GGUF file, and in what order its rows and columns are."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qspec_llm.checkpoint.gguf.families import ARCHITECTURES
from qspec_llm.checkpoint.gguf.file import GgufFile, Tensor
from qspec_llm.checkpoint.gguf.names import LAYER_TABLE, StoredName, stored_name
from qspec_llm.checkpoint.tensors import FLOATS
from qspec_llm.core.matrix import table_parts

MERGED = {
    "attn_q": ("attn_qkv", 0),
    "attn_k": ("attn_qkv", -2),
    "attn_v": ("attn_qkv", -1),
    "attn_qkv": ("attn_qkv_gate", 0),
    "attn_gate": ("attn_qkv_gate", -1),
    "ssm_beta": ("ssm_beta_alpha", 0),
    "ssm_alpha": ("ssm_beta_alpha", -1),
    "hc_attn_down": ("hc_attn_down_inject", 0),
    "hc_attn_inject": ("hc_attn_down_inject", -1),
    "hc_ffn_down": ("hc_ffn_down_inject", 0),
    "hc_ffn_inject": ("hc_ffn_down_inject", -1),
    "ffn_gate_exps": ("ffn_gate_up_exps", 0),
    "ffn_up_exps": ("ffn_gate_up_exps", -1),
}
"""The tensor that may hold each with others, and its place there: from the end if negative."""
TAPS = {
    "ssm_conv1d": "linear_conv_kernel_dim",
    "shortconv.conv": "conv_L_cache",
    "ple_conv1d": "ple_conv_kernel_size",
}
"""These fields give the length of each kind of convolution."""
Order = NDArray[np.int32]
"""An order gives the file's index for each of our rows or columns."""


class TensorLocation(NamedTuple):
    name: str
    tensor: Tensor
    """The part of the file's tensor `name` that was asked for."""


class TensorLayout:
    def __init__(self, file: GgufFile, config: Mapping[str, Any]) -> None:
        self._file, self._config = file, config
        self.architecture = ARCHITECTURES[file.fields["general.architecture"]]

    def name(self, name: str) -> StoredName:
        return stored_name(name, self._config["num_hidden_layers"], self.architecture.names)

    def find(self, stored: StoredName, shape: tuple[int, ...]) -> TensorLocation:
        """Checks that the part is there. Whether a tensor holds more is for the caller to see."""
        name, place = self._holder(stored)
        if stored.module in TAPS and stored.ending == ".weight":
            taps = self._config[TAPS[stored.module]]
            return TensorLocation(name, self._file.tensor(name, (shape[0] // taps, taps)))
        tensor = self._file.tensor(name)
        if stored.module == "ffn_gate_inp_shexp":
            tensor = replace(tensor, shape=(1, *tensor.shape)[-max(len(tensor.shape), 2) :])
        elif stored.module == LAYER_TABLE:
            rows = self._table_rows(stored, shape[1])
            tensor = self._file.tensor(name, (self._config["vocab_size"], shape[1]))
            tensor = tensor.part(rows.start, len(rows))
        elif stored.number is not None:
            if len(tensor.shape) != len(shape) + 1 or stored.number >= tensor.shape[0]:
                self._file.refuse_shape(name, f"implies {stored.number + 1} or more experts")
            tensor = replace(tensor.part(stored.number, 1), shape=tensor.shape[1:])
        if place is not None and (len(tensor.shape) > 1 or tensor.kind in FLOATS):
            first = tensor.shape[0] + place * shape[0] if place else 0
            if 0 <= first <= tensor.shape[0] - shape[0]:
                tensor = tensor.part(first, shape[0])
        if tensor.shape != shape:
            self._file.refuse_shape(name, f"implies {shape} for {stored}")
        return TensorLocation(name, tensor)

    def holds(self, stored: StoredName) -> bool:
        return self._holder(stored)[0] in self._file.tensors

    def row_order(self, stored: StoredName, rows: int) -> Order | None:
        """A vector's values count as its rows."""
        config, module = self._config, stored.module
        if self.architecture.interleaved and module in ("attn_q", "attn_k"):
            pairs = np.arange(rows, dtype=np.int32).reshape(-1, config["head_dim"] // 2, 2)
            return pairs.swapaxes(1, 2).ravel()
        if module in ("attn_qkv", "attn_gate"):
            return self._value_heads(rows, "linear_value_head_dim")
        if module == "ssm_conv1d":
            return self._value_heads(rows, "linear_value_head_dim", "linear_conv_kernel_dim")
        if module in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta"):
            return self._value_heads(rows)
        return None

    def column_order(self, stored: StoredName, columns: int) -> Order | None:
        if stored.module == "ssm_out":
            return self._value_heads(columns, "linear_value_head_dim")
        return None

    def _value_heads(self, length: int, *sizes: str) -> Order | None:
        """A delta net's value heads end an axis, and `sizes` multiply to the length of each.

        We keep together those that share a key head. The file deals them out in turns.
        """
        keys, values = (
            self._config.get(f"linear_num_{kind}_heads", 0) for kind in ("key", "value")
        )
        if keys == values:
            return None
        width = math.prod(self._config[size] for size in sizes)
        order, first = np.arange(length, dtype=np.int32), length - values * width
        order[first:] = order[first:].reshape(-1, keys, width).swapaxes(0, 1).flatten()
        return order

    def _holder(self, stored: StoredName) -> tuple[str, int | None]:
        if str(stored) not in self._file.tensors and stored.module in MERGED:
            module, place = MERGED[stored.module]
            if (name := str(stored._replace(module=module))) in self._file.tensors:
                return name, place
        return str(stored), None

    def _table_rows(self, stored: StoredName, width: int) -> range:
        parts = table_parts(LAYER_TABLE, (self._config["vocab_size"], width))
        return parts[f"{LAYER_TABLE}.{stored.number}"]
