"""Which pages a sparse draft reads.

Other ways to read less of the cache were simulated on SmolLM2-360M, where this draft of 256 tokens
in 3,000 is accepted 89% of the time. Adding what the omitted pages gave the verifier two rows
earlier gives 68%, and scaling down by their share 81%, since attention changes too much from row to
row. The high four bits of an 8-bit cache give 96%, but are half of the cache and not a tenth.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qspec_llm.backends import DeviceBackend
from qspec_llm.core.program import Program
from qspec_llm.core.rows import PAGE_TOKENS, PageTable

RECENT_PAGES = 4


class View(NamedTuple):
    """These fields are as in `Segment`."""

    blocks: PageTable
    tail: int


def new_scores(device: DeviceBackend | None, program: Program, pages: int) -> PageTable:
    if device is not None:
        return device.keep_scores(pages)
    return np.empty((*program.page_lists, pages), np.float32)


def choose_view(
    device: DeviceBackend | None, scores: PageTable, computed: int, budget: int
) -> View:
    """Picks about `budget` of the `computed` tokens.

    It holds the first page, the recent ones, and those that the verifier attended to most.
    """
    tail = min(computed // PAGE_TOKENS - RECENT_PAGES, scores.shape[-1])
    count = min(budget // PAGE_TOKENS - RECENT_PAGES, tail)
    if device is not None:
        return View(device.best_pages(scores, count), tail)
    return View(best_pages(np.asarray(scores)[..., :tail], count), tail)


def best_pages(scores: NDArray[np.float32], count: int) -> NDArray[np.int32]:
    ranks = -scores
    ranks[..., 0] = -np.inf
    chosen = np.argpartition(ranks, count - 1, axis=-1)[..., :count].astype(np.int32)
    chosen.sort(axis=-1)
    return chosen
