"""How each family departs from the plain decoder."""

from collections.abc import Callable

from qspec_llm.core.errors import ModelError
from qspec_llm.models.config import MAX_POSITIONS, Config
from qspec_llm.models.decoder import Traits


def llama(config: Config) -> Traits:
    bias = config.flag("attention_bias")
    return Traits(qkv_bias=bias, output_bias=bias, mlp_bias=config.flag("mlp_bias"))


def mistral(config: Config) -> Traits:
    config.require("attention_bias", False)
    return Traits(window=_windows(config, 4096), positions=131072)


def qwen2(config: Config) -> Traits:
    return Traits(qkv_bias=True, window=_qwen_windows(config), positions=32768)


def qwen3(config: Config) -> Traits:
    bias = config.flag("attention_bias")
    return Traits(
        qkv_bias=bias,
        output_bias=bias,
        head_norms=True,
        window=_qwen_windows(config),
        head_dim=128,
        positions=32768,
    )


def phi3(config: Config) -> Traits:
    config.require("attention_bias", False)
    window = _windows(config, 0)
    return Traits(fused=True, partial_rotary=True, window=window, eps=1e-5, positions=4096)


FAMILIES = {family.__name__: family for family in (llama, mistral, qwen2, qwen3, phi3)}
"""By the model_type of a config."""


def _qwen_windows(config: Config) -> Callable[[int], int]:
    if not config.flag("use_sliding_window"):
        return lambda layer: 0
    return _windows(config, 4096, config.size("max_window_layers", 28, least=0))


def _windows(config: Config, default: int, first_layer: int = 0) -> Callable[[int], int]:
    # Here null means no window, which is not the same as leaving the field out.
    if "sliding_window" in config.nulls:
        return lambda layer: 0
    size = config.size("sliding_window", default, MAX_POSITIONS, least=0)
    kinds = config.fields.get("layer_types")
    if kinds is None:
        return lambda layer: size * (layer >= first_layer)
    if (
        not isinstance(kinds, list)
        or len(kinds) < config.size("num_hidden_layers")
        or any(kind not in ("full_attention", "sliding_attention") for kind in kinds)
    ):
        raise ModelError(f"the model's layer_types of {kinds!r:.80} is not supported")
    return lambda layer: size * (kinds[layer] == "sliding_attention")
