"""The options of a server that do not depend on who listens. Each is a flag of `qspec serve`."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qspec_llm.core import checks
from qspec_llm.core.errors import InputError, ModelError
from qspec_llm.core.options import EngineOptions, option
from qspec_llm.core.params import MAX_COUNT, SamplingParams

if TYPE_CHECKING:
    from qspec_llm.core.assets import ModelAssets

API_KEY_VARIABLE = "QSPEC_API_KEY"
ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/\s*,]+")


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    served_model_name: list[str] | None = option(  # noqa: RUF009 (it returns a field)
        None, "The model's name in the API. By default, MODEL. May be repeated."
    )
    override_generation_config: str | None = option(
        None, 'Sampling settings for requests that leave them out, as in {"temperature": 0.5}.'
    )
    reasoning_effort: str | None = option(
        None, "The effort for requests that give none. none turns reasoning off."
    )
    chat_template: str | None = option(
        None, "A Jinja file to use in place of the model's template."
    )
    embedding_model: str | None = option(None, "A second model, for /v1/embeddings.")
    allowed_origins: list[str] | None = option(  # noqa: RUF009 (it returns a field)
        None, "A site whose pages may call the API, or * for any. May be repeated."
    )
    max_queue: int = option(1024, "Sequences that may wait, beyond --max-num-seqs.")
    shutdown_timeout: int = option(25, "Seconds that requests get to finish after SIGTERM.")
    replica_timeout: int = option(60, "Seconds that a request waits for a replica to take it.")

    def __post_init__(self) -> None:
        checks.integer("max_queue", self.max_queue, 0)
        checks.integer("shutdown_timeout", self.shutdown_timeout, 0)
        checks.integer("replica_timeout", self.replica_timeout, 1)
        for name in ("chat_template", "embedding_model", "reasoning_effort"):
            if not isinstance(value := getattr(self, name), str | None):
                raise InputError(f"{name} must be a string, got {value!r:.80}")
        names = _listed(self.served_model_name)
        if not all(isinstance(name, str) and name for name in names):
            raise InputError(f"served_model_name must be a string or several, got {names!r:.80}")
        object.__setattr__(self, "served_model_name", names)
        object.__setattr__(
            self, "allowed_origins", list(map(_origin, _listed(self.allowed_origins)))
        )
        self.sampling_overrides()

    def name_for(self, model: str) -> str:
        """Returns the name that answers and metrics give."""
        return self.served_model_name[0] if self.served_model_name else model

    def sampling_overrides(self) -> dict[str, Any]:
        """Returns `override_generation_config` as keywords of SamplingParams."""
        given: object = self.override_generation_config  # Ray's YAML gives a mapping.
        if given is None:
            return {}
        from qspec_llm.checkpoint.sampling_defaults import GENERATION_NAMES

        names = GENERATION_NAMES | {"max_tokens": "max_tokens"}
        try:
            given = json.loads(given) if isinstance(given, str) else given
            if not isinstance(given, Mapping):
                raise InputError('it must be a JSON object, such as {"temperature": 0.5}')
            settings = {names[checks.one_of("a key", key, names)]: v for key, v in given.items()}
            SamplingParams(**settings)
        except ValueError as error:
            raise InputError(f"override_generation_config is not valid: {error}") from None
        return settings

    def load_model(self, model: str, options: EngineOptions) -> "ModelAssets":
        """Loads the model, with `chat_template` in place of its own."""
        # Imported here, since `qspec --help` reads these options.
        from qspec_llm.api.loading import load_model
        from qspec_llm.chat.prompt.template import ChatTemplate, read_template

        template = None if self.chat_template is None else read_template(Path(self.chat_template))
        assets = load_model(options.model_ref(model))
        if assets.text is None:
            raise ModelError(f"{model} has no tokenizer")
        if template is None:
            return assets
        ChatTemplate(template, assets.text.special_tokens)  # One that does not parse fails now.
        return replace(assets, text=replace(assets.text, chat_template=template))


@dataclass(frozen=True, kw_only=True)
class PoolOptions:
    """The options of a server that loads its models on demand."""

    idle_timeout: float | None = option(
        None, "Unload a model after so many idle seconds. By default, only when memory is short."
    )
    memory_budget_gb: float | None = option(
        None, "The memory that models on demand share. By default, 90% of what is free."
    )

    def __post_init__(self) -> None:
        if self.idle_timeout is not None:
            checks.number("idle_timeout", self.idle_timeout, 0, MAX_COUNT)
        if self.memory_budget_gb is not None:
            checks.number("memory_budget_gb", self.memory_budget_gb, 0, MAX_COUNT, above=True)


def _listed(given: object) -> list[Any]:
    return given if isinstance(given, list) else [given] if given else []


def _origin(given: object) -> str:
    """Spells an origin as a browser sends it, which is the only form that matches."""
    origin = str(given).lower().removesuffix("/")
    if not ORIGIN.fullmatch(origin):
        form = "must be * or look like http://localhost:3000"
        raise InputError(f"each of allowed_origins {form}, got {given!r:.80}")
    return origin


def api_keys(given: Sequence[str] | None = None) -> list[str]:
    """Returns the keys that were given, or else the one in the environment."""
    keys = list(given or filter(None, [os.environ.get(API_KEY_VARIABLE)]))
    if not all(key and key == key.strip() and key.isascii() for key in keys):
        raise InputError("the API key must be ASCII text, with no spaces around it")
    return keys
