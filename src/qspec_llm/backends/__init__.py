"""Back ends run a Program. They know no architecture and no request."""

from typing import Protocol

from qspec_llm.backends.cpu import CpuBackend
from qspec_llm.backends.reference import ReferenceBackend
from qspec_llm.batch import PassResult, Segment
from qspec_llm.errors import InputError
from qspec_llm.matrix import Floats, Weights
from qspec_llm.program import Program


class Backend(Protocol):
    program: Program
    name: str
    weight_bytes: int

    def allocate_cache(self, pages: int) -> None: ...

    def run(self, segments: list[Segment], bits: int) -> PassResult:
        """One pass with `bits`-bit activations, then a choice for each output row."""

    def logits(self, segments: list[Segment], bits: int) -> Floats:
        """The same pass, giving [output rows, vocab]."""


def open_backend(device: str, program: Program, weights: Weights, threads: int | None) -> Backend:
    if device == "cuda":
        raise InputError("this version of QSpec has no CUDA back end; use device cpu or auto")
    if device == "reference":
        return ReferenceBackend(program, weights)
    return CpuBackend(program, weights, threads)
