"""Which programs the CUDA kernels can run."""

from collections.abc import Iterator

from qspec_llm.backends.cuda.driver import CudaError
from qspec_llm.core import ops
from qspec_llm.core.program import Program

KNOWN_OPS = (
    *(ops.Embed, ops.Linear, ops.Experts, ops.StoreKV, ops.Attend, ops.DeltaNet),
    *(ops.Norm, ops.Gate, ops.Scale, ops.SoftCap, ops.Gather, ops.PickRows),
    *(ops.HiddenStatesIn, ops.HiddenStatesOut),
)
MAX_HEAD_DIM = 512
MAX_NORM_WIDTH = 1 << 15
"""A program holds a whole head, or a whole group of a norm, in its registers."""


def require_support(program: Program) -> None:
    """Formats that it lacks are found later, as the weights are read."""
    if lacks := sorted(set(_lacks(program))):
        raise CudaError(f"the CUDA back end lacks what this model needs: {', '.join(lacks)}")


def _lacks(program: Program) -> Iterator[str]:
    if any(cache.head_dim > MAX_HEAD_DIM for cache in program.caches):
        yield f"heads wider than {MAX_HEAD_DIM}"
    for before, op in zip((None, *program.ops), program.ops, strict=False):
        match op:
            case ops.Attend() if not isinstance(before, ops.StoreKV):
                yield "an Attend that does not follow its StoreKV"
            case ops.Gather() if any(span.buffer == op.target for span in op.spans):
                yield "a Gather into one of its own sources"
            case ops.Norm() if (op.group or program.widths[op.source]) > MAX_NORM_WIDTH:
                yield f"a Norm of more than {MAX_NORM_WIDTH} columns"
            case ops.Attend(indexer=ops.Indexer()):
                yield "attention with an indexer"
            case ops.DeltaNet() if op.gate != ops.Activation.SILU:
                yield "a delta net whose gate is not SiLU"
            case ops.Attend(causal=False):
                yield "attention that is not causal"
            case ops.Attend(sinks=str()):
                yield "attention sinks"
            case ops.Experts(sigmoid=True):
                yield "experts chosen by a sigmoid"
            case ops.Experts() if op.experts[0][0].activation == ops.Activation.CLAMPED_SILU:
                yield "a clamped SwiGLU"
            case ops.Gate() if program.widths[op.source] not in (1, program.widths[op.target]):
                yield "a Gate for each head"
            case ops.StoreKV(heads=0):
                yield "a StoreKV with no queries"
            case ops.Embed(hints=True):
                yield "an Embed of n-gram hints"
            case ops.HiddenStatesOut() if (
                op.layers or not op.norm or op.source != ops.Buffer.HIDDEN
            ):
                yield "hidden states other than those after the final norm"
            case _ if not isinstance(op, KNOWN_OPS):
                yield f"the op {type(op).__name__}"
