"""The fields of a GGUF file that every architecture has, as those of a config.json."""

import math
from typing import Any, NoReturn

from qspec_llm.checkpoint.gguf.blocks import read_floats
from qspec_llm.checkpoint.gguf.file import GgufFile
from qspec_llm.core.assets import ROPE_GAIN
from qspec_llm.core.errors import ModelError
from qspec_llm.core.pooling import POOLING, REFUSAL, Pooling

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
DESCRIPTIVE = (
    "attention.value_length",
    "expert_used_count",
    "rope.scaling.finetuned",
    "tensor_data_layout",
    "vocab_size",
)
"""The tensors' shapes confirm these fields, or only some architectures read them."""
NO_POOLING, POOLING_MODES = 0, {1: "mean", 2: "cls", 3: "lasttoken"}
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")


class Metadata:
    """The fields under a file's architecture. It notes which of them were asked for."""

    def __init__(self, file: GgufFile) -> None:
        self.file = file
        self.architecture: str = file.field("general.architecture", str)
        self._asked = {self._full(key) for key in DESCRIPTIVE}

    def get(self, key: str) -> Any:
        """Returns a field unchecked. A list that repeats one value gives that value."""
        value = self.file.fields.get(self._ask(key))
        return value[0] if isinstance(value, list) and len(set(value)) == 1 else value

    def typed(self, key: str, kind: type, default: Any = None) -> Any:
        return self.file.field(self._ask(key), kind, default)

    def by_layer(self, key: str) -> list[Any] | None:
        """Returns a field that lists one value for each layer, or None if it is no list."""
        values = self.file.fields.get(self._ask(key))
        if not isinstance(values, list):
            return None
        if not values or len(values) != self.typed("block_count", int):
            raise ModelError(f"in {self.file.path}, {self._full(key)} is not one value a layer")
        return values

    def require(self, key: str, *supported: object) -> None:
        if self.get(key) not in (None, *supported):
            self.refuse(f"{self._full(key)} of {self.get(key)!r:.80}")

    def refuse(self, what: str) -> NoReturn:
        raise ModelError(f"in {self.file.path}, {what} is not supported")

    def has_tensor(self, *endings: str) -> bool:
        return any(name.endswith(endings) for name in self.file.tensors)

    def unread(self) -> list[str]:
        own = (key for key, value in self.file.fields.items() if value and key not in self._asked)
        return [key for key in own if key.startswith(self._full(""))]

    def _ask(self, key: str) -> str:
        self._asked.add(self._full(key))
        return self._full(key)

    def _full(self, key: str) -> str:
        return f"{self.architecture}.{key}"


def common_config(data: Metadata) -> dict[str, Any]:
    hidden, heads = data.typed("embedding_length", int), data.typed("attention.head_count", int)
    head_dim = data.typed("attention.key_length", int, hidden // max(heads, 1))
    rotated = data.typed("rope.dimension_count", int, head_dim)
    return {name: data.get(key) for name, key in FIELDS.items()} | {
        **_pooling(data, hidden),
        "model_type": data.architecture,
        "vocab_size": data.file.tensor("token_embd.weight").shape[0],
        "head_dim": head_dim,
        "tie_word_embeddings": "output.weight" not in data.file.tensors,
        "attention_bias": data.has_tensor(".attn_q.bias", ".attn_qkv.bias"),
        "mlp_bias": data.has_tensor(".ffn_up.bias"),
        "partial_rotary_factor": rotary_factor(rotated, head_dim),
        "rope_scaling": _rope_scaling(data, rotated // 2),
    }


def _pooling(data: Metadata, width: int) -> dict[str, Any]:
    """Vectors are scaled to unit length, as llama.cpp's server does by default."""
    kind = data.typed("pooling_type", int, NO_POOLING)
    if kind == NO_POOLING:
        return {}
    if kind not in POOLING_MODES:
        return {POOLING: {REFUSAL: f"its pooling_type is {kind}, and not mean, cls or last"}}
    return {POOLING: vars(Pooling(width=width, mode=POOLING_MODES[kind]))}


def rotary_factor(rotated: int, head_dim: int) -> float:
    """Returns a little more than the ratio, since the width made from it is rounded down."""
    return 1 if rotated == head_dim else (rotated + 0.5) / max(head_dim, 1)


def _rope_scaling(data: Metadata, pairs: int) -> dict[str, Any]:
    """As in llama.cpp, `attn_factor` multiplies whatever scale the kind of scaling has itself."""
    file = data.file
    scaling = {name: data.get(f"rope.scaling.{key}") for name, key in SCALING_FIELDS.items()}
    factor = data.typed("rope.scaling.factor", float, data.typed("rope.scale_linear", float, 0.0))
    kind = data.typed("rope.scaling.type", str, "linear" if factor else "none")
    gain = data.typed("rope.scaling.attn_factor", float, 1.0)
    divisors = [name for name in ROPE_TENSORS if name in file.tensors]
    if divisors and kind in ("none", "longrope") and (kind == "none" or factor in (0, 1)):
        # Llama 3's scaling is stored as a divisor for each frequency: long RoPE with one set.
        names = ROPE_TENSORS[:1] * 2 if divisors[0] == ROPE_TENSORS[0] else ROPE_TENSORS[1:]
        short, long = (read_floats(n, file.tensor(n, (pairs,))).tolist() for n in names)
        factors = {"short_factor": short, "long_factor": long, "attention_factor": gain}
        return scaling | factors | {"rope_type": "longrope"}
    softening = data.get("rope.scaling.yarn_log_multiplier")
    if softening is not None and data.architecture == "mistral3":
        scaling, softening = scaling | {"mscale": 1, "mscale_all_dim": softening}, None
    if divisors or softening is not None:
        raise ModelError(f"{file.path} adjusts its {kind!r:.40} RoPE scaling in an unsupported way")
    if not math.isclose(gain, 1):
        scaling[ROPE_GAIN] = gain
    return scaling | {"rope_type": "default" if kind == "none" else kind, "factor": factor or 1.0}
