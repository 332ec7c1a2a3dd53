"""What the ops on several residual streams mean. A row holds its streams side by side."""

from typing import assert_never

import numpy as np

from qspec_llm.backends.reference.linear import activate, inverse_rms
from qspec_llm.core import ops
from qspec_llm.core.matrix import Floats, Weights
from qspec_llm.core.ops import Activation, Epilogue
from qspec_llm.core.program import Program

LEAST_MATCH = np.float32(1e-6)


def run(op: ops.StreamOp, program: Program, weights: Weights, buffers: dict[int, Floats]) -> Floats:
    """Returns the op's target."""
    rows, count = len(buffers[op.source]), program.streams

    def streams(buffer: int) -> Floats:
        return buffers[buffer].reshape(rows, count, program.widths[buffer] // count)

    match op:
        case ops.NormStreams():
            weight = program.norm_weight(weights, op.weight, program.widths[op.source])
            x = streams(op.source)
            y = x * inverse_rms(x, program.eps) * weight.reshape(count, -1)
        case ops.MixStreams():
            x = streams(op.source)
            if op.gates is not None:
                x = x * activate(Activation.SIGMOID, streams(op.gates))
            y = x.mean(axis=1)
        case ops.SpreadOverStreams():
            count = program.widths[op.target] // program.widths[op.source]
            shares = np.full((rows, count, 1), op.scale, np.float32)
            if op.gates is not None:
                shares *= activate(Activation.SIGMOID, streams(op.gates))
            y = shares * buffers[op.source][:, None]
            if op.epilogue == Epilogue.ADD:
                y += streams(op.target)
        case ops.MatchStreams():
            products = streams(op.source) * streams(op.other)
            y = products.sum(axis=-1) / np.sqrt(np.float32(products.shape[-1]))
            y = np.sign(y) * np.sqrt(np.maximum(np.abs(y), LEAST_MATCH))
        case _:
            assert_never(op)
    return y.reshape(rows, program.widths[op.target])
