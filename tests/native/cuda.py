"""Opens the CUDA back end on a card where there is one, and otherwise in Triton's interpreter."""

import functools
import importlib.util
import os

import pytest

from qspec_llm.backends.cuda import interpreting, usable_card
from qspec_llm.backends.cuda.driver import CudaError
from qspec_llm.options import EngineOptions

INSTALLED = all(importlib.util.find_spec(name) for name in ("torch", "triton"))
INTERPRETER_ASKED_FOR = interpreting()


@functools.cache
def card():
    try:
        return None if INTERPRETER_ASKED_FOR else usable_card()
    except CudaError:
        return None


if INSTALLED and card() is None:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is first imported.


def device():
    if not INSTALLED:
        pytest.skip("the cuda extra is not installed")
    from qspec_llm.backends.cuda.device import Gpu, Interpreter

    return Gpu(card()) if card() else Interpreter()


def open_cuda(program, weights, pages=8, on=None, **options):
    """With a cache full of NaN."""
    on = on or device()
    from qspec_llm.backends.cuda.backend import CudaBackend

    backend = CudaBackend(on, program, weights, EngineOptions(**options))
    backend.allocate_cache(pages)
    backend.cache.fill_(float("nan"))
    return backend
