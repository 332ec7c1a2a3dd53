"""Gives the tensors of a folder the names that the families use, however they were saved.

A tensor that holds many matrices is listed as each of them. Nothing is read or copied.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from qspec_llm.checkpoint.tensors import KINDS, Entry, Strided, numpy_type
from qspec_llm.core.assets import MLX_STREAMS
from qspec_llm.core.errors import ModelError
from qspec_llm.core.matrix import table_parts

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
OTHER_MODALITIES = re.compile(
    r"(model\.)?(visual|vision_tower|vision_embedder|audio_tower|embed_vision|embed_audio"
    r"|multi_modal_projector|vision_model|connector|image_newline)\b"
)
RENAMES = (
    (r"^(model\.language_model|language_model\.model|model\.text_model)\.", "model."),
    (r"^(language_model|model)\.(?=lm_head\.|mtp\.)", ""),
    (r"\.router\.layer\.", ".router."),
    (r"(?<=block_sparse_moe)\.input_linear\.weight$", ".experts.gate_up_proj"),
    (r"(?<=block_sparse_moe)\.output_linear\.weight$", ".experts.down_proj"),
)
LFM_MLP = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
LFM_RENAMES = (
    (r"\.self_attn\.gate_proj\.", ".self_attn.g_proj."),
    *((rf"(?<=experts\.)(\d+)\.{w}\.", rf"\1.{name}.") for w, name in LFM_MLP.items()),
    *((rf"feed_forward\.{name}\.", f"feed_forward.{w}.") for w, name in LFM_MLP.items()),  # MLX.
)
GPT_OSS_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(?:_(bias|blocks|scales))?")
FUSED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(\.weight)?")
MLX_EXPERTS = re.compile(
    r"(.*)\.(?:switch_mlp|experts\.switch_glu|experts)\.((?:gate|up|down)_proj\.\w+)"
)
EXPERT_PARTS = {"gate_up": ("gate", "up"), "down": ("down",)}
MAX_EXPERTS = 1024
MAX_MLX_GROUP = 128
LAYER_TABLE = "model.embed_tokens_per_layer"
CONVOLUTION = ".conv1d.weight"
SHIFTED_NORM = re.compile(r"(.*_layernorm|.*\.[qk]_norm|model\.norm)\.weight")


@dataclass(frozen=True)
class PlusOne(Entry):
    """A norm stored as what it multiplies by, where transformers has one less."""


def is_for_text(name: str) -> bool:
    return not OTHER_MODALITIES.match(name)


def canonical(entries: dict[str, Entry], config: Mapping[str, Any]) -> dict[str, Entry]:
    # mlx-lm puts the taps of Qwen3.5's convolutions second, and adds one to its norms. Like
    # mlx-lm itself, we know the second by the first.
    is_shifted = any(n.endswith(CONVOLUTION) and e.shape[2:] == (1,) for n, e in entries.items())
    if is_shifted and any("hyper_connection" in name for name in entries):
        raise ModelError(f"this Qwen4 folder was saved for MLX, {MLX_STREAMS}")
    found, is_lfm = {}, str(config.get("model_type")).startswith("lfm")
    for name, entry in entries.items():
        if is_for_text(name):
            for pattern, new in (*RENAMES, *(LFM_RENAMES if is_lfm else ())):
                name = re.sub(pattern, new, name)
            if is_shifted and SHIFTED_NORM.fullmatch(name):
                entry = PlusOne(entry.file, entry.dtype, entry.shape, entry.offset)
            found.update(_parts(name, entry, config))
    return found


def _parts(name: str, entry: Entry, config: Mapping[str, Any]) -> dict[str, Entry]:
    shape, (module, _, ending) = entry.shape, name.rpartition(".")
    if entry.dtype not in KINDS or 0 in shape:
        return {name: entry}
    if name.endswith((CONVOLUTION, ".conv.conv.weight")) and len(shape) == 3 and 1 in shape[1:]:
        return {name: replace(entry, shape=(math.prod(shape),))}
    if module == LAYER_TABLE and len(shape) == 2:
        parts = table_parts(LAYER_TABLE, (shape[0], _table_width(config, shape[1])))
        return {f"{part}.{ending}": _rows(entry, rows) for part, rows in parts.items()}
    mixed = GPT_OSS_EXPERTS.fullmatch(name) if config.get("model_type") == "gpt_oss" else None
    if mixed and len(shape) > 1 and shape[0] <= MAX_EXPERTS:
        return _interleaved(entry, mixed[1], EXPERT_PARTS[mixed[2]], mixed[3] or "weight")
    stack = MLX_EXPERTS.fullmatch(name)
    if stack and ending == "bias" and len(shape) == 2 and shape[0] <= MAX_EXPERTS:
        return _interleaved(entry, f"{stack[1]}.experts", (stack[2].partition("_")[0],), ending)
    if stack and len(shape) == 3 and shape[0] <= MAX_EXPERTS:
        return _split(entry, [f"{stack[1]}.experts.{e}.{stack[2]}" for e in range(shape[0])])
    fused = FUSED_EXPERTS.fullmatch(name)
    if fused and len(shape) == 3 and shape[0] <= MAX_EXPERTS:
        kinds = EXPERT_PARTS[fused[2]]
        if _is_transposed(shape, kinds, config):
            return _interleaved(entry, fused[1], kinds, "weight", adjacent=True)
        names = [f"{fused[1]}.{e}.{kind}_proj.weight" for e in range(shape[0]) for kind in kinds]
        if not shape[1] % len(kinds):
            return _split(entry, names)
    return {name: entry}


def _is_transposed(
    shape: tuple[int, ...], kinds: tuple[str, ...], config: Mapping[str, Any]
) -> bool:
    """Qwen3-VL's experts were published with their inputs first. transformers goes by shape too."""
    hidden_axis = 2 if len(kinds) == 2 else 1
    is_vision = str(config.get("model_type")).startswith("qwen3_vl_moe")
    return is_vision and shape[hidden_axis] != config.get("hidden_size")


def _interleaved(
    entry: Entry, at: str, kinds: tuple[str, ...], ending: str, adjacent: bool = False
) -> dict[str, Entry]:
    """In each expert of gpt-oss, gate and up take turns by row, and floats are transposed."""
    (count, *stored), transposed = entry.shape, ending == "weight"
    rows, *rest = stored[::-1] if transposed else stored
    size, shape = math.prod(stored) * numpy_type(entry.dtype).itemsize, (rows // len(kinds), *rest)
    if rows % len(kinds):
        raise ModelError(f"{at} in {entry.path} has {rows} rows to share between gate and up")
    return {
        f"{at}.{e}.{kind}_proj.{ending}": Strided(
            entry.file,
            entry.dtype,
            shape,
            entry.offset + e * size,
            first,
            len(kinds),
            transposed,
            adjacent,
        )
        for e in range(count)
        for first, kind in enumerate(kinds)
    }


def _table_width(config: Mapping[str, Any], stored: int) -> int:
    """Returns the width in weights, which a packed table's fewer columns do not show."""
    layers, each = config.get("num_hidden_layers"), config.get("hidden_size_per_layer_input")
    width = layers * each if isinstance(layers, int) and isinstance(each, int) else 0
    return width if stored <= width <= stored * MAX_MLX_GROUP else stored


def _split(entry: Entry, names: list[str]) -> dict[str, Entry]:
    step = math.prod(entry.shape[:-1]) // len(names)
    return {name: _rows(entry, range(i * step, (i + 1) * step)) for i, name in enumerate(names)}


def _rows(entry: Entry, rows: range) -> Entry:
    width = entry.shape[-1]
    offset = entry.offset + rows.start * width * numpy_type(entry.dtype).itemsize
    return replace(entry, shape=(len(rows), width), offset=offset)
