"""Reading packed weights, whose layout `weights.py` describes."""

# mypy: disable-error-code="import-untyped, untyped-decorator"
import triton
import triton.language as tl

from qspec_llm.backends.cuda.kernels.layout import INTERPRETED


@triton.jit
def nibbles(pairs: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each byte's low and high code, times 16: at the top of a byte, a code keeps its sign."""
    if INTERPRETED:
        low, high = pairs << 4, pairs & -16
    else:
        # Four bytes to an instruction, where the compiler would take them one at a time.
        low, high = tl.inline_asm_elementwise(
            "{ .reg .b32 w, up; mov.b32 w, $2; shl.b32 up, w, 4;"
            " and.b32 $0, up, 0xF0F0F0F0; and.b32 $1, w, 0xF0F0F0F0; }",
            "=r,=r,r",
            [pairs],
            dtype=(tl.int8, tl.int8),
            is_pure=True,
            pack=4,
        )
    return low, high


@triton.jit
def group_values(
    table: tl.tensor, group: tl.tensor, output: tl.tensor, padded: tl.tensor
) -> tl.tensor:
    """One group's scales or offsets."""
    if table.dtype.element_ty == tl.float32:
        values = tl.load(table + group * padded + output)
    else:
        # Two groups share a word, since only loads of 32 bits or more are prefetched.
        words = tl.load(table + (group >> 1) * padded + output)
        halves = (words >> (group & 1) * 16).to(tl.int16)
        values = halves.to(tl.float16, bitcast=True).to(tl.float32)
    return values
