"""Flags that several commands share, generated from the dataclasses that they fill."""

import functools
import inspect
import logging
from collections.abc import Callable
from dataclasses import Field, dataclass, field, fields, is_dataclass
from typing import Annotated, Any

import typer

from qspec_llm.core.options import option
from qspec_llm.core.params import SamplingParams

Model = Annotated[
    str, typer.Argument(help="A hub id, a folder or a GGUF file.", show_default=False)
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]


@dataclass(frozen=True)
class SamplingFlags:
    max_tokens: int = option(512, "The longest answer.")
    min_tokens: int = option(0, "The shortest answer.")
    temperature: float = option(0.0, "0 always takes the likeliest token.")
    top_p: float = option(1.0, "Sample from the likeliest tokens that have this much mass.")
    top_k: int = option(0, "Sample from this many tokens; 0 for all.")
    min_p: float = option(0.0, "Leave out tokens under this share of the likeliest.")
    seed: int | None = option(None, "Makes sampling repeatable.")
    stop: list[str] | None = field(
        default=None, metadata={"help": "End before this text. May be repeated."}
    )
    ignore_eos: bool = option(False, "Go on past the model's end of text.")
    presence_penalty: float = option(0.0, "Subtracted from tokens that the answer has used.")
    frequency_penalty: float = option(0.0, "Subtracted once for each such use.")
    repetition_penalty: float = option(1.0, "Divides the logits of tokens seen so far.")

    def params(self) -> SamplingParams:
        return SamplingParams(**vars(self))


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Turns each dataclass parameter into one flag a field, and adds --verbose.

    A field that the command also declares by name is left to the command.
    """
    declared = inspect.signature(command).parameters
    groups: dict[str, tuple[Any, list[Field[Any]]]] = {
        name: (p.annotation, [f for f in fields(p.annotation) if f.name not in declared])
        for name, p in declared.items()
        if is_dataclass(p.annotation)
    }
    parameters = [parameter for name, parameter in declared.items() if name not in groups]
    for _, members in groups.values():
        parameters += [
            _flag(f.name, f.type, f.default, typer.Option(help=f.metadata["help"])) for f in members
        ]
    verbose = typer.Option("--verbose", "-v", help="Log what the engine chooses, and why.")
    parameters.append(_flag("verbose", bool, False, verbose))

    @functools.wraps(command)
    def run(**values: Any) -> None:
        if values.pop("verbose"):
            logging.getLogger("qspec_llm").setLevel(logging.INFO)
        for name, (kind, members) in groups.items():
            values[name] = kind(**{member.name: values.pop(member.name) for member in members})
        command(**values)

    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    run.__dict__["__signature__"] = inspect.Signature(parameters)
    return run


def _flag(name: str, kind: Any, default: object, details: object) -> inspect.Parameter:
    annotation = Annotated[kind, details]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )
