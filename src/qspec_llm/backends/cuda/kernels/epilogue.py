"""What becomes of a product's sums: slices joined, the norm's factor, bias, gating, residual."""

# mypy: disable-error-code="import-untyped, untyped-decorator"
import triton
import triton.language as tl

from qspec_llm.backends.cuda.kernels.columns import activate
from qspec_llm.core.ops import Epilogue

STORE, ADD, GATED = (tl.constexpr(int(epilogue)) for epilogue in Epilogue)
GATE = tl.constexpr(len(Epilogue))
"""activation(target) * output, for a gate and up that differ in format."""


@triton.jit
def arrives_last(counter: tl.tensor) -> tl.tensor:
    """Whether the tile's other slices have all stored their sums. No program ever waits."""
    tl.debug_barrier()  # Orders every thread's stores before the one thread's release.
    last = tl.atomic_add(counter, 1, sem="acq_rel") == tl.num_programs(2) - 1
    tl.debug_barrier()
    tl.store(counter, 0, last)
    return last


@triton.jit
def join_slices(partials: tl.tensor, live: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """Adds the slices in column order, whichever finished first."""
    total = tl.zeros(partials.shape, tl.float32)
    for index in range(tl.num_programs(2)):
        # Past the first-level cache, which does not see other processors' writes.
        total += tl.load(partials + index * stride, live, 0.0, cache_modifier=".cg")
    return total


@triton.jit
def finish(
    y: tl.tensor,
    carry: tl.tensor,
    factors: tl.tensor,
    bias: tl.tensor,
    target: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    padded: tl.tensor,
    width: tl.tensor,
    factor: tl.tensor,
    EPILOGUE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """`y` is this program's [ROWS, OUTPUTS]; `carry` holds the sums of the earlier runs."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    live = row < rows
    if carry is not None:
        y += tl.load(carry + row * padded + output, live, 0.0)
    if factors is not None:
        y *= tl.load(factors + row, live, 0.0)
    y *= factor
    if bias is not None:
        y += tl.load(bias + output)
    if EPILOGUE == GATED:
        gate, up = tl.split(tl.reshape(y, (ROWS, OUTPUTS // 2, 2)))
        pair = tl.program_id(1) * (OUTPUTS // 2) + tl.arange(0, OUTPUTS // 2)[None, :]
        tl.store(
            target + row * width + pair,
            activate(gate, ACTIVATION) * up,
            live & (pair < outputs // 2),
        )
    else:
        at, inside = target + row * width + output, live & (output < outputs)
        if EPILOGUE == ADD:
            y += tl.load(at, inside, 0.0)
        elif EPILOGUE == GATE:
            y *= activate(tl.load(at, inside, 0.0), ACTIVATION)
        tl.debug_barrier()  # A value may be held by several warps; all read before one writes.
        tl.store(at, y, inside)
