"""The options of one request."""

import copy
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from qspec_llm.core import checks
from qspec_llm.core.errors import InputError
from qspec_llm.core.typed import TypedSchema

MAX_CHOICES = 1024
MAX_LOGPROBS = 1024
MAX_STOPS = 256
MAX_STOP_LENGTH = 1024
MAX_SCHEMA_DEPTH = 64
MAX_COUNT = 2**31 - 1


class Range(NamedTuple):
    low: float
    high: float
    above: bool = False
    """`low` itself is refused."""


INTEGER_RANGES = {
    "max_tokens": (0, MAX_COUNT),
    "min_tokens": (0, 2**30),
    "top_k": (-1, MAX_COUNT),
    "seed": (-(2**63), 2**64 - 1),
    "n": (1, MAX_CHOICES),
    "thinking_token_budget": (0, MAX_COUNT),
    "logprobs": (0, MAX_LOGPROBS),
    "prompt_logprobs": (0, MAX_LOGPROBS),
    "prompt_logprobs_start": (0, MAX_COUNT),
}
NUMBER_RANGES = {
    "temperature": Range(0, 1e4),
    "top_p": Range(0, 1, above=True),
    "min_p": Range(0, 1),
    "presence_penalty": Range(-2, 2),
    "frequency_penalty": Range(-2, 2),
    "repetition_penalty": Range(1e-3, 1e3),
}
BIAS_RANGE = Range(-100, 100)
FORMS = ("json", "regex", "choice", "grammar", "json_object")
MAY_BE_NONE = ("max_tokens", "seed", "logprobs", "prompt_logprobs", "thinking_token_budget")
NO_SEED = -1
"""In vLLM, llama.cpp and Ollama, this seed asks for a random one."""


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """The form that an answer must take. Give exactly one form, and optionally `strict`."""

    json: Mapping[str, Any] | str | type | None = None
    """A JSON schema, its text, or a Pydantic class, whose instance is then `parsed`."""
    regex: str | None = None
    """An expression in the syntax of Rust's `regex` crate, with no look-around."""
    choice: Sequence[str] | None = None
    """The answer is one of these strings."""
    grammar: str | None = None
    """A grammar in llguidance's dialect of Lark, or in GBNF."""
    json_object: bool | None = None
    """The answer is any JSON object."""
    strict: bool = False
    """Refuses a JSON schema that cannot be enforced in full."""

    def __post_init__(self) -> None:
        checks.flag("strict", self.strict)
        given = [name for name in FORMS if getattr(self, name) not in (None, False)]
        if len(given) != 1:
            raise InputError(
                f"structured outputs take exactly one of {', '.join(FORMS)}, "
                f"got {' and '.join(given) or 'none'}"
            )
        (name,) = given
        value = getattr(self, name)
        if name == "json":
            value = TypedSchema(value) if isinstance(value, type) else value
            checked = checked_schema(value)
            value = value if isinstance(value, TypedSchema) else checked
        elif name == "choice":
            value = () if isinstance(value, str) else _listed(name, value)
            if not value or not all(isinstance(text, str) for text in value):
                raise InputError("choice must be a list of one or more strings")
        elif name == "json_object":
            checks.flag(name, value)
        elif not isinstance(value, str):
            raise InputError(f"{name} must be a string, got {value!r:.80}")
        object.__setattr__(self, name, value)


@dataclass(kw_only=True, unsafe_hash=True)
class SamplingParams:
    """How to choose tokens and when to stop. Names and defaults are vLLM's.

    As there, callers may assign to fields. `LLM` works on a copy, which is checked anew.
    """

    max_tokens: int | None = 16
    """None runs to the end of the context, and 0 is allowed with `prompt_logprobs`."""
    min_tokens: int = 0
    """Until then, end tokens are banned and stop strings are not sought."""
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    """The same seed gives the same answer in any batch. -1 means no seed."""
    n: int = 1
    """The number of choices, up to 1,024."""
    stop: str | Sequence[str] | None = None
    """Up to 256 strings of 1,024 characters. They are not sought in reasoning or in calls."""
    stop_token_ids: Sequence[int] | None = None
    """Such a token ends the answer, and is in its ids but not in its text."""
    ignore_eos: bool = False
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    """Maps token ids to numbers from -100 to 100."""
    logprobs: int | None = None
    """Scores each token of the answer, and up to 1,024 alternatives."""
    prompt_logprobs: int | None = None
    """Does the same for the prompt, whose first entry is None."""
    prompt_logprobs_start: int = 0
    """The first prompt token to score. Those before it may come from the prefix cache."""
    skip_special_tokens: bool = True
    """Leaves special tokens out of the text."""
    draft: bool = True
    """False keeps this request out of drafting, which changes its speed and nothing else."""
    structured_outputs: StructuredOutputsParams | None = None
    """The form of the answer. It cannot be used with `ignore_eos` or `min_tokens`."""
    prediction: str | Sequence[int] | None = None
    """Text or token ids that the answer should be much like. It changes only the speed."""
    thinking_token_budget: int | None = None
    """A reply's reasoning is closed after this many tokens, and the answer follows."""
    trace_drafts: bool = False
    """Fills `CompletionOutput.rounds` with what each round proposed and accepted."""

    @property
    def needs_no_tokens(self) -> bool:
        """Whether a max_tokens of 0 makes sense, since the result is about the prompt."""
        return self.prompt_logprobs is not None

    def with_seed(self, seed: int) -> Self:
        """Returns a copy that shares its biases, stops and schema, which may be large."""
        seeded = copy.copy(self)
        seeded.seed = seed
        return seeded

    def __post_init__(self) -> None:
        for name, (low, high) in INTEGER_RANGES.items():
            if name == "max_tokens" and not self.needs_no_tokens:
                low = 1
            if name not in MAY_BE_NONE or getattr(self, name) is not None:
                setattr(self, name, checks.integer(name, getattr(self, name), low, high))
        for name, (least, most, above) in NUMBER_RANGES.items():
            setattr(self, name, checks.number(name, getattr(self, name), least, most, above=above))
        for name in ("ignore_eos", "skip_special_tokens", "draft", "trace_drafts"):
            checks.flag(name, getattr(self, name))
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InputError(
                f"min_tokens ({self.min_tokens}) is more than max_tokens ({self.max_tokens})"
            )
        if not isinstance(self.structured_outputs, StructuredOutputsParams | None):
            raise InputError(
                "structured_outputs must be a StructuredOutputsParams, "
                f"got {self.structured_outputs!r:.80}"
            )
        if self.structured_outputs and (self.ignore_eos or self.min_tokens):
            raise InputError(
                "ignore_eos and min_tokens cannot be used with structured output, "
                "which ends where its grammar does"
            )
        if self.seed == NO_SEED:
            self.seed = None
        self.stop = _stops(self.stop)
        ids = _listed("stop_token_ids", self.stop_token_ids)
        self.stop_token_ids = tuple(checks.integer("a stop token id", i, 0) for i in ids)
        self.logit_bias = _biases(self.logit_bias)
        self.prediction = _prediction(self.prediction)

    def __setattr__(self, name: str, value: object) -> None:
        if name not in self.__dataclass_fields__:
            raise AttributeError(f"SamplingParams has no field {name}")
        object.__setattr__(self, name, value)


@dataclass(kw_only=True)
class PoolingParams:
    dimensions: int | None = None
    """Keeps only the first values of an embedding, which suits models that were trained for it."""


def nests_deeper(value: object, limit: int) -> bool:
    """Whether a JSON value has more than `limit` levels of objects and arrays."""
    level: list[Any] = [[value]]
    for _ in range(limit + 1):
        members = (m for v in level for m in (v.values() if isinstance(v, dict) else v))
        level = [member for member in members if isinstance(member, dict | list)]
    return bool(level)


def checked_schema(schema: object) -> dict[str, Any]:
    """Returns a copy that holds nothing but JSON."""
    too_deep = InputError(f"the schema nests deeper than the limit of {MAX_SCHEMA_DEPTH} levels")
    try:
        parsed = json.loads(schema) if isinstance(schema, str) else schema
        plain = json.loads(json.dumps(parsed, allow_nan=False))
    except RecursionError:
        raise too_deep from None
    except (TypeError, ValueError) as error:
        raise InputError(f"the schema is not JSON: {error}") from None
    if not isinstance(plain, dict):
        raise InputError(f"the schema must be a JSON object, got {schema!r:.80}")
    if nests_deeper(plain, MAX_SCHEMA_DEPTH):
        raise too_deep
    return plain


def _listed(name: str, values: object) -> tuple[object, ...]:
    if values is not None and not isinstance(values, Iterable):
        raise InputError(f"{name} must be a list, got {values!r:.80}")
    return () if values is None else tuple(values)


def _stops(stop: object) -> tuple[Any, ...]:
    stops = (stop,) if isinstance(stop, str) else _listed("stop", stop)
    if len(stops) > MAX_STOPS:
        raise InputError(f"stop has {len(stops)} strings; the limit is {MAX_STOPS}")
    for text in stops:
        if not isinstance(text, str) or not 0 < len(text) <= MAX_STOP_LENGTH:
            raise InputError(
                f"each stop must be a string of 1 to {MAX_STOP_LENGTH} characters, got {text!r:.80}"
            )
    return stops


def _prediction(given: object) -> str | tuple[int, ...] | None:
    if isinstance(given, str | None):
        return given
    if not isinstance(given, Iterable) or isinstance(given, bytes | Mapping):
        raise InputError(f"prediction must be a string or a list of token ids, got {given!r:.80}")
    return tuple(
        i if type(i) is int and i >= 0 else checks.integer("a prediction token id", i, 0)
        for i in given
    )


def _biases(biases: object) -> dict[int, float] | None:
    if biases is None:
        return None
    if not isinstance(biases, Mapping):
        raise InputError(f"logit_bias must map token ids to numbers, got {biases!r:.80}")
    return {
        checks.integer("a logit_bias token id", token, 0): checks.number(
            "a logit_bias value", bias, BIAS_RANGE.low, BIAS_RANGE.high
        )
        for token, bias in biases.items()
    }
