"""QSpec: 4-bit language models that draft and verify with one set of weights."""

from qspec_llm.api.llm import LLM
from qspec_llm.core.errors import InputError, ModelError, QSpecError
from qspec_llm.core.params import SamplingParams, StructuredOutputsParams
from qspec_llm.core.results import CompletionOutput, Logprob, Piece, RequestOutput, ToolCall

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
    "ToolCall",
]
