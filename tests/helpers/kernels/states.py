"""What every kind of recurrent state must do."""

import numpy as np
from helpers.kernels.families import TOKENS, rows


def assert_states_forget_and_are_restored(backend, drafts=15):
    """The back end needs ten pages and four states."""
    whole = backend.logits([rows(0, 80, 1)], 16).copy()
    backend.logits([rows(0, 20, saves=[(16, 2)])], 16)
    for start, kept in ((20, 0), (21, 15), (37, 3), (41, 6)):
        tokens = TOKENS[: start + kept + 1] + [1] * 16
        for draft in range(start, start + 3):
            backend.logits([rows(draft, draft + 1, 0, tokens, committed=start)], 4)
        verified = backend.logits(
            [rows(start, start + drafts + 1, 0, tokens, committed=start + 1)], 16
        )
        assert np.array_equal(verified[: kept + 1], whole[start : start + kept + 1])
    backend.logits([rows(48, 50, saves=[(48, 3)])], 16)
    for start, slot in ((48, 3), (16, 2)):
        restored = rows(start, 80, state=1, restore=slot)
        assert np.array_equal(backend.logits([restored], 16), whole[start:])
