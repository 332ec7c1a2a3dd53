"""Which matrices have offsets. They take a fifth off a matrix's error, and add to its bytes."""

from collections.abc import Iterator
from enum import Enum
from typing import NamedTuple

from qspec_llm.checkpoint.footprint import offset_share
from qspec_llm.core.ops import Epilogue, Experts, Linear
from qspec_llm.core.program import Program
from qspec_llm.quantize.streams import stages

GAIN_AT_ENDS = 3
"""An error in the first or the last MLP does this many times the harm of one in the middle."""


class Role(Enum):
    """Its value is what offsets gain for each byte in a middle layer, relative to the others."""

    GATED = 1.0
    DOWN = 1.3
    MIXING = 2.0
    """Into or out of attention or a delta net."""


class _Candidate(NamedTuple):
    linears: list[Linear]
    """Those of a layer's experts go together, so that they keep one format."""
    role: Role
    worth: float
    weights_read: float


def choose_offsets(program: Program, group: int) -> dict[Linear, Role]:
    """The ops that gain the most. The choice depends on the model's shape alone."""
    candidates = sorted(_candidates(program), key=lambda candidate: -candidate.worth)
    left = offset_share(group) * sum(candidate.weights_read for candidate in candidates)
    chosen: dict[Linear, Role] = {}
    for linears, role, _, weights_read in candidates:
        if weights_read <= left:
            left -= weights_read
            chosen.update(dict.fromkeys(linears, role))
    return chosen


def _candidates(program: Program) -> Iterator[_Candidate]:
    found, role = [stage.op for stage in stages(program) if stage.op], Role.MIXING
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
