import sys
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from qspec_llm.cli.flags import Lora, Model, Planes, Revision
from qspec_llm.core import checks
from qspec_llm.core.errors import InputError
from qspec_llm.core.model_ref import ModelRef

if TYPE_CHECKING:
    from qspec_llm.quantize.pipeline import QuantizeOptions


def quantize(
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="A new or empty folder.")],
    method: Annotated[str, typer.Option(help="hadamard or atom.")] = "hadamard",
    gptq: Annotated[
        bool, typer.Option("--gptq", help="Round against more text: closer, slower, resumable.")
    ] = False,
    group_size: Annotated[
        int | None,
        typer.Option(
            help="Weights that share a scale: a multiple of 32. By default 64, or else 32."
        ),
    ] = None,
    calibration: Annotated[
        Path | None, typer.Option(help="Text like what the model will see: text, JSON or CSV.")
    ] = None,
    field: Annotated[
        str | None, typer.Option(help="The key or column that holds the calibration text.")
    ] = None,
    calibration_tokens: Annotated[
        int | None, typer.Option(help="The most to use. By default 8192, or 32768 with --gptq.")
    ] = None,
    planes: Planes = 1,
    revision: Revision = None,
    lora: Lora = None,
) -> None:
    """Write a 4-bit checkpoint, or with --planes 2 add the second plane to one."""
    # Imported here to keep them out of the other commands' start-up.
    from qspec_llm.api.loading import open_model
    from qspec_llm.batch.inputs.prompts import read_documents
    from qspec_llm.checkpoint.native.format import is_checkpoint
    from qspec_llm.checkpoint.native.staging import check_destination
    from qspec_llm.evaluate.source import remember_source
    from qspec_llm.quantize import pipeline
    from qspec_llm.quantize.second_plane import add_second_plane

    if field is not None and calibration is None:
        raise InputError("--field needs --calibration")
    options = pipeline.QuantizeOptions(
        method=method,
        gptq=gptq,
        group_size=group_size,
        calibration=read_documents(calibration, field) if calibration else None,
        calibration_tokens=calibration_tokens,
    )
    checks.integer("--planes", planes, 1, 2)
    if adding := planes == 2 and is_checkpoint(output):
        _check_made_with(output, options)
    else:
        check_destination(output)
    source = open_model(ModelRef(model, revision, lora))
    if not adding:
        pipeline.quantize(source, output, options)
        remember_source(output, ModelRef(model, revision, lora))
    advice = "name the same model, revision and adapter, or a new folder"
    if planes == 2 and not add_second_plane(source, output, advice):
        print(f"{output} has both planes already", file=sys.stderr)
        return
    size = sum(path.stat().st_size for path in output.iterdir())
    print(f"Wrote {output} ({size / 1e6:.1f} MB)", file=sys.stderr)


def _check_made_with(output: Path, options: "QuantizeOptions") -> None:
    """A command that was stopped may be given again, but may not ask for another first plane."""
    from qspec_llm.checkpoint.native.reader import read_description

    record = read_description(output)["quantization"]
    for member in fields(options):
        wanted, made = getattr(options, member.name), record.get(member.name)
        # The record of calibration has what was used, and the flags only bound that.
        if wanted not in (member.default, made) and not member.name.startswith("calibration"):
            raise InputError(
                f"{output} holds a checkpoint whose {member.name} is {made}, not {wanted}; "
                "leave that flag out to add its second plane, or name a new folder"
            )
    print(f"{output} holds a first plane already, which stays as it is", file=sys.stderr)
