"""Which pages a sparse draft reads."""

import numpy as np
from numpy.typing import NDArray

from qspec_llm.core.rows import PAGE_TOKENS

RECENT_PAGES = 4


def select_pages(
    scores: NDArray[np.float32], verified: int, budget: int
) -> tuple[NDArray[np.int32], int]:
    """The `blocks` and `tail` of a view of about `budget` tokens, which is less than `verified`.

    It holds the first page, the recent ones, and those that the verifier attended to most.
    """
    tail = min(verified // PAGE_TOKENS - RECENT_PAGES, scores.shape[-1])
    count = min(budget // PAGE_TOKENS - RECENT_PAGES, tail)
    ranks = -scores[..., :tail]
    ranks[..., 0] = -np.inf
    chosen = np.argpartition(ranks, count - 1, axis=-1)[..., :count].astype(np.int32)
    chosen.sort(axis=-1)
    return chosen, tail
