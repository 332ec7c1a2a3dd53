"""Turns the fields that chat and completions share into a job."""

from dataclasses import fields
from typing import Any

from qspec_llm.core.params import SamplingParams, StructuredOutputsParams
from qspec_llm.server.bodies import GenerationBody
from qspec_llm.server.errors import ApiError
from qspec_llm.server.host import Job
from qspec_llm.server.served import ServedModel

SAME_NAMES = {field.name for field in fields(SamplingParams)} & GenerationBody.model_fields.keys()


def sampling_params(body: GenerationBody, **settings: Any) -> SamplingParams:
    """`settings` are fields of SamplingParams, and go before the body's."""
    given = {name: value for name in SAME_NAMES if (value := getattr(body, name)) is not None}
    stops = [body.stop] if isinstance(body.stop, str) else body.stop or []
    given["stop"] = [stop for stop in stops if stop]
    if body.logit_bias:
        if not all(key.isascii() and key.isdigit() and len(key) < 10 for key in body.logit_bias):
            raise ApiError(400, "the keys of logit_bias must be token ids", "logit_bias")
        given["logit_bias"] = {int(key): bias for key, bias in body.logit_bias.items()}
    if body.top_p == 0:
        given |= {"top_p": 1.0, "top_k": 1}
    return SamplingParams(**given | settings)


def build_job(model: ServedModel, prompts: list[list[int]], params: SamplingParams) -> Job:
    longest = max(map(len, prompts))
    if longest + (params.max_tokens != 0) > model.max_model_len:
        # Client libraries recognise this error by its code, or by its first words.
        raise ApiError(
            400,
            f"This model's maximum context length is {model.max_model_len} tokens. "
            f"The prompt has {longest}, which leaves no room for an answer.",
            code="context_length_exceeded",
        )
    return Job(prompts, params)


def answer_form(body: GenerationBody) -> StructuredOutputsParams | None:
    form, extra = body.response_format, body.structured_outputs
    if form is None or form.type == "text":
        if extra is None:
            return None
        return StructuredOutputsParams(**extra.model_dump(by_alias=True))
    if extra is not None:
        raise ApiError(400, "give response_format or structured_outputs, not both")
    if form.type == "json_object":
        return StructuredOutputsParams(json_object=True)
    if form.json_schema is None or form.json_schema.definition is None:
        path = "response_format.json_schema.schema"
        raise ApiError(400, f"{path} is missing", path)
    return StructuredOutputsParams(json=form.json_schema.definition)
