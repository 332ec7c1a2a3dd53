"""Carries an engine's news to an event loop, without waking it for every token of a fast model.

A wake-up runs on a core that the kernels need, with caches that the pass has just emptied. With the
write to a socket it costs about a tenth of a small model's step.
"""

import asyncio
from collections import deque

from qspec_llm.api.engine_thread import EngineEvent, News, StepNews, deliver

GATHER_SECONDS = 1 / 60
"""The longest that a token waits for others. It is one frame of a screen, so no reader sees it."""


class LoopDispatch:
    """Errors, a choice's first and last deltas, and news after a pause go at once."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._held = loop, deque[StepNews]()
        self._timer: asyncio.TimerHandle | None = None

    def __call__(self, news: StepNews) -> None:
        """Runs on the engine's thread. Raises RuntimeError if the loop is closed."""
        self._held.append(news)
        gathering = self._timer is not None and not self._loop.is_closed()
        if not gathering or any(_is_urgent(item) for _, item in news):
            self._loop.call_soon_threadsafe(self._flush)

    def _flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None  # This comes first, so that news which the count misses wakes the loop.
        if steps := len(self._held):
            # The loop keeps the time, since the engine's next step may be a long prefill.
            self._timer = self._loop.call_later(GATHER_SECONDS, self._flush)
        for _ in range(steps):
            deliver(self._held.popleft())


def _is_urgent(item: News) -> bool:
    if not isinstance(item, EngineEvent) or item.delta.finish_reason:
        return True
    return len(item.result.outputs[item.delta.index].token_ids) == len(item.delta.token_ids)
