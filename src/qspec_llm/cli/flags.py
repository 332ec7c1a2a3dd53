"""Flags that several commands share, generated from the dataclasses that they fill."""

import functools
import inspect
import logging
from collections.abc import Callable
from dataclasses import Field, dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from qspec_llm.core.errors import InputError
from qspec_llm.core.options import option
from qspec_llm.core.params import SamplingParams, StructuredOutputsParams

Model = Annotated[
    str, typer.Argument(help="A hub id, a folder or a GGUF file.", show_default=False)
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]
Revision = Annotated[str | None, typer.Option(help="The branch, tag or commit of a hub model.")]
Lora = Annotated[str | None, typer.Option(help="A PEFT adapter's folder or hub id, to merge in.")]
Planes = Annotated[int, typer.Option(help="2 adds the second plane, which w8a16 and w8a8 read.")]
ReasoningEffort = Annotated[
    str | None, typer.Option(help="none, low, medium, high and so on, for a model that reasons.")
]
ChatTemplate = Annotated[
    str | None, typer.Option(help="A Jinja file to use in place of the model's template.")
]
System = Annotated[str | None, typer.Option(help="The system message.")]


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
    thinking_token_budget: int | None = option(None, "Close a chat's reasoning at this length.")

    def params(self, structured: StructuredOutputsParams | None = None) -> SamplingParams:
        return SamplingParams(**vars(self), structured_outputs=structured)


@dataclass(frozen=True)
class StructuredOutputFlags:
    choice: list[str] | None = field(
        default=None, metadata={"help": "The answer is one of these. Repeat it for each."}
    )
    regex: str | None = option(None, "The answer matches this regular expression.")
    json_schema: Path | None = option(None, "The answer is JSON that fits the schema in this file.")  # noqa: RUF009

    def params(self) -> StructuredOutputsParams | None:
        if sum(value is not None for value in vars(self).values()) > 1:
            raise InputError("give only one of --choice, --regex and --json-schema")
        if self.choice is not None:
            if len(self.choice) == 1 and "," in self.choice[0]:
                raise InputError("give --choice once for each answer, as in --choice A --choice B")
            return StructuredOutputsParams(choice=self.choice)
        if self.regex is not None:
            return StructuredOutputsParams(regex=self.regex)
        if self.json_schema is None:
            return None
        if str(self.json_schema).startswith("{"):
            raise InputError("--json-schema takes the name of a file that holds the schema")
        from qspec_llm.batch.inputs.schema import read_schema

        return read_schema(self.json_schema)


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
