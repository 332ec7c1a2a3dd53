"""Typed reading of a config.json."""

from collections.abc import Mapping
from typing import Any

from qspec_llm import checks
from qspec_llm.errors import InputError, ModelError


class Config:
    """A field that is null counts as absent."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self.fields = {name: value for name, value in fields.items() if value is not None}

    def size(self, name: str, default: int | None = None, limit: int = 2**22) -> int:
        try:
            return checks.integer(name, self.fields.get(name, default), 1, limit)
        except InputError as error:
            raise ModelError(f"in the model's config, {error}") from None

    def number(self, name: str, default: float | None = None) -> float:
        try:
            return checks.number(name, self.fields.get(name, default), 0, 1e30, above=True)
        except InputError as error:
            raise ModelError(f"in the model's config, {error}") from None

    def require(self, name: str, *supported: object) -> None:
        """Refuses a field that would change the arithmetic in a way that is not implemented."""
        if self.fields.get(name, supported[0]) not in supported:
            raise ModelError(f"the model's {name} of {self.fields[name]!r:.80} is not supported")
