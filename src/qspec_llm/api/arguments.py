"""All the arguments of `LLM`: the engine's options, and those that vLLM's users bring."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, TypeVar, get_args

from qspec_llm.core import checks
from qspec_llm.core.errors import InputError
from qspec_llm.core.options import EngineOptions, option
from qspec_llm.core.params import INTEGER_RANGES

if TYPE_CHECKING:
    import argparse

Parser = TypeVar("Parser", bound="argparse.ArgumentParser")

DTYPES = ("auto", "half", "float16", "bfloat16", "float", "float32")
RUNNERS = ("auto", "generate", "pooling")
FILE_FORMATS = ("auto", "hf", "safetensors", "mistral")
"""In vLLM these choose between two sets of files for the same model."""
NO_EFFECT = "As in vLLM. It changes nothing here."


@dataclass(frozen=True, kw_only=True)
class EngineArgs(EngineOptions):
    model: str | os.PathLike[str] = field(  # type: ignore[assignment]
        default=None, kw_only=False, metadata={"help": "A hub id, a folder or a GGUF file."}
    )
    seed: int | None = option(None, "Makes requests that have no seed of their own repeatable.")
    proposer: Callable[[list[int], int], Iterable[int] | None] | None = option(  # noqa: RUF009
        None, "A function (token_ids, k) that returns up to k draft ids, as the only drafter."
    )
    runner: str = option("auto", "pooling lets a model that was not made for it embed.")
    dtype: str = option("auto", NO_EFFECT)
    trust_remote_code: bool = option(False, NO_EFFECT)
    enforce_eager: bool = option(False, NO_EFFECT)
    tensor_parallel_size: int = option(1, "Only 1.")
    tokenizer_mode: str = option("auto", NO_EFFECT)
    config_format: str = option("auto", NO_EFFECT)
    load_format: str = option("auto", NO_EFFECT)

    @property
    def options(self) -> EngineOptions:
        return EngineOptions(**{f.name: getattr(self, f.name) for f in fields(EngineOptions)})

    @classmethod
    def add_cli_args(cls, parser: Parser) -> Parser:
        """Adds a flag for each field, so that `LLM(**vars(parser.parse_args()))` works."""
        import argparse  # The commands start without it.

        for member in fields(cls):
            flag, kind = "--" + member.name.replace("_", "-"), member.type
            usual = {"default": member.default, "help": member.metadata["help"]}
            if member.name == "proposer":  # No flag can spell a function.
                parser.set_defaults(proposer=None)
            elif kind is bool:
                parser.add_argument(flag, action=argparse.BooleanOptionalAction, **usual)
            else:
                parser.add_argument(flag, type=(*get_args(kind), kind)[0], **usual)
        return parser

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.model, os.PathLike):
            object.__setattr__(self, "model", os.fspath(self.model))
        if not isinstance(self.model, str):
            raise InputError(f"model must be a hub id or a path, got {self.model!r:.80}")
        if self.seed is not None:
            checks.integer("seed", self.seed, *INTEGER_RANGES["seed"])
        self._check_proposer()
        checks.one_of("runner", self.runner, RUNNERS)
        checks.one_of("dtype", str(self.dtype).removeprefix("torch."), DTYPES)
        for name in ("trust_remote_code", "enforce_eager"):
            if getattr(self, name) is not None:
                checks.flag(name, getattr(self, name))
        for name in ("tokenizer_mode", "config_format", "load_format"):
            checks.one_of(name, getattr(self, name), FILE_FORMATS)
        if self.tensor_parallel_size != 1:
            raise InputError(
                f"tensor_parallel_size must be 1, got {self.tensor_parallel_size!r:.80}: a model "
                "runs on one device, and the commands' --replicas runs several copies"
            )

    def _check_proposer(self) -> None:
        if self.proposer is None:
            return
        if not callable(self.proposer):
            raise InputError(
                f"proposer must be a function (token_ids, k), got {self.proposer!r:.80}"
            )
        if self.draft != "auto" or self.draft_model not in (None, "none"):
            raise InputError("a proposer is the only drafter, so leave out draft and draft_model")
