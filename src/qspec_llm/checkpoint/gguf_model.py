"""Presents a GGUF file as a model in transformers' terms: a config, and weights by their names."""

import logging
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qspec_llm.checkpoint.foreign import ForeignWeights, Rounder, in_pieces, to_eight_bits
from qspec_llm.checkpoint.gguf_blocks import EXACT, read_exact, read_floats
from qspec_llm.checkpoint.gguf_file import GgufFile, Tensor
from qspec_llm.checkpoint.gguf_tokenizer import gguf_text_assets
from qspec_llm.checkpoint.tensors import FLOATS
from qspec_llm.core.assets import ROPE_GAIN, ModelAssets
from qspec_llm.core.errors import ModelError
from qspec_llm.core.matrix import Floats, Matrix, Run
from qspec_llm.core.program import Program

log = logging.getLogger(__name__)

ARCHITECTURES = ("llama", "qwen2", "qwen3", "phi3")
"""Mistral's files say llama."""
FIELDS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "max_position_embeddings": "context_length",
    "sliding_window": "attention.sliding_window",
    "rope_theta": "rope.freq_base",
    "num_experts": "expert_count",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "is_causal": "attention.causal",
}
SCALING_FIELDS = {
    "factor": "factor",
    "original_max_position_embeddings": "original_context_length",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "truncate": "yarn_truncate",
}
OTHER_KEYS = (
    "attention.key_length",
    "attention.value_length",
    "rope.dimension_count",
    "rope.scale_linear",
    "rope.scaling.attn_factor",
    "rope.scaling.finetuned",
    "rope.scaling.type",
    "tensor_data_layout",
    "vocab_size",
)
"""Read below, borne out by the tensors' shapes, or only descriptive."""
NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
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
}
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")


def read_gguf(file: GgufFile, name: str, rounder: Rounder) -> ModelAssets:
    """A file of nothing but floats counts as unquantized."""
    config = gguf_config(file)
    _report_unread(file)
    quantized = any(tensor.kind not in FLOATS for tensor in file.tensors.values())
    weights = GgufWeights(file, config["head_dim"], rounder if quantized else None)
    text = gguf_text_assets(file)
    return ModelAssets(name, config, weights, text, {"method": "gguf"} if quantized else None)


def gguf_config(file: GgufFile) -> dict[str, Any]:
    if file.fields.get("general.type") == "adapter":
        raise ModelError(
            f"{file.path} is an adapter, and QSpec does not apply adapters; merge it into its "
            "model, as llama-export-lora does"
        )
    if rotations := [key for key in file.fields if key.startswith("prism.hadamard.")]:
        raise ModelError(f"{file.path} has weights rotated for another engine ({rotations[0]:.80})")
    kind = file.field("general.architecture", str)
    if kind not in ARCHITECTURES:
        raise ModelError(
            f"the architecture {kind!r:.80} of {file.path} is not supported; QSpec runs GGUF "
            f"files of these: {', '.join(ARCHITECTURES)}"
        )
    config = {name: file.fields.get(f"{kind}.{key}") for name, key in FIELDS.items()}
    hidden = file.field(f"{kind}.embedding_length", int)
    heads = file.field(f"{kind}.attention.head_count", int)
    head_dim = file.field(f"{kind}.attention.key_length", int, hidden // max(heads, 1))
    rotated = file.field(f"{kind}.rope.dimension_count", int, head_dim)
    scaling = _rope_scaling(file, f"{kind}.rope.", rotated // 2)
    return config | {
        "model_type": "mistral" if kind == "llama" and config["sliding_window"] else kind,
        "vocab_size": _tensor(file, "token_embd.weight").shape[0],
        "head_dim": head_dim,
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "attention_bias": "blk.0.attn_q.bias" in file.tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in file.tensors,
        # Just above the ratio, which is rounded down when it is turned back into a width.
        "partial_rotary_factor": 1 if rotated == head_dim else (rotated + 0.5) / max(head_dim, 1),
        "rope_scaling": scaling,
    }


def _rope_scaling(file: GgufFile, prefix: str, pairs: int) -> dict[str, Any]:
    """As in llama.cpp, `attn_factor` multiplies whatever scale the kind of scaling has itself."""
    scaling = {name: file.fields.get(f"{prefix}scaling.{k}") for name, k in SCALING_FIELDS.items()}
    older = file.field(f"{prefix}scale_linear", float, 0.0)
    factor = file.field(f"{prefix}scaling.factor", float, older)
    kind = file.field(f"{prefix}scaling.type", str, "linear" if factor else "none")
    gain = file.field(f"{prefix}scaling.attn_factor", float, 1.0)
    divisors = [name for name in ROPE_TENSORS if name in file.tensors]
    if divisors and kind in ("none", "longrope") and (kind == "none" or factor in (0, 1)):
        # Llama 3's scaling is stored as a divisor for each frequency: long RoPE with one set.
        names = ROPE_TENSORS[:1] * 2 if divisors[0] == ROPE_TENSORS[0] else ROPE_TENSORS[1:]
        short, long = (read_floats(n, _tensor(file, n, (pairs,))).tolist() for n in names)
        factors = {"short_factor": short, "long_factor": long, "attention_factor": gain}
        return scaling | factors | {"rope_type": "longrope"}
    if divisors or f"{prefix}scaling.yarn_log_multiplier" in file.fields:
        raise ModelError(f"{file.path} adjusts its {kind!r:.40} RoPE scaling in an unsupported way")
    if not math.isclose(gain, 1):
        scaling[ROPE_GAIN] = gain
    return scaling | {"rope_type": "default" if kind == "none" else kind, "factor": factor or 1.0}


def _report_unread(file: GgufFile) -> None:
    """llama.cpp reads these only for other architectures, so the logits are the same as its."""
    prefix = f"{file.fields['general.architecture']}."
    read = {*FIELDS.values(), *(f"rope.scaling.{key}" for key in SCALING_FIELDS.values())}
    unread = [
        key
        for key, value in file.fields.items()
        if key.startswith(prefix) and value and key.removeprefix(prefix) not in {*read, *OTHER_KEYS}
    ]
    if unread:
        log.warning("%s: ignoring %.300s, as llama.cpp does", file.path, ", ".join(unread))


class GgufWeights(ForeignWeights):
    def __init__(self, file: GgufFile, head_dim: int, rounder: Rounder | None) -> None:
        """With no `rounder`, floats stay as they are."""
        self._file, self._head_dim, self._rounder = file, head_dim, rounder
        self._interleaved = file.fields["general.architecture"] == "llama"

    def check(self, program: Program) -> dict[str, str]:
        types = super().check(program)
        used = map(_stored_name, [*(f"{name}.weight" for name in types), *program.vectors()])
        if extra := self._file.tensors.keys() - {*used, *ROPE_TENSORS}:
            raise ModelError(
                f"{self._file.path} has the tensor {min(extra)!r:.80}, which is no part of the "
                "architecture that it names"
            )
        return types

    def stored_type(self, name: str, shape: tuple[int, int]) -> str:
        return _tensor(self._file, _stored_name(f"{name}.weight"), shape).kind

    def matrix(self, name: str, shape: tuple[int, int]) -> Matrix:
        stored = _stored_name(f"{name}.weight")
        tensor = _tensor(self._file, stored, shape)

        def convert(rows: range) -> Run:
            if tensor.kind in EXACT:
                return read_exact(stored, tensor, rows)
            values = read_floats(stored, tensor, rows)
            return (
                to_eight_bits(stored, values, self._rounder) if self._rounder else Run(16, values)
            )

        run, order = in_pieces(shape, convert), self._row_order(stored, shape[0])
        return Matrix((run if order is None else run.take_rows(order),))

    def float_rows(self, name: str, shape: tuple[int, int], rows: range) -> NDArray[Any]:
        stored = _stored_name(f"{name}.weight")
        return read_floats(stored, _tensor(self._file, stored, shape), rows)

    def vector(self, name: str, length: int) -> Floats:
        stored = _stored_name(name)
        if stored.endswith("attn_output.bias") and stored not in self._file.tensors:
            return np.zeros(length, np.float32)  # Some models have biases on q, k and v alone.
        values = read_floats(stored, _tensor(self._file, stored, (length,))).astype(np.float32)
        order = self._row_order(stored, length)
        return values if order is None else values[order]

    def _row_order(self, stored: str, rows: int) -> NDArray[Any] | None:
        """Llama files put a head's rotated pairs side by side, and ours are half a head apart."""
        if not self._interleaved or stored.split(".")[-2] not in ("attn_q", "attn_k"):
            return None
        return np.arange(rows).reshape(-1, self._head_dim // 2, 2).swapaxes(1, 2).ravel()


def _stored_name(name: str) -> str:
    module, _, part = name.rpartition(".")
    if module in NAMES:
        return f"{NAMES[module]}.{part}"
    _, _, layer, module = module.split(".", 3)
    return f"blk.{layer}.{NAMES[module]}.{part}"


def _tensor(file: GgufFile, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
    if name not in file.tensors:
        raise ModelError(f"{file.path} has no tensor {name}")
    tensor = file.tensors[name]
    if shape is not None and tensor.shape != shape:
        raise ModelError(
            f"{name} in {tensor.path} has shape {tensor.shape}, but the metadata implies {shape}"
        )
    return tensor
