"""The string that is equal wherever answers are, and that differs wherever they may not be."""

import re
from typing import NamedTuple, Self

from qspec_llm.core.errors import InputError

PATTERN = re.compile(r"fp_([0-9a-f]+)(?:\.([0-9a-f]+))?-(\w+)-kv(16|8)-r([0-9a-f]+)-([\w.]+)")
CACHE_TYPES = {"16": "auto", "8": "int8"}


class Fingerprint(NamedTuple):
    model: str
    """This hashes the weights, with any adapter, and the config, tokenizer and chat template."""
    second_plane: str
    """This is empty unless the precision reads a second plane that has a file of its own."""
    precision: str
    kv_cache_dtype: str
    rope: str
    """This hashes the rotary frequencies, which some models choose by `max_model_len`."""
    arithmetic: str

    def __str__(self) -> str:
        planes = ".".join(filter(None, (self.model, self.second_plane)))
        (bits,) = (bits for bits, name in CACHE_TYPES.items() if name == self.kv_cache_dtype)
        return f"fp_{planes}-{self.precision}-kv{bits}-r{self.rope}-{self.arithmetic}"

    @classmethod
    def parse(cls, text: object) -> Self:
        if not (found := isinstance(text, str) and PATTERN.fullmatch(text)):
            raise InputError(f"{text!r:.80} is not a fingerprint that this QSpec knows")
        model, second_plane, precision, bits, rope, arithmetic = found.groups("")
        return cls(model, second_plane, precision, CACHE_TYPES[bits], rope, arithmetic)


def differences(there: str, here: str) -> list[str]:
    """Returns a clause for each part that differs, unless another difference accounts for it."""
    old, new = Fingerprint.parse(there), Fingerprint.parse(here)
    clauses = []
    if old.model != new.model:
        clauses.append("the model differs, in its weights, adapter, config or tokenizer")
    elif old.second_plane != new.second_plane and old.second_plane and new.second_plane:
        clauses.append("the second plane of the weights differs")
    for name in ("precision", "kv_cache_dtype", "arithmetic"):
        if getattr(old, name) != getattr(new, name):
            clauses.append(
                f"the {name} is {getattr(old, name)} there and {getattr(new, name)} here"
            )
    if old.rope != new.rope and (old.model, old.arithmetic) == (new.model, new.arithmetic):
        clauses.append("the rotary scaling differs, which this model chooses by max_model_len")
    return clauses or ["the planes in use differ"] * (old != new)
