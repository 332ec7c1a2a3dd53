"""Decides which matrices get zero points, which cost bytes and take a fifth off the error."""

from collections.abc import Iterator
from enum import Enum
from itertools import takewhile
from typing import NamedTuple

from qspec_llm.core.matrix import UNIT, block_for
from qspec_llm.core.ops import Epilogue, Experts, HiddenStatesOut, Linear
from qspec_llm.core.program import Program

TABLE_GROUP = 256
"""An 8-bit table's largest group. Smaller ones gain far less for their bytes than zero points."""
GAIN_AT_ENDS = 3
"""An error in the first or the last MLP does this many times the harm of one in the middle."""


class Role(Enum):
    """A role's value is the relative gain from each byte of zero points in a middle layer."""

    GATED = 1.0
    DOWN = 1.3
    MIXING = 2.0
    """These matrices lead into or out of attention or a delta net."""


class _Candidate(NamedTuple):
    linears: list[Linear]
    """A layer's experts go together, so that they keep one format."""
    role: Role
    worth: float
    weights_read: float


def table_group(inputs: int) -> int:
    block = block_for(inputs)
    return max(group for group in range(block, TABLE_GROUP + 1, block) if not inputs % group)


def zero_point_share(group: int) -> float:
    """At most this share of the 4-bit weights that a token reads gets zero points.

    With groups of 64 that is 3% more bytes. Those of 32 pay twice as much for each weight.
    """
    return 0.37 if group == UNIT else 0.53


def allocate_zero_points(program: Program, group: int) -> dict[Linear, Role]:
    """The ops that gain the most. The choice depends on the model's shape alone."""
    candidates = sorted(_candidates(program), key=lambda candidate: -candidate.worth)
    left = zero_point_share(group) * sum(candidate.weights_read for candidate in candidates)
    chosen: dict[Linear, Role] = {}
    for linears, role, _, weights_read in candidates:
        if weights_read <= left:
            left -= weights_read
            chosen.update(dict.fromkeys(linears, role))
    return chosen


def _candidates(program: Program) -> Iterator[_Candidate]:
    layers = takewhile(lambda op: not isinstance(op, HiddenStatesOut), program.ops)
    found = [
        op
        for op in layers
        if isinstance(op, Experts) or (isinstance(op, Linear) and not op.delicate)
    ]
    role = Role.MIXING
    for index, op in enumerate(found):
        from_middle = abs(2 * (index + 0.5) / len(found) - 1)
        kinds = zip(*op.experts, strict=True) if isinstance(op, Experts) else [(op,)]
        for linears in kinds:
            linear = linears[0]
            if linear.epilogue == Epilogue.GATED:
                role = Role.GATED
            else:
                role = Role.DOWN if role == Role.GATED else Role.MIXING
            depth = 1 if role == Role.MIXING else GAIN_AT_ENDS ** (from_middle**3)
            copies = op.active if isinstance(op, Experts) else 1
            size = copies * sum(linear.outputs) * program.widths[linear.source]
            yield _Candidate(list(linears), role, role.value * depth, size)
