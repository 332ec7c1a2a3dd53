"""Turns the fields that the protocols share into a job."""

from dataclasses import fields, replace
from typing import Any

from qspec_llm.core.params import SamplingParams, StructuredOutputsParams
from qspec_llm.server.bodies import GenerationBody, SamplingBody
from qspec_llm.server.errors import TOO_LONG, ApiError
from qspec_llm.server.fields import text_of
from qspec_llm.server.host import Job
from qspec_llm.server.served import ServedModel

SAME_NAMES = {field.name for field in fields(SamplingParams)} & SamplingBody.model_fields.keys()
MAX_ANSWER_TOKENS = 1 << 22
"""Over all choices. An answer is held until it has been read."""
MAX_ANSWER_LOGPROBS = 1 << 20
"""Of tokens and their alternatives, over all choices."""
MAX_ECHOED = 1 << 22
"""Tokens of prompts and their alternatives, over all choices."""


def sampling_params(model: ServedModel, body: SamplingBody, **settings: Any) -> SamplingParams:
    """`settings` are fields of SamplingParams. They go before the body's, and those the model's."""
    model.check_generates()
    given = {name: value for name in SAME_NAMES if (value := getattr(body, name)) is not None}
    stops = [body.stop] if isinstance(body.stop, str) else body.stop or []
    given["stop"] = [stop for stop in stops if stop]
    if body.logit_bias:
        if not all(key.isascii() and key.isdigit() and len(key) < 10 for key in body.logit_bias):
            raise ApiError(400, "the keys of logit_bias must be token ids", "logit_bias")
        given["logit_bias"] = {int(key): bias for key, bias in body.logit_bias.items()}
        model.tokenizer.check_biases(given["logit_bias"], model.vocab)
    if body.prediction:
        # Tokenized here, or the engine's thread would have to.
        text = text_of(body.prediction.content)
        model.tokenizer.check_fits(text, field="prediction")
        given["prediction"] = model.tokenizer.encode(text, add_special_tokens=False)
    if body.top_p == 0:
        given |= {"top_p": 1.0, "top_k": 1}
    return SamplingParams(**model.sampling_defaults | given | settings)


def check_prompt(model: ServedModel, prompt: list[int], params: SamplingParams, field: str) -> None:
    if len(prompt) + (params.max_tokens != 0) > model.max_model_len:
        # Client libraries recognise this error by its code, or by its first words.
        raise ApiError(
            400,
            f"This model's maximum context length is {model.max_model_len} tokens. "
            f"The prompt has {len(prompt)}, which leaves no room for an answer.",
            field,
            TOO_LONG,
        )


def build_job(
    model: ServedModel,
    prompts: list[list[int]],
    params: SamplingParams,
    usual_tokens: int | None = None,
) -> Job:
    """Where `max_tokens` was left out, it is the model's or `usual_tokens`, within the limits."""
    choices, shortest = len(prompts) * params.n, min(map(len, prompts))
    limit, each, what = MAX_ANSWER_TOKENS, choices, "tokens"
    if params.logprobs is not None:
        each *= 1 + params.logprobs
        limit, what = MAX_ANSWER_LOGPROBS, "log-probabilities"
    allowed = limit // each
    field = "min_tokens" if params.max_tokens is None else "max_tokens"
    asked = min(getattr(params, field), model.max_model_len - shortest)
    if asked > allowed or not allowed:
        message = (
            f"the answer could hold {max(asked, 1) * each} {what} over its {choices} choices; "
            f"the limit is {limit}, so lower n, or lower {field} to {allowed}"
        )
        raise ApiError(400, message, field)
    if params.max_tokens is not None:
        return Job(prompts, params)
    most = min(model.sampling_defaults.get("max_tokens") or usual_tokens or allowed, allowed)
    if most >= model.max_length - shortest:
        return Job(prompts, params)  # The engine ends it sooner.
    return Job(prompts, replace(params, max_tokens=max(most, params.min_tokens)))


def answer_form(body: GenerationBody) -> StructuredOutputsParams | None:
    form, extra = body.response_format, body.structured_outputs
    if form is None or form.type == "text":
        if extra is None:
            return None
        return StructuredOutputsParams(**extra.plain())
    if extra is not None:
        raise ApiError(400, "give response_format or structured_outputs, not both")
    if form.type == "json_object":
        return StructuredOutputsParams(json_object=True)
    if form.json_schema is None or form.json_schema.definition is None:
        path = "response_format.json_schema.schema"
        raise ApiError(400, f"{path} is missing", path)
    schema = form.json_schema
    return StructuredOutputsParams(json=schema.definition, strict=bool(schema.strict))


def check_echoed(job: Job, alternatives: int, field: str) -> None:
    echoed = sum(map(len, job.prompts)) * job.params.n * (1 + alternatives)
    if echoed > MAX_ECHOED:
        message = f"{field} would return {echoed} tokens; the limit is {MAX_ECHOED}"
        raise ApiError(400, message, field)
