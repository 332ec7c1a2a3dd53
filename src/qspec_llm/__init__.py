"""QSpec: 4-bit language models that draft and verify with one set of weights."""

from qspec_llm.errors import InputError, ModelError, QSpecError
from qspec_llm.llm import LLM
from qspec_llm.params import SamplingParams, StructuredOutputsParams
from qspec_llm.results import CompletionOutput, Logprob, Piece, RequestOutput

__all__ = [
    "LLM",
    "CompletionOutput",
    "InputError",
    "Logprob",
    "ModelError",
    "Piece",
    "QSpecError",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
]
