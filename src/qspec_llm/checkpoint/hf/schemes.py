"""Reads from a config how another tool quantized a model, and refuses what QSpec cannot read."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from qspec_llm.checkpoint.hf.float_formats import FP8, NVFP4, NVFP4_GROUP, Block
from qspec_llm.checkpoint.hf.mlx_matrix import HELD_BITS
from qspec_llm.checkpoint.hf.mxfp4_matrix import MXFP4
from qspec_llm.core.errors import ModelError
from qspec_llm.core.matrix import UNIT

INTEGER_METHODS = ("awq", "gptq", "compressed-tensors")
METHODS = (*INTEGER_METHODS, "auto-round", "fp8", "fbgemm_fp8", "modelopt", "mxfp4")
MLX_MODES = ("affine", "mxfp4")
AUTO_ROUND_PACKINGS = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto": "gptq",
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}
MODELOPT_ALGORITHMS = {
    "fp8": FP8,
    "fp8_per_channel_per_token": FP8,
    "fp8_pb_wo": FP8,
    "nvfp4": NVFP4,
    "w4a16_nvfp4": NVFP4,
}
USUAL_BLOCK = (128, 128)
INSTEAD = "name the unquantized model instead, which QSpec quantizes itself"


@dataclass(frozen=True)
class Scheme:
    method: str
    bits: tuple[int, ...]
    """The widths that its matrices may have."""
    group: int
    """The usual group size, or 0 for a whole row."""
    symmetric: bool
    """Whether some matrices may do without zero points."""
    zeros_less_one: bool = False
    floats: str | None = None
    """FP8, NVFP4 or MXFP4, if its usual matrix holds such floats and not integers."""
    blocks: tuple[Block, ...] = (USUAL_BLOCK,)
    """An FP8 matrix has a scale for the whole, for each row, or for each block of such a shape."""

    @property
    def codes(self) -> str:
        return "weight_packed" if self.method == "compressed-tensors" else "qweight"


def read_scheme(config: Mapping[str, Any]) -> Scheme | None:
    """How a model was quantized, or None. Refuses by name what cannot be read."""
    settings = config.get("quantization_config") or config.get("compression_config")
    if _is_mlx(config.get("quantization"), settings):
        return _mlx_scheme(config, config.get("quantization") or settings)
    if not settings:
        return None
    settings = _object("quantization_config", settings)
    if _is_modelopt(settings):
        return _modelopt_scheme(settings)
    method = _choice(settings, "quant_method", METHODS, "unnamed")
    if method == "compressed-tensors":
        return _compressed_scheme(settings)
    if method == "auto-round":
        return _auto_round_scheme(settings)
    if method == "mxfp4":
        if config.get("model_type") != "gpt_oss":
            raise ModelError(f"QSpec reads the quant_method mxfp4 only for gpt-oss; {INSTEAD}")
        return Scheme(method, (4,), UNIT, True, floats=MXFP4)
    if method in ("fp8", "fbgemm_fp8"):
        _choice(settings, "fmt", ("e4m3",))
        _choice(settings, "expert_dtype", ("fp8",))
        return Scheme(
            method, (8,), 0, True, floats=FP8, blocks=(_block(settings, "weight_block_size"),)
        )
    settings = {
        "bits": settings.get("w_bit"),
        "group_size": settings.get("q_group_size"),
    } | settings
    if method == "awq":
        _choice(settings, "backend", ("autoawq", "auto", "auto_trainable"))
        for name in ("version", "format"):
            _choice(settings, name, ("gemm",))
        return Scheme(method, (_choice(settings, "bits", (4,)),), _group(settings), False)
    _choice(settings, "is_marlin_format", (False,))
    _choice(settings, "rotation", (False,))
    spelling = "checkpoint_format" if "checkpoint_format" in settings else "format"
    first = _choice(settings, spelling, ("gptq", "gptq_v2")) == "gptq"
    bits = _choice(settings, "bits", (4, 8))
    widths = (bits, 12 - bits) if settings.get("dynamic") else (bits,)
    return Scheme(method, widths, _group(settings), bool(settings.get("sym", True)), first)


def _is_mlx(own: object, shared: object) -> bool:
    """MLX has a key of its own, and may repeat it under transformers' key with no method."""
    if isinstance(shared, dict) and shared:
        if "quant_method" in shared:
            return False
        if shared.keys() <= {"bits", "group_size", "mode"}:
            return True
    return isinstance(own, dict) and "bits" in own


def _mlx_scheme(config: Mapping[str, Any], settings: object) -> Scheme:
    """Beside the usual settings are those of single modules, by their names."""
    if config.get("model_file"):
        raise ModelError("the model runs in MLX only with code of its own (model_file)")
    usual = _object("quantization", settings)
    for own in (usual, *(value for value in usual.values() if isinstance(value, dict))):
        _choice(own, "mode", MLX_MODES)
        _choice(own, "bits", tuple(HELD_BITS), 4)
        _group(own)
    bits, is_fp4 = _choice(usual, "bits", tuple(HELD_BITS), 4), usual.get("mode") == "mxfp4"
    return Scheme("mlx", (bits,), _group(usual), symmetric=is_fp4)


def _auto_round_scheme(settings: Mapping[str, Any]) -> Scheme:
    """AutoRound writes GPTQ's or AWQ's tensors. Single layers may have settings of their own."""
    spelling = "packing_format" if "packing_format" in settings else "backend"
    packing = AUTO_ROUND_PACKINGS[_choice(settings, spelling, tuple(AUTO_ROUND_PACKINGS))]
    for name in ("rotation_config", "spinquant_config"):
        _choice(settings, name, ({}, []))
    layers = _object("extra_config", settings.get("extra_config", {})).values()
    widths = []
    for own in (settings, *({**settings, **_object("extra_config", layer)} for layer in layers)):
        if own is settings or own.get("bits") not in (16, 32):  # Those layers stay floats.
            _choice(own, "data_type", ("int", "int_sym", "int_asym"))
            widths.append(_choice(own, "bits", (4,) if packing == "awq" else (4, 8)))
            _group(own)
    method, symmetric = packing.removesuffix("_v2"), bool(settings.get("sym", True))
    return Scheme(
        method, tuple(dict.fromkeys(widths)), _group(settings), symmetric, packing == "gptq"
    )


def _is_modelopt(settings: Mapping[str, Any]) -> bool:
    """Its earlier versions name no method, and its converters add the format to the name."""
    if "quant_method" in settings:
        return str(settings["quant_method"]).lower().startswith("modelopt")
    return "quant_algo" in settings or "quantization" in settings


def _modelopt_scheme(settings: Mapping[str, Any]) -> Scheme:
    settings = _object("quantization", settings.get("quantization", settings))
    layers = [settings]
    if settings.get("quant_algo") == "MIXED_PRECISION":
        listed = _object("quantized_layers", settings.get("quantized_layers"))
        layers = [_object("quantized_layers", layer) for layer in listed.values()] or layers
    kinds = []
    for layer in layers:
        algorithm = _choice(layer, "quant_algo", tuple(MODELOPT_ALGORITHMS), "unnamed")
        kinds.append(MODELOPT_ALGORITHMS[algorithm])
        _choice(layer, "pre_quant_scale", (False,))
        if kinds[-1] == NVFP4:
            _choice(layer, "group_size", (NVFP4_GROUP,))
    if NVFP4 in kinds:
        return Scheme("modelopt", (4,), NVFP4_GROUP, True, floats=NVFP4)
    return Scheme("modelopt", (8,), 0, True, floats=FP8)


def _compressed_scheme(settings: Mapping[str, Any]) -> Scheme:
    _choice(settings, "transform_config", ({},))
    _choice(_object("sparsity_config", settings.get("sparsity_config", {})), "format", ("dense",))
    shared = (
        {} if settings.get("format") == "mixed-precision" else {"format": settings.get("format")}
    )
    listed = _object("config_groups", settings.get("config_groups")).values()
    groups = [shared | _object("config_groups", group) for group in listed]
    schemes = [_compressed_group(group) for group in groups if "weights" in group]
    if not schemes:
        raise ModelError("the model's quantization_config has no config_groups with weights")
    return replace(
        schemes[0],
        bits=tuple(dict.fromkeys(scheme.bits[0] for scheme in schemes)),
        symmetric=any(scheme.symmetric for scheme in schemes),
        blocks=tuple(block for scheme in schemes for block in scheme.blocks),
    )


def _compressed_group(group: Mapping[str, Any]) -> Scheme:
    method, weights = "compressed-tensors", _object("weights", group["weights"])
    bits = _choice(weights, "num_bits", (4, 8), 8)
    if _choice(weights, "type", ("int", "float")) == "int":
        _choice(group, "format", ("pack-quantized",))
        _choice(weights, "strategy", ("group", "channel"))
        return Scheme(
            method, (bits,), _group(weights), bool(weights.get("symmetric", True)), blocks=()
        )
    _choice(weights, "symmetric", (True,))
    _choice(weights, "actorder", (False, "static", "weight"))
    if bits == 4:
        _choice(group, "format", ("nvfp4-pack-quantized",))
        _choice(weights, "group_size", (NVFP4_GROUP,))
        return Scheme(method, (bits,), NVFP4_GROUP, True, floats=NVFP4, blocks=())
    _choice(group, "format", ("float-quantized", "naive-quantized"))
    _choice(weights, "strategy", ("tensor", "channel", "block"))
    return Scheme(
        method, (bits,), 0, True, floats=FP8, blocks=(_block(weights, "block_structure"),)
    )


def _block(settings: Mapping[str, Any], name: str) -> Block:
    match settings.get(name, USUAL_BLOCK):
        case [int(rows), int(columns)] if 0 < rows < 2**31 and 0 < columns < 2**31:
            return rows, columns
    raise ModelError(f"the quantization's {name} of {settings[name]!r:.80} is not two sizes")


def _object(name: str, value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ModelError(f"the model's {name} must be an object, got {value!r:.80}")
    return {key: item for key, item in value.items() if item is not None}


def _choice(
    settings: Mapping[str, Any], name: str, supported: tuple[Any, ...], default: object = None
) -> Any:
    value = settings.get(name)
    value = (default or supported[0]) if value is None else value
    value = value.lower() if isinstance(value, str) else value
    if value not in supported:
        listed = f"; QSpec reads: {', '.join(map(str, supported))}" if supported[0] else ""
        cause = f"the quantization's {name} of {value!r:.80} is not supported"
        raise ModelError(f"{cause}{listed}; {INSTEAD}")
    return supported[supported.index(value)]


def _group(settings: Mapping[str, Any]) -> int:
    size = settings.get("group_size")
    if size is None or size == -1:
        return 0
    if type(size) is not int or not 0 < size < 2**31 or size % UNIT:
        raise ModelError(
            f"the quantization's group_size of {size!r:.80} is not supported; it must be a "
            f"multiple of {UNIT}, or -1 for whole rows; {INSTEAD}"
        )
    return size
