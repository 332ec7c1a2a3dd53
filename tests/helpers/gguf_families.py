"""Writes tiny models of the newer families as GGUF, laid out as llama.cpp expects them."""

import copy
import re

import gguf
import numpy as np
import torch
from helpers import tiny
from helpers.foreign_files import add_byte_pairs, finish, interleave
from helpers.foreign_models import edit_json, edit_tensors

ARCHITECTURES = {
    "smollm3": "smollm3",
    "granite": "granite",
    "granitemoe": "granitemoe",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "granitemoehybrid": "granite",
    "ministral3": "mistral3",
    "qwen2": "qwen2vl",  # For text, the vision models differ from these only in their names.
    "qwen3": "qwen3vl",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gemma4_unified_text": "gemma4",
    "gpt_oss": "gpt-oss",
    "lfm2": "lfm2",
    "lfm2_moe": "lfm2moe",
    "lfm3": "lfm3",
}
PLAIN_FIELDS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_local_experts num_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size shared_intermediate_size",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "shortconv.l_cache": "conv_L_cache",
    "leading_dense_block_count": "num_dense_layers",
}
HEAD_PARTS = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
}
UNMAPPED = {
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "post_attention_layernorm.weight": "post_attention_norm.weight",
    "router.weight": "ffn_gate_inp.weight",
    "self_attn.sinks": "attn_sinks.weight",
    "gate_up_proj_bias": "ffn_gate_up_exps.bias",
    "down_proj_bias": "ffn_down_exps.bias",
    "expert_bias": "exp_probs_b.bias",
    "self_attn.g_proj.weight": "attn_gate.weight",
    "post_operator_norm.weight": "post_attention_norm.weight",
    "post_ffn_norm.weight": "post_ffw_norm.weight",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.down_proj": "ffn_down_exps.weight",
    **{f".{part}.weight": f"nextn.{part}.weight" for part in HEAD_PARTS.values()},
}
"""Names that the library's table lacks, or gives by architecture."""
MERGES = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
}


def add_draft_head(folder, model):
    """Gives a saved Qwen3.5 a head of random weights, and returns its tensors."""
    width, full = model.config.hidden_size, model.config.layer_types.index("full_attention")
    layer = copy.deepcopy(model.model.layers[full]).state_dict(prefix="mtp.layers.0.")
    head = {name: tensor + 0.01 * torch.randn_like(tensor) for name, tensor in layer.items()}
    for name in HEAD_PARTS:
        head[f"mtp.{name}.weight"] = 0.1 * torch.randn(
            (width, 2 * width) if name == "fc" else width
        )
    edit_tensors(folder, lambda tensors: tensors.update(head))
    edit_json(folder / "config.json", mtp_num_hidden_layers=1)
    return head


def describe(config, architecture, heads):
    """The fields of a file, for a config as transformers saves it."""
    kinds, rope = config.get("layer_types"), config["rope_parameters"]
    fields = {"block_count": config["num_hidden_layers"] + heads}
    for key, names in PLAIN_FIELDS.items():
        for name in names.split():
            if config.get(name) is not None:
                fields[key] = config[name]
    full = rope.get("full_attention", rope)
    fields["rope.freq_base"] = float(full["rope_theta"])
    if full["rope_type"] == "linear":
        fields |= {"rope.scaling.type": "linear", "rope.scaling.factor": float(full["factor"])}
    if full["rope_type"] == "yarn":
        fields |= {"rope.scaling.type": "yarn", "rope.scaling.factor": full["factor"]}
        fields["rope.scaling.original_context_length"] = full["original_max_position_embeddings"]
        fields["rope.scaling.yarn_truncate"] = full.get("truncate", True)
    if architecture == "mistral3":
        fields["rope.scaling.yarn_log_multiplier"] = full["mscale_all_dim"]
        fields["attention.temperature_scale"] = full["llama_4_scaling_beta"]
    if architecture.endswith("vl"):
        fields |= {"rope.dimension_sections": [6, 5, 5, 0], "n_deepstack_layers": 3}
    if config["model_type"] == "granitemoehybrid":
        fields |= {"ssm.conv_kernel": 4, "ssm.inner_size": 256, "rope.scaling.finetuned": True}
    if architecture == "gpt-oss":
        fields["expert_feed_forward_length"] = config["intermediate_size"]
    if architecture.startswith("lfm"):
        fields["attention.head_count_kv"] = [
            config["num_key_value_heads"] * (k != "conv") for k in kinds
        ]
    if architecture == "lfm2moe":
        fields["expert_gating_func"] = gguf.ExpertGatingFuncType.SIGMOID.value
    if architecture == "lfm3":
        fields["attention.sliding_window_pattern"] = [k == "sliding_attention" for k in kinds]
        fields["rope.freq_base_swa"] = rope["sliding_attention"]["rope_theta"]
        fields["rope.dimension_count"] = config["head_dim"]
    if architecture.startswith("qwen35"):
        values = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        recurrent = [kind == "linear_attention" for kind in kinds] + [False] * heads
        fields |= {"ssm.inner_size": values, "attention.recurrent_layers": recurrent}
        fields["rope.dimension_count"] = int(config["head_dim"] * rope["partial_rotary_factor"])
        fields |= {"rope.dimension_sections": [3, 3, 2, 0], "nextn_predict_layers": heads}
    if architecture == "gemma4":
        own = {int(layer): shape for layer, shape in config["per_layer_config"].items()}
        layers = [config | own.get(layer, {}) for layer in range(len(kinds))]
        first_shared = len(kinds) - config["num_kv_shared_layers"]
        wide = [config["use_double_wide_mlp"] and i >= first_shared for i in range(len(kinds))]
        fields |= {
            "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in kinds],
            "attention.key_length": layers[-1]["head_dim"],
            "attention.key_length_swa": layers[0]["head_dim"],
            "attention.head_count_kv": [layer["num_key_value_heads"] for layer in layers],
            "feed_forward_length": [config["intermediate_size"] * (1 + w) for w in wide],
        }
    return fields


def _dealt_out(values, config, width, axis=0):
    """Value head j of key head k goes to place j * keys + k. They are last on their axis."""
    keys, count = config["linear_num_key_heads"], config["linear_num_value_heads"]
    values = np.moveaxis(values, axis, 0)
    rest, heads = np.split(values, [len(values) - count * width])
    heads, share = np.split(heads, count), count // keys
    dealt = [heads[k * share + j] for j in range(share) for k in range(keys)]
    return np.moveaxis(np.concatenate([rest, *dealt]), 0, axis)


def _as_stored(name, values, config, architecture):
    if "linear_attn" in name and ".norm." not in name:
        is_wide = re.search("qkv|_z|conv1d|out_proj", name)
        width = config["linear_value_head_dim"] if is_wide else 1
        values = _dealt_out(values, config, width, int("out_proj" in name))
        return -np.exp(values) if name.endswith("A_log") else values.squeeze()
    if architecture in ("gemma3", "qwen35", "qwen35moe") and name.endswith("norm.weight"):
        return values + ("linear_attn" not in name)
    if architecture in ("smollm3", "granite", "granitemoe", "mistral3") and re.search(
        r"\.[qk]_proj", name
    ):
        heads = config["num_attention_heads" if "q_proj" in name else "num_key_value_heads"]
        return values[interleave(np.arange(len(values)), heads)]
    if architecture == "gpt-oss" and ".experts." in name:
        values = np.moveaxis(values, -1, 1)
        return np.concatenate([values[:, ::2], values[:, 1::2]], 1) if "gate_up" in name else values
    if name.endswith("conv.conv.weight"):
        return values.squeeze(1)
    return values.squeeze(0) if "shared_expert_gate" in name else values


def stored_tensors(model, architecture, head):
    config, tensors = model.config.to_dict(), {}
    layers = config["num_hidden_layers"]
    known = architecture.replace("lfm3", "lfm2")  # The library is older than LFM3.
    number = next(n for n, name in gguf.MODEL_ARCH_NAMES.items() if name == known)
    names = gguf.get_tensor_name_map(number, layers + 1)
    for name, tensor in (model.state_dict() | head).items():
        if name == "lm_head.weight" and config["tie_word_embeddings"]:
            continue
        if "shared_mlp.input_linear" in name:
            for part, half in zip(("gate", "up"), np.split(tensor.numpy(), 2), strict=True):
                tensors[f"blk.{name.split('.')[2]}.ffn_{part}.weight"] = half
            continue
        name = name.replace("shared_mlp.output_linear", "mlp.down_proj")
        if name.startswith("mtp."):
            _, part, rest = name.replace("layers.0.", "").split(".", 2)
            name = f"model.layers.{layers}.{HEAD_PARTS.get(part, part)}.{rest}"
        stored = names.get_name(name, try_suffixes=(".weight", ".bias"))
        for ending, own in UNMAPPED.items():
            is_plain_norm = "layernorm" in ending and not architecture.startswith(
                ("gemma", "qwen35", "gpt-oss")
            )
            if name.endswith(ending) and not is_plain_norm:
                stored = f"blk.{name.split('.')[2]}.{own}"
        if architecture == "lfm3":
            stored = stored.replace("token_embd_norm", "output_norm")
        tensors[stored] = _as_stored(name, tensor.numpy(), config, architecture)
    return tensors


def rearrange(tensors, merged):
    for name in list(tensors):
        if "ffn_gate_up_exps" in name and not merged:
            halves = np.split(tensors.pop(name), 2, axis=1)
            tensors |= {
                name.replace("gate_up", n): h for n, h in zip(("gate", "up"), halves, strict=True)
            }
        for whole, parts in MERGES.items() if merged else ():
            names = [name.replace(f".{parts[0]}.", f".{part}.") for part in parts]
            if f".{parts[0]}." in name and all(part in tensors for part in names):
                joined = np.concatenate([tensors.pop(part) for part in names])
                tensors[name.replace(parts[0], whole)] = joined


def save_family(path, model, kind="F32", head=None, merged=False, edit=None, blocks=None):
    """`merged` joins the tensors that newer files may join. `edit` gets fields and tensors.

    `blocks` gives a matrix's bytes and type, in place of `kind`.
    """
    config, architecture = model.config.to_dict(), ARCHITECTURES[model.config.model_type]
    fields = describe(config, architecture, int(bool(head)))
    tensors = stored_tensors(model, architecture, head or {})
    rearrange(tensors, merged)
    if architecture == "gemma4":
        pairs = fields["attention.key_length"] // 2
        tensors["rope_freqs.weight"] = np.where(np.arange(pairs) < pairs // 4, 1, 1e30)
    if architecture == "lfm2":
        fields["feed_forward_length"] = len(tensors["blk.0.ffn_up.weight"])
    if architecture == "lfm3":
        tensors["rope_freqs.weight"] = np.repeat([1, 1e30], config["head_dim"] // 4)
    if architecture in ("gpt-oss", "lfm3"):
        fields["attention.value_length"] = config["head_dim"]
    if edit:
        edit(fields, tensors)
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in fields.items():
        writer.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value))
    add_byte_pairs(writer, tiny.tokenizer().backend_tokenizer, "gpt-2")
    writer.add_chat_template(tiny.TEMPLATE)
    for name, values in tensors.items():
        stays = values.ndim == 1 or re.search(r"conv1d|conv\.conv|gate_inp|\.bias", name)
        chosen = gguf.GGMLQuantizationType["F32" if stays else kind]
        data = gguf.quantize(np.ascontiguousarray(values, np.float32), chosen)
        if blocks and not stays:
            data, chosen = blocks(name, values)
        writer.add_tensor(name, data, raw_dtype=chosen)
    return finish(writer)
