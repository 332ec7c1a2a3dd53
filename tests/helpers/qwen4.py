"""Qwen4's draft head from transformers' own layer, and Qwen4 with experts as a GGUF file."""

import copy
import re

import gguf
import numpy as np
import torch
from helpers import gguf_families, tiny
from helpers.foreign_files import add_byte_pairs, finish
from helpers.foreign_models import edit_json, edit_tensors
from transformers.modeling_layers import MtpLayerHC

ARCHITECTURE = "qwen4exp"
HEAD_NAMES = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "e_proj": "fc_embedding",
    "h_proj": "fc_hidden",
    "mtp_block": "layers.0",
}
STORED_NAMES = (
    (r"^model\.layers\.", "blk."),
    (r"attn_hyper_connection\.", "hc_attn_"),
    (r"mlp_hyper_connection\.", "hc_ffn_"),
    (r"^model\.hyper_connection_mixer\.", "output_hc_"),
    (r"hyper_connection_mixer\.", "nextn.hc_head_"),
    (r"input_mix_weight_|block_(?=inject)|(?<=inject)_weight|self_attn\.", ""),
    (r"_layernorm", "_norm"),
    (r"ple\.ple_embedding\.ngram_embedding", "table"),
    (r"ple\.(\w+?)(_proj)?\.weight", r"ple_\1.weight"),
    (r"blk\.\d+\.table", "per_layer_token_embd"),
)
OWN = re.compile(r"hyper_connection|\.indexer\.|\.ple\.|\.fc_")


def add_draft_head(folder, model):
    """Gives a saved Qwen4 a head of random weights. Returns the head and its tensors."""
    config, inner = copy.deepcopy(model.config), model.model
    config.layer_types, config.ple_layer_ids = ["indexed_attention"], []
    mixer = inner.hyper_connection_mixer
    head = MtpLayerHC(config, type(inner.layers[0]), type(mixer.hc_norm), type(mixer), 0).eval()
    tensors = {}
    for name, tensor in head.named_parameters():
        tensor.data = 0.08 * torch.randn_like(tensor)
        part, rest = name.split(".", 1)
        tensors[f"mtp.{HEAD_NAMES.get(part, part)}.{rest}"] = tensor.data
    edit_tensors(folder, lambda saved: saved.update(tensors))
    edit_json(folder / "config.json", mtp_num_hidden_layers=1)
    return head, tensors


class _Without:
    """Stands for the model less the tensors that Qwen3.5 lacks."""

    def __init__(self, model):
        self.config = model.config
        self.state_dict = lambda: _shared(model.state_dict())


def _shared(tensors):
    return {name: tensor for name, tensor in tensors.items() if not OWN.search(name)}


def _own_tensors(model, head):
    config, tensors = model.config, {}
    last = f"model.layers.{config.num_hidden_layers}."
    for name, tensor in (model.state_dict() | head).items():
        if not OWN.search(name) or not tensor.is_floating_point() or ".fc_" in name:
            continue
        name = re.sub(r"^mtp\.(layers\.0\.)?", last, name).replace(".hc_norm.", ".norm.")
        for pattern, new in STORED_NAMES:
            name = re.sub(pattern, new, name)
        values = tensor.numpy().squeeze() + ("norm" in name)
        if "index_qk_proj" in name:
            queries, key = np.split(values, [-config.indexer_head_dim])
            tensors[name.replace("index_qk", "q")], values = queries, key
        tensors[name.replace("index_qk", "k")] = values
    if head:
        halves = [head[f"mtp.fc_{part}.weight"].numpy() for part in ("embedding", "hidden")]
        tensors[f"blk.{config.num_hidden_layers}.nextn.eh_proj.weight"] = np.hstack(halves)
    return tensors


def _fields(model, heads):
    config, (layer,) = model.config, model.config.ple_layer_ids
    table = model.model.layers[layer - 1].ple.ple_embedding
    fields = gguf_families.describe(config.to_dict(), "qwen35moe", heads)
    ratios = [config.indexer_compress_ratio * (not r) for r in fields["attention.recurrent_layers"]]
    return fields | {
        "hyper_connection.count": config.hc_count,
        "hyper_connection.low_rank": config.hc_lowrank,
        "attention.indexer.head_count": config.indexer_n_heads,
        "attention.indexer.key_length": config.indexer_head_dim,
        "attention.indexer.top_k": config.indexer_budget,
        "attention.compress_ratios": ratios,
        "embedding_length_per_layer_input": table.ngram_embedding.embedding_dim,
        "ple.layers": [layer - 1],
        "ple.ngram_size": config.ngram_size,
        "ple.heads_per_ngram": config.heads_per_ngram,
        "ple.conv_kernel": config.ple_conv_kernel_size,
        "ple.eos_token_id": config.eos_token_id,
        "ple.layer_multipliers": table.layer_multipliers.tolist(),
        "ple.head_offsets": table.ngram_heads_offsets.tolist(),
        "ple.head_vocab_sizes": table.ngram_heads_vocab_sizes.tolist(),
    }


def save_gguf(path, model, head, kind="F32", merged=False, edit=None):
    fields = _fields(model, int(bool(head)))
    tensors = gguf_families.stored_tensors(_Without(model), "qwen35moe", _shared(head))
    tensors |= _own_tensors(model, head)
    gguf_families.rearrange(tensors, merged)
    for name in [name for name in tensors if merged and "_inject" in name]:
        both = [tensors.pop(name.replace("inject", "down")), tensors.pop(name)]
        tensors[name.replace("inject", "down_inject")] = np.concatenate(both)
    if edit:
        edit(fields, tensors)
    writer, types = gguf.GGUFWriter(path, ARCHITECTURE), gguf.GGUFValueType
    for key, value in fields.items():
        items = types.UINT64 if key.startswith(("ple.head_", "ple.layer_")) else None
        writer.add_key_value(f"{ARCHITECTURE}.{key}", value, types.get_type(value), items)
    add_byte_pairs(writer, tiny.tokenizer().backend_tokenizer, "gpt-2")
    for name, values in tensors.items():
        stays = values.ndim == 1 or re.search("conv1d|gate_inp", name)
        chosen = gguf.GGMLQuantizationType["F32" if stays else kind]
        data = gguf.quantize(np.ascontiguousarray(values, np.float32), chosen)
        writer.add_tensor(name, data, raw_dtype=chosen)
    return finish(writer)
