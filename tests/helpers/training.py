"""Makes `qspec train-draft` quick, and independent of the machine's load."""

import contextlib
import itertools
from types import SimpleNamespace

import torch

from qspec_llm.cli import train_draft
from qspec_llm.train import fitting, gain, plan, session, workspace, writing

TICK = 0.01


@contextlib.contextmanager
def one_thread():
    """PyTorch's threads spin, which on a busy machine takes minutes."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def script_clock(monkeypatch):
    """Gives a training short texts, and a clock that advances by one tick when it is read."""
    ticks, clock = itertools.count(), SimpleNamespace(now=0.0)

    def read():
        clock.now = next(ticks) * TICK
        return clock.now

    for module in (train_draft, fitting, gain, session, workspace, writing):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=read, perf_counter=read))
    monkeypatch.setattr(plan, "LEAST_ROWS", 1000)
    monkeypatch.setattr(writing, "ANSWER_TOKENS", 24)
    monkeypatch.setattr(writing, "QUESTION_TOKENS", 4)
    return clock
