"""What an indexer means."""

import numpy as np
from numpy.typing import NDArray

from qspec_llm.backends.reference import positions
from qspec_llm.backends.reference.linear import inverse_rms
from qspec_llm.core.matrix import Floats, Weights
from qspec_llm.core.ops import Attend
from qspec_llm.core.program import Program
from qspec_llm.core.rows import Segment


def chosen_tokens(
    op: Attend,
    program: Program,
    weights: Weights,
    pool: positions.Pool,
    segment: Segment,
    source: Floats,
) -> NDArray[np.bool_]:
    """Writes the segment's keys to the indexer's `pool`, and returns [rows, positions]."""
    index = op.indexer
    assert index is not None
    cache, block, everywhere = program.caches[index.cache], index.block, np.arange(segment.end)
    heads, slots = (
        source.reshape(len(source), -1, cache.head_dim),
        positions.slots_of(cache, segment),
    )
    pool[0, 0, slots[segment.start :]] = heads[:, -1].clip(-positions.HALF_MAX, positions.HALF_MAX)
    chosen = np.ones((len(source), segment.end), bool)
    if segment.end <= index.budget:
        return chosen

    def prepared(x: Floats, norm: str, at: NDArray[np.int64]) -> Floats:
        x = x * inverse_rms(x, program.eps) * program.norm_weight(weights, norm, cache.head_dim)
        positions.rotate(index.rope, x, at)
        return x

    firsts = everywhere[: segment.end - block + 1 : block]
    firsts = firsts[positions.listed_tokens(op.cache, 1, segment)[0, firsts]]
    members = firsts[:, None] + np.arange(block)
    means = pool[0, 0, slots[members]].astype(np.float32).mean(axis=1, keepdims=True)
    keys = prepared(means, index.key_norm, firsts)[:, 0]
    queries = prepared(heads[:, :-1], index.query_norm, everywhere[segment.start :])
    for row, position in enumerate(range(segment.start, segment.end)):
        whole = np.count_nonzero(members[:, -1] <= position)
        # Each product is summed by itself, as a matrix product's order may follow its size.
        scores = np.maximum((keys[:whole, None] * queries[row]).sum(axis=-1), 0).sum(axis=-1)
        chosen[row, members[np.argsort(-scores, kind="stable")[index.budget // block :]]] = False
    return chosen
