"""Prepares an 8-bit output head to run in two stages, as csrc/output_head.h describes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qspec_llm.core.blocks import Blocks
from qspec_llm.core.matrix import Floats, Matrix
from qspec_llm.core.ops import Buffer, Epilogue, Linear, SoftCap
from qspec_llm.core.planes import in_two_planes
from qspec_llm.core.program import Program

SMALLEST_VOCAB = 1024
"""A smaller head has too few tiles for the first stage to rule many out."""
LARGEST_CODE = 128
SPAN_COLUMNS = 256
"""Every pass reads a scale for each token and span, so smaller groups share one."""
SAMPLED_TOKENS = 256
MOST_COMMON_SHARE = 1 / 8
"""Each value of a code's low four bits has a share of about 1/16 where they are random."""


class SpanScales(NamedTuple):
    """The first stage's error is in proportion to these."""

    ends: NDArray[np.int32]
    scales: Floats
    """[spans, tokens]"""


class OutputOps(NamedTuple):
    linear: Linear
    cap: SoftCap | None


def output_ops(program: Program) -> OutputOps | None:
    """Returns a program's last ops, if they make its logits from one large matrix."""
    *others, last = program.ops
    cap = last if isinstance(last, SoftCap) and last.target == Buffer.LOGITS else None
    linear = others[-1] if cap else last
    if not isinstance(linear, Linear) or program.vocab < SMALLEST_VOCAB:
        return None
    fills_logits = (linear.target, linear.epilogue) == (Buffer.LOGITS, Epilogue.STORE)
    return OutputOps(linear, cap) if fills_logits and linear.outputs == (program.vocab,) else None


def in_two_stages(matrix: Matrix) -> Matrix | None:
    """Returns the head in two planes, if it has 8 bits of which the low four are as good as random.

    They are not in a head that was trained or stored in fewer bits, such as a ternary one. There
    they follow the weights, so the likeliest tokens' logits would be above their bounds.
    """
    if (halves := in_two_planes(matrix)) is None:
        return None
    sample = halves.take_rows(slice(None, None, max(halves.shape[0] // SAMPLED_TOKENS, 1))).runs
    if isinstance(sample, Blocks):
        codes = sample.format.codes.read(sample.data.reshape(-1, sample.format.size))
    else:
        codes = np.concatenate([run.codes for run in sample], axis=1)
    most_common = np.bincount(codes.ravel() & 15).max()
    return halves if most_common <= MOST_COMMON_SHARE * codes.size else None


def span_scales(matrix: Matrix) -> SpanScales:
    """Merges the groups of each run into spans, each with the largest scale among them."""
    ends, spans, first = list[int](), list[Floats](), 0
    for columns, sizes in _group_sizes(matrix):
        group = columns // sizes.shape[1]
        merged = max(SPAN_COLUMNS // group, 1)
        for start in range(0, sizes.shape[1], merged):
            spans.append(sizes[:, start : start + merged].max(axis=1))
            ends.append(first + min((start + merged) * group, columns))
        first += columns
    return SpanScales(np.array(ends, np.int32), np.stack(spans))


def _group_sizes(matrix: Matrix) -> Iterator[tuple[int, Floats]]:
    """Yields each run's width, and what the error of each of its groups is in proportion to."""
    if isinstance(matrix.runs, Blocks):  # Those of 8 bits have no steps or zero points.
        yield matrix.shape[1], np.abs(matrix.runs.half_scales().astype(np.float32))
        return
    for run in matrix.runs:
        sizes = np.abs(run.group_scales())
        # The first stage rounds the activations too, and a zero point multiplies that error.
        if (zero_points := run.group_zero_points()) is not None:
            sizes += np.abs(zero_points) / LARGEST_CODE
        yield run.columns, sizes
