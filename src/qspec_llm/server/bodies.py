"""Request bodies. A field that is not named here is refused."""

import itertools
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from qspec_llm.core.params import (
    BIAS_RANGE,
    INTEGER_RANGES,
    MAX_COUNT,
    MAX_STOP_LENGTH,
    MAX_STOPS,
    NUMBER_RANGES,
)

MAX_N = 128
MAX_TOP_LOGPROBS = 20
MAX_PROMPTS = 1024
MAX_TOOLS = 512
MAX_MESSAGES = 16384
MAX_BIASES = 16384
MAX_STOP_IDS = 1024
MAX_DETOKENIZED = 1 << 18
MAX_TOKENIZED = 1 << 17
"""Or twice max_model_len, if that is more: clients count a prompt to learn how much to cut."""
MAX_FIELDS = 128


def _ranged(name: str, most: int | None = None) -> Any:
    """The range that SamplingParams gives this field, or the server's narrower one.

    The low end is always taken: OpenAI's clients send a top_p of 0 to mean greedy.
    """
    low, high, *_ = INTEGER_RANGES.get(name) or NUMBER_RANGES[name]
    return Field(ge=low, le=most or high)


TokenId = Annotated[int, Field(ge=0, le=MAX_COUNT)]
MaxTokens = Annotated[int, _ranged("max_tokens")]
TopCount = Annotated[int, _ranged("logprobs", MAX_TOP_LOGPROBS)]
Bias = Annotated[float, Field(ge=BIAS_RANGE.low, le=BIAS_RANGE.high)]
Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
# Without fail_fast, a long list of the wrong type costs an error for each member.
TokenIds = Annotated[list[TokenId], Field(fail_fast=True)]
Texts = Annotated[list[str], Field(fail_fast=True)]
Object = dict[str, Any]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    IGNORED: ClassVar[tuple[str, ...]] = ()
    """Fields that have no bearing on the output."""
    NEUTRAL: ClassVar[Object] = {}
    """Fields that are not supported, each with the value that asks for nothing."""

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        kept = {
            name: value
            for name, value in given.items()
            if value is not None and name not in cls.IGNORED and value != cls.NEUTRAL.get(name)
        }
        # So many fields cannot all be known, and each unknown one would cost an error.
        return dict(itertools.islice(kept.items(), MAX_FIELDS))


class TextPart(Body):
    IGNORED = ("cache_control", "prompt_cache_breakpoint", "annotations")
    type: Literal["text"]
    text: str

    @model_validator(mode="before")
    @classmethod
    def _only_text(cls, given: object) -> object:
        if isinstance(given, dict) and given.get("type") == "refusal":  # An assistant's words.
            return {"type": "text", "text": given.get("refusal")}
        if isinstance(given, dict) and given.get("type", "text") != "text":
            raise ValueError(f"only text is supported, not a part of type {given['type']!r:.40}")
        return given


class CalledFunction(Body):
    IGNORED = ("parsed_arguments",)
    name: str
    arguments: str | Object = "{}"


class PastCall(Body):
    IGNORED = ("index",)
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Body):
    # Clients send an earlier answer back with all that their library added to it.
    IGNORED = ("annotations", "parsed", "cache_control", "provider_specific_fields")
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[TextPart], Field(fail_fast=True)] | None = None
    name: str | None = None
    tool_calls: Annotated[list[PastCall], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None


class Function(Body):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]
    description: str | None = None
    parameters: Object | None = None
    strict: bool | None = None


class Tool(Body):
    IGNORED = ("cache_control",)
    type: Literal["function"]
    function: Function


class JsonSchema(Body):
    IGNORED = ("name", "description", "strict")
    definition: Object | None = Field(None, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(Body):
    definition: Object | str | None = Field(None, alias="json")
    regex: str | None = None
    choice: Texts | None = None
    json_object: bool | None = None


class StreamOptions(Body):
    IGNORED = ("include_obfuscation",)
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class ModelBody(Body):
    model: str | None = None


class GenerationBody(ModelBody):
    IGNORED = (
        "user",
        "metadata",
        "store",
        "service_tier",
        "safety_identifier",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
    )
    NEUTRAL: ClassVar[Object] = {
        "best_of": 1,
        "suffix": "",
        "modalities": ["text"],
        "verbosity": "medium",
        "functions": [],
        "function_call": "none",
        "continue_final_message": False,
        "include_stop_str_in_output": False,
        "use_beam_search": False,
    }
    max_tokens: MaxTokens | None = None
    min_tokens: Annotated[int, _ranged("min_tokens")] | None = None
    temperature: Annotated[float, _ranged("temperature")] | None = None
    top_p: Annotated[float, _ranged("top_p")] | None = None
    top_k: Annotated[int, _ranged("top_k")] | None = None
    min_p: Annotated[float, _ranged("min_p")] | None = None
    seed: Annotated[int, _ranged("seed")] | None = None
    n: Annotated[int, _ranged("n", MAX_N)] | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=MAX_STOPS)] | None = None
    stop_token_ids: Annotated[TokenIds, Field(max_length=MAX_STOP_IDS)] | None = None
    ignore_eos: bool | None = None
    presence_penalty: Annotated[float, _ranged("presence_penalty")] | None = None
    frequency_penalty: Annotated[float, _ranged("frequency_penalty")] | None = None
    repetition_penalty: Annotated[float, _ranged("repetition_penalty")] | None = None
    logit_bias: Annotated[dict[str, Bias], Field(max_length=MAX_BIASES)] | None = None
    skip_special_tokens: bool | None = None
    draft: bool | None = Field(None, description="False keeps this request out of drafting.")
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None
    return_token_sources: bool | None = Field(
        None, description="Say where each token was first proposed: verifier, draft or lookup."
    )


Messages = Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]


class TemplateFields(Body):
    """What a chat template takes beside the messages."""

    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS, fail_fast=True)] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    documents: Annotated[list[Object], Field(fail_fast=True)] | None = None
    chat_template_kwargs: Object | None = None


class ChatBody(GenerationBody, TemplateFields):
    messages: Messages
    max_completion_tokens: MaxTokens | None = None
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None


class CompletionBody(GenerationBody):
    prompt: (
        str
        | TokenIds
        | Annotated[Texts, Field(max_length=MAX_PROMPTS)]
        | Annotated[list[TokenIds], Field(max_length=MAX_PROMPTS, fail_fast=True)]
    )
    echo: bool | None = None
    logprobs: TopCount | None = None
    add_special_tokens: bool | None = None


class TokenizeBody(ModelBody, TemplateFields):
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class DetokenizeBody(ModelBody):
    tokens: Annotated[TokenIds, Field(max_length=MAX_DETOKENIZED)]
