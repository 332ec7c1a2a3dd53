"""The bytes that a model's matrices will take once loaded, worked out without reading them."""

from collections.abc import Callable, Mapping

from qspec_llm.checkpoint.gguf.blocks import EXACT, layout_of
from qspec_llm.checkpoint.hf.float_formats import FP8, NVFP4, NVFP4_GROUP
from qspec_llm.checkpoint.hf.mlx_matrix import HELD_BITS
from qspec_llm.checkpoint.hf.mxfp4_matrix import MXFP4, MXFP4_BITS
from qspec_llm.checkpoint.hf.schemes import Scheme
from qspec_llm.core.allocation import table_group, zero_point_share
from qspec_llm.core.matrix import ONLY_GROUP, UNIT, block_for
from qspec_llm.core.planes import table_names
from qspec_llm.core.program import Program


def default_bytes(program: Program) -> int:
    group = min(block_for(inputs) for _, inputs in program.matrices().values())
    bits = 4 + 16 * (1 + zero_point_share(group)) / group
    return _with_wide_ends(
        program, lambda inputs: bits, lambda inputs: 8 + 16 / table_group(inputs)
    )


def second_plane_bytes(program: Program) -> int:
    """What a w8 precision adds to `default_bytes`."""
    wide = table_names(program) | program.delicate_matrices()
    return _total(program, lambda name, inputs: 0 if name in wide else 4)


def packed_bytes(program: Program, scheme: Scheme) -> int:
    if scheme.method == "mlx":
        return _mlx_bytes(program, scheme)
    if scheme.floats == MXFP4:
        return _total(program, lambda name, n: MXFP4_BITS if ".experts." in name else _rounded(n))
    if scheme.floats == FP8:
        return _with_wide_ends(program, _rounded, _rounded)
    if scheme.floats == NVFP4:
        return _with_wide_ends(program, lambda inputs: 4 + 16 / NVFP4_GROUP, _rounded)
    extra = 16 if scheme.symmetric else 64
    return _with_wide_ends(
        program, lambda n: scheme.bits[0] + extra / (scheme.group or n), _rounded
    )


def _mlx_bytes(program: Program, scheme: Scheme) -> int:
    """MLX packs every matrix whose width its group divides, the embedding and the head too."""
    bits, group = HELD_BITS[scheme.bits[0]], scheme.group or UNIT
    # Only MXFP4 is symmetric, and its scale is a byte. The others have a scale and a bias.
    beside = 8 if scheme.symmetric else 2 * (32 if bits == 8 else 16)
    held = bits + beside / ONLY_GROUP.get(bits, group)
    return _total(program, lambda _, inputs: _rounded(inputs) if inputs % group else held)


def gguf_bytes(program: Program, types: Mapping[str, str]) -> int:
    """`types` leaves out the matrices that are kept as 32-bit floats."""

    def bits_of(name: str, inputs: int) -> float:
        if name not in types:
            return 32
        return layout_of(types[name]).held_bits if types[name] in EXACT else _rounded(inputs)

    return _total(program, bits_of)


def _rounded(inputs: int) -> float:
    return 8 + 16 / block_for(inputs)


def _with_wide_ends(
    program: Program, bits: Callable[[int], float], end_bits: Callable[[int], float]
) -> int:
    """The embedding and the head have `end_bits`."""
    ends, floats = table_names(program), program.delicate_matrices()

    def bits_of(name: str, inputs: int) -> float:
        if name in floats:
            return 16
        return end_bits(inputs) if name in ends else bits(inputs)

    return _total(program, bits_of)


def _total(program: Program, bits: Callable[[str, int], float]) -> int:
    shapes = program.matrices().items()
    return round(
        sum(outputs * inputs * bits(name, inputs) for name, (outputs, inputs) in shapes) / 8
    )
