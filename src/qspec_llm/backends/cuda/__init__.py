"""The CUDA back end. Importing this package loads neither PyTorch nor Triton."""

import importlib
import os
from typing import TYPE_CHECKING

from qspec_llm.backends.cuda.driver import Card, CudaError, find_card
from qspec_llm.backends.cuda.support import require_support
from qspec_llm.core.matrix import Weights
from qspec_llm.core.options import EngineOptions
from qspec_llm.core.program import Program

if TYPE_CHECKING:
    from qspec_llm.backends.cuda.backend import CudaBackend

LEAST_CAPABILITY = 80


def interpreting() -> bool:
    """Whether Triton will run kernels in its interpreter, on the CPU."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def usable_card() -> Card:
    card = find_card()
    if card.capability < LEAST_CAPABILITY:
        raise CudaError(f"the card ({card}) is older than compute capability 8.0")
    return card


def open_cuda(program: Program, weights: Weights, options: EngineOptions) -> "CudaBackend":
    """Checks the kernels on the card, then loads the model. Any failure is a `CudaError`."""
    card = None if interpreting() else usable_card()
    require_support(program)
    for package in ("torch", "triton"):
        try:
            importlib.import_module(package)
        except (ImportError, OSError) as error:
            raise CudaError(
                f"the CUDA back end needs {package} ({error}); "
                "in QSpec's folder, run: pip install '.[cuda]'"
            ) from None
    from qspec_llm.backends.cuda.start import start

    return start(card, program, weights, options)


def open_cuda_beside(
    first: "CudaBackend", program: Program, weights: Weights, borrows: bool
) -> "CudaBackend":
    """A draft model, or a draft head that `borrows` tables, on the device of the first."""
    from qspec_llm.backends.cuda.start import start_beside

    return start_beside(first, program, weights, borrows)
