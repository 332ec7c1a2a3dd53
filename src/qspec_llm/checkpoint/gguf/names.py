"""What a GGUF file calls each of the tensors that the families ask for."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from qspec_llm.checkpoint.gguf import qwen4

LAYER_TABLE = "per_layer_token_embd"
OUTER = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "model.embedding_norm": "output_norm",
    "lm_head": "output",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
    **qwen4.OUTER,
}
IN_BLOCK = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    # Experts.
    "mlp.gate": "ffn_gate_inp",
    "block_sparse_moe.router": "ffn_gate_inp",
    "router.proj": "ffn_gate_inp",
    "mlp.router": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
    "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
    # Qwen3.5.
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mtp.fc": "nextn.eh_proj",
    "mtp.pre_fc_norm_embedding": "nextn.enorm",
    "mtp.pre_fc_norm_hidden": "nextn.hnorm",
    "mtp.norm": "nextn.shared_head_norm",
    **qwen4.IN_BLOCK,
    # Gemma.
    "pre_feedforward_layernorm": "ffn_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm": "post_ffw_norm",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    # LFM.
    "operator_norm": "attn_norm",
    "ffn_norm": "ffn_norm",
    "post_operator_norm": "post_attention_norm",
    "post_ffn_norm": "post_ffw_norm",
    "self_attn.out_proj": "attn_output",
    "self_attn.q_layernorm": "attn_q_norm",
    "self_attn.k_layernorm": "attn_k_norm",
    "self_attn.g_proj": "attn_gate",
    "conv.conv": "shortconv.conv",
    "conv.in_proj": "shortconv.in_proj",
    "conv.out_proj": "shortconv.out_proj",
    "feed_forward.w1": "ffn_gate",
    "feed_forward.w3": "ffn_up",
    "feed_forward.w2": "ffn_down",
    "feed_forward.gate": "ffn_gate_inp",
}
WHOLE = {
    "linear_attn.A_log": ("ssm_a", ""),
    "linear_attn.dt_bias": ("ssm_dt", ".bias"),
    "self_attn.sinks": ("attn_sinks", ".weight"),
    "feed_forward.expert_bias": ("exp_probs_b", ".bias"),
    "layer_scalar": ("layer_output_scale", ".weight"),
    "router.scale": ("ffn_gate_inp", ".scale"),
    "router.per_expert_scale": ("ffn_down_exps", ".scale"),
}
"""These names change their ending too."""
LAYER = re.compile(r"(model|mtp)\.layers\.(\d+)\.(.+)")
EXPERT = re.compile(r"(?:\w+\.)?experts\.(\d+)\.(gate|up|down)_proj")
TABLE_PART = re.compile(r"model\.embed_tokens_per_layer\.(\d+)")


class StoredName(NamedTuple):
    block: int | None
    module: str
    ending: str
    number: int | None = None
    """The index of an expert in its stack, or of a part of a table."""

    def __str__(self) -> str:
        return ("" if self.block is None else f"blk.{self.block}.") + self.module + self.ending


def stored_name(name: str, layers: int, own: Mapping[str, str]) -> StoredName:
    """`own` holds the names in which an architecture differs. An MTP head follows `layers`."""
    block = layers
    if layer := LAYER.fullmatch(name):
        block, name = int(layer[2]) + (layers if layer[1] == "mtp" else 0), layer[3]
    if name in WHOLE:
        return StoredName(block, *WHOLE[name])
    module, _, ending = name.rpartition(".")
    if module in OUTER:
        return StoredName(None, own.get(module) or OUTER[module], f".{ending}")
    if part := TABLE_PART.fullmatch(module):
        return StoredName(None, LAYER_TABLE, f".{ending}", int(part[1]))
    if expert := EXPERT.fullmatch(module):
        return StoredName(block, f"ffn_{expert[2]}_exps", f".{ending}", int(expert[1]))
    return StoredName(block, own.get(module) or IN_BLOCK[module], f".{ending}")
