"""The CUDA back end. Importing this package loads neither PyTorch nor Triton.

A16 is 16-bit integers here too, not floats, so a block's sum is exact on any instruction and a
row's bits need no experiment on a GPU. These are not built: overlap of one launch with the next, a
fast path for unquantized weights, a chunked delta net for prefill, the INT4 instruction for
experts, and more than one GPU for an engine.
"""

import importlib
import os
from typing import TYPE_CHECKING

from qspec_llm.backends.cuda.driver import CudaError, GpuInfo, find_gpu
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


def usable_gpu() -> GpuInfo:
    gpu = find_gpu()
    if gpu.capability < LEAST_CAPABILITY:
        raise CudaError(f"the GPU ({gpu}) is older than compute capability 8.0")
    return gpu


def open_cuda(program: Program, weights: Weights, options: EngineOptions) -> "CudaBackend":
    """Checks the kernels on the GPU, then loads the model. Any failure is a `CudaError`."""
    gpu = None if interpreting() else usable_gpu()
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

    return start(gpu, program, weights, options)
