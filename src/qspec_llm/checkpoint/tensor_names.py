"""Gives the tensors of a folder the names that the families use, however they were saved.

A tensor that holds many matrices is listed as each of them. Nothing is read or copied.
"""

import math
import re
from dataclasses import replace

from qspec_llm.checkpoint.tensors import KINDS, Entry, numpy_type
from qspec_llm.core.matrix import table_parts

OTHER_SENSES = re.compile(
    r"(model\.)?(visual|vision_tower|vision_embedder|audio_tower|embed_vision|embed_audio"
    r"|multi_modal_projector)\."
)
RENAMES = (
    (r"^(model\.language_model|language_model\.model)\.", "model."),
    (r"^(language_model|model)\.(?=lm_head\.|mtp\.)", ""),
    (r"\.router\.layer\.", ".router."),
    (r"(?<=block_sparse_moe)\.input_linear\.weight$", ".experts.gate_up_proj"),
    (r"(?<=block_sparse_moe)\.output_linear\.weight$", ".experts.down_proj"),
)
FUSED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(\.weight)?")
EXPERT_PARTS = {"gate_up": ("gate", "up"), "down": ("down",)}
MAX_EXPERTS = 1024
LAYER_TABLE = "model.embed_tokens_per_layer"


def is_for_text(name: str) -> bool:
    return not OTHER_SENSES.match(name)


def canonical(entries: dict[str, Entry]) -> dict[str, Entry]:
    found = {}
    for name, entry in entries.items():
        if is_for_text(name):
            for pattern, new in RENAMES:
                name = re.sub(pattern, new, name)
            found.update(_parts(name, entry))
    return found


def _parts(name: str, entry: Entry) -> dict[str, Entry]:
    shape = entry.shape
    if entry.dtype not in KINDS or 0 in shape:
        return {name: entry}
    if name.endswith(".conv1d.weight") and len(shape) == 3 and shape[1] == 1:
        return {name: replace(entry, shape=(math.prod(shape),))}
    if name == f"{LAYER_TABLE}.weight" and len(shape) == 2:
        parts = table_parts(LAYER_TABLE, (shape[0], shape[1]))
        return {f"{part}.weight": _rows(entry, rows) for part, rows in parts.items()}
    fused = FUSED_EXPERTS.fullmatch(name)
    if fused and len(shape) == 3 and shape[0] <= MAX_EXPERTS:
        kinds = EXPERT_PARTS[fused[2]]
        names = [f"{fused[1]}.{e}.{kind}_proj.weight" for e in range(shape[0]) for kind in kinds]
        step, odd = divmod(shape[1], len(kinds))
        if not odd:
            return {n: _rows(entry, range(i * step, (i + 1) * step)) for i, n in enumerate(names)}
    return {name: entry}


def _rows(entry: Entry, rows: range) -> Entry:
    width = entry.shape[-1]
    offset = entry.offset + rows.start * width * numpy_type(entry.dtype).itemsize
    return replace(entry, shape=(len(rows), width), offset=offset)
