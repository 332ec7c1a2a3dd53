"""A result's `made_with`: all that `qspec verify` needs to work out its answer again.

It is one JSON object. Sampling settings and engine options have their Python names, and most are
left out at their defaults. Each result has its own, so that any few rows can be checked. Only a
long value, such as a schema, is written once for a file, and after that as {"same_as": its hash}.
"""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from datetime import datetime
from typing import Any, Self

import xxhash

from qspec_llm.batch.inputs.settings import CHAT_FIELDS
from qspec_llm.batch.settings import form_values
from qspec_llm.core.errors import InputError
from qspec_llm.core.params import SamplingParams, StructuredOutputsParams

ENGINE_KEYS = ("precision", "kv_cache_dtype", "max_model_len")
SAMPLING_KEYS = tuple(member.name for member in fields(SamplingParams) if member.name != "n")
CHAT_KEYS = tuple(keyword for keyword, _ in CHAT_FIELDS.values())
ALWAYS_WRITTEN = ("max_tokens", "temperature")
LONG_VALUE = 500
"""A value is long if its JSON has more characters than this."""
SAME_AS = "same_as"
TIME_OF_DAY = re.compile("%[HIRTX]")

Values = dict[str, Any]


class MadeWithWriter:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        """`settings` hold for the whole job."""
        plain = vars(SamplingParams())
        self._shared = _with_digests(
            {
                name: value
                for name, value in settings.items()
                if name in ALWAYS_WRITTEN or value not in (None, plain.get(name))
            }
        )
        self._first_holders: dict[str, int] = {}

    def values(self, index: int, own: Mapping[str, Any]) -> Values:
        """It must be asked about every result, in order. `own` is what only this record has."""
        found = {}
        for name, (value, digest) in (self._shared | _with_digests(own)).items():
            is_repeated = digest and self._first_holders.setdefault(digest, index) != index
            found[name] = {SAME_AS: digest} if is_repeated else value
        return found


@dataclass(frozen=True)
class MadeWith:
    engine: Values
    params: SamplingParams
    sampling: Values
    """These keywords make `params`."""
    conversation: Values
    prompt_column: str
    json_keys: list[str]
    probabilities: bool
    template_time: str | None
    """The chat template was told that it is this date or time."""
    own_apostrophe: bool
    """The prompt begins with an apostrophe, which in CSV looks like our guard against formulas."""

    @classmethod
    def read(cls, stored: Mapping[str, Any], long_values: Mapping[str, Any]) -> Self:
        """`long_values` has those of the whole file, by their hashes."""
        left = {name: _whole(name, value, long_values) for name, value in stored.items()}
        engine, sampling, conversation = (
            {name: left.pop(name) for name in names if name in left}
            for names in (ENGINE_KEYS, SAMPLING_KEYS, CHAT_KEYS)
        )
        try:
            if form := sampling.get("structured_outputs"):
                sampling["structured_outputs"] = StructuredOutputsParams(**form)
            if moment := left.pop("template_time", None):
                datetime.fromisoformat(moment)
            found = cls(
                engine,
                SamplingParams(**sampling),
                sampling,
                conversation,
                str(left.pop("prompt_column", "prompt")),
                list(map(str, left.pop("json_keys", ()))),
                bool(left.pop("probabilities", False)),
                moment,
                bool(left.pop("own_apostrophe", False)),
            )
        except (InputError, TypeError, ValueError) as error:
            raise InputError(f"made_with cannot be used: {error}") from None
        if left:
            unknown = next(iter(left))
            raise InputError(f"made_with has {unknown!r:.80}, which needs a newer version of QSpec")
        return found


def long_values(stored: Iterable[Mapping[str, Any]]) -> Values:
    pairs = (pair for values in stored for pair in _with_digests(values).values())
    return {digest: value for value, digest in pairs if digest}


def template_time(template: str | None) -> str | None:
    """Some templates put today's date in the prompt, so a job fixes it and writes it down."""
    if not template or "strftime_now" not in template:
        return None
    now = datetime.now()
    return now.isoformat(timespec="seconds") if TIME_OF_DAY.search(template) else f"{now.date()}"


def _with_digests(values: Mapping[str, Any]) -> dict[str, tuple[Any, str | None]]:
    """Pairs each value, as JSON will give it back, with its hash if it is long."""
    found = {}
    for name, value in values.items():
        value = form_values(value) if isinstance(value, StructuredOutputsParams) else value
        text = json.dumps(value, default=str)
        digest = xxhash.xxh64_hexdigest(text.encode()) if len(text) > LONG_VALUE else None
        found[name] = json.loads(text), digest
    return found


def _whole(name: str, value: Any, long_values: Mapping[str, Any]) -> Any:
    if not (isinstance(value, dict) and value.keys() == {SAME_AS}):
        return value
    if (digest := str(value[SAME_AS])) not in long_values:
        raise InputError(
            f"made_with takes its {name:.80} from another result, which the file lacks; "
            "a long setting is written only in the first result that has it, so keep that one"
        )
    return long_values[digest]
