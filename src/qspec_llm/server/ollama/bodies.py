"""The request bodies of Ollama's routes. Its messages and tools have nearly OpenAI's shape."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from qspec_llm.core.params import StructuredOutputsParams
from qspec_llm.server.bodies import (
    MAX_MESSAGES,
    ModelBody,
    SamplingBody,
    TemplateFields,
    ToolList,
    TopCount,
)
from qspec_llm.server.fields import Json, Many
from qspec_llm.server.ollama.durations import KeepAlive
from qspec_llm.server.ollama.schemas import closed
from qspec_llm.server.openai.bodies import FunctionTool, Message
from qspec_llm.server.openai.embeddings import INPUTS, EmbeddingBody
from qspec_llm.server.served import ServedModel

NO_BEARING = (
    # The server's flags set a model up.
    *("num_batch", "num_gpu", "num_thread", "main_gpu", "numa", "low_vram"),
    *("f16_kv", "use_mmap", "use_mlock", "logits_all", "vocab_only", "embedding_only"),
    # These say how to cut what does not fit, which is refused here.
    *("num_ctx", "num_keep", "truncate", "shift"),
)


class OllamaTool(FunctionTool):
    type: Literal["function"] = "function"


class OllamaBody(SamplingBody):
    """The fields that chat and generate share."""

    IGNORED = (*SamplingBody.IGNORED, *NO_BEARING)
    stream: bool | None = True
    keep_alive: KeepAlive | None = None
    format: Literal["", "json"] | Json | None = None
    think: bool | str | None = None
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None

    @classmethod
    def _fields_of(cls, given: Json) -> Iterable[tuple[str, Any]]:
        """Ollama reads all numbers as floats, so its clients may write a count as 40.0."""
        for name, value in super()._fields_of(given):
            yield name, int(value) if isinstance(value, float) and value.is_integer() else value

    def constraint(self) -> StructuredOutputsParams | None:
        if isinstance(self.format, dict):
            return StructuredOutputsParams(json=closed(self.format))
        return StructuredOutputsParams(json_object=True) if self.format else None

    def conversation_options(self, reasons: bool) -> Json:
        """Returns fields of `Conversation`. `reasons` tells whether the model can reason."""
        return {
            "thinking": self.think if isinstance(self.think, bool) else None,
            "reasoning_effort": self.think if isinstance(self.think, str) and reasons else None,
            "structured_outputs": self.constraint(),
        }

    def ignored_settings(self, model: ServedModel) -> Iterator[str]:
        if self.think and not model.reasons:
            yield "think, since this model does not reason"


class OllamaChatBody(OllamaBody, TemplateFields):
    messages: Annotated[Many[Message], Field(max_length=MAX_MESSAGES)] | None = None
    tools: ToolList[OllamaTool] | None = None


class OllamaGenerateBody(OllamaBody):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    raw: bool = False
    context: Many[int] | None = None


class OllamaEmbedBody(EmbeddingBody):
    IGNORED = (*NO_BEARING, "options")  # No option bears on an embedding.
    input: str | Annotated[Many[str], INPUTS] = ""
    keep_alive: KeepAlive | None = None


class OllamaPromptBody(OllamaEmbedBody):
    """The body of /api/embeddings, the older route, which many libraries still call."""

    ALIASES: ClassVar[dict[str, str]] = {"prompt": "input"}
    input: str = ""


class OllamaShowBody(ModelBody):
    IGNORED = ("verbose", "options", "system", "template")
    ALIASES: ClassVar[dict[str, str]] = {"name": "model"}
