"""Shows on stderr how far a long call has come."""

import sys
import time
from collections.abc import Callable
from typing import Any

from qspec_llm.core.errors import InputError
from qspec_llm.core.results import Piece

UseTqdm = bool | Callable[..., Any] | None
"""None shows a bar once a call has proved long. A callable makes the bar, as `tqdm` does."""
LONG_SECONDS = 2.0
REDRAW_SECONDS = 0.25
LOG_SECONDS = 10.0
"""Between redraws where stderr is no terminal, and each of them stays."""


class Progress:
    """A `Watcher`. A short call neither loads tqdm nor takes its lock."""

    def __init__(self, total: int, use_tqdm: UseTqdm) -> None:
        if not isinstance(use_tqdm, bool | None) and not callable(use_tqdm):
            raise InputError(f"use_tqdm must be True, False or a callable, got {use_tqdm!r:.80}")
        self._total, self._use_tqdm = total, use_tqdm
        self._ended = self._tokens = 0
        self._start = time.monotonic()
        self._due = self._start + (LONG_SECONDS if use_tqdm is None else 0.0)
        self._bar: Any = None

    def hear(self, piece: Piece) -> None:
        self._tokens += len(piece.token_ids)
        if piece.finish_reason:
            self._ended += 1

    def show(self) -> None:
        if self._use_tqdm is not False and sys.stderr and time.monotonic() >= self._due:
            self._draw()

    def close(self) -> None:
        self.show()
        if self._bar is not None:
            self._draw()
            self._bar.close()

    def _draw(self) -> None:
        now = time.monotonic()
        if self._bar is None:
            from tqdm import tqdm

            make = self._use_tqdm if callable(self._use_tqdm) else tqdm
            self._bar = make(
                total=self._total, initial=self._ended, desc="Answers", file=sys.stderr
            )
        self._bar.update(self._ended - self._bar.n)
        speed = self._tokens / max(now - self._start, REDRAW_SECONDS)
        self._bar.set_postfix_str(f"{self._tokens} tokens, {speed:.0f}/s" if self._tokens else "")
        self._due = now + (REDRAW_SECONDS if sys.stderr.isatty() else LOG_SECONDS)
