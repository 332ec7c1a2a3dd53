"""Which programs the CUDA kernels can run: plain decoders, whose layers all have one shape."""

from typing import NamedTuple

from qspec_llm.backends.cuda.driver import CudaError
from qspec_llm.core import ops
from qspec_llm.core.program import Program

KNOWN_OPS = (ops.Embed, ops.Linear, ops.StoreKV, ops.Attend, ops.PickRows, ops.Report)
MAX_HEAD_DIM = 256


class Attention(NamedTuple):
    """What every layer has in common."""

    heads: int
    kv_heads: int
    head_dim: int
    rope: ops.Rope

    @classmethod
    def of(cls, program: Program) -> "Attention":
        for op in program.ops:
            if isinstance(op, ops.StoreKV) and op.rope:
                cache = program.caches[op.cache]
                return cls(op.heads, cache.kv_heads, cache.head_dim, op.rope)
        return cls(1, 1, 16, ops.Rope((1.0,)))  # With no attention, these size unused memory.


def require_support(program: Program) -> None:
    common = Attention.of(program)
    lacks = {_lack(op, program, common) for op in program.ops} - {""}
    if program.norm_offset:
        lacks.add("norms by 1 + w")
    if lacks:
        raise CudaError(
            f"the CUDA back end lacks what this model needs: {', '.join(sorted(lacks))}"
        )


def _lack(op: ops.Op, program: Program, common: Attention) -> str:
    match op:
        case ops.Embed(tokens=range()):
            return "an Embed in parts"
        case ops.Linear() if op.scale != 1:
            return "a Linear with a scale"
        case ops.Linear() if op.activation != ops.Activation.SILU:
            return f"a Linear with {op.activation.name}"
        case ops.StoreKV(rope=None):
            return "a StoreKV with no rotation"
        case ops.StoreKV() if op.value_norm or op.queries_only:
            return "a StoreKV that norms values or shares a cache"
        case ops.StoreKV() if (op.heads, *program.caches[op.cache][:2], op.rope) != common:
            return "layers that differ in their heads or rotation"
        case ops.Attend() if op.first or op.divisor != program.caches[op.cache].head_dim ** 0.5:
            return "an Attend with a scale of its own"
        case ops.Attend() if common.head_dim > MAX_HEAD_DIM:
            return f"heads wider than {MAX_HEAD_DIM}"
    return "" if isinstance(op, KNOWN_OPS) else f"the op {type(op).__name__}"
