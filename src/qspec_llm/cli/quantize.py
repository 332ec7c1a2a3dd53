import sys
from pathlib import Path
from typing import Annotated

import typer

from qspec_llm.cli.flags import Lora, Model, Revision
from qspec_llm.core.errors import InputError


def quantize(
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="A new or empty folder.")],
    method: Annotated[str, typer.Option(help="hadamard or atom.")] = "hadamard",
    gptq: Annotated[
        bool, typer.Option("--gptq", help="Compensate rounding errors: closer, slower, resumable.")
    ] = False,
    group_size: Annotated[
        int | None, typer.Option(help="Weights that share a scale. By default 64.")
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
    revision: Revision = None,
    lora: Lora = None,
) -> None:
    """Write a 4-bit checkpoint."""
    # Imported here to keep them out of the other commands' start-up.
    from qspec_llm.api.loading import open_model
    from qspec_llm.checkpoint.writer import check_destination
    from qspec_llm.prompts.prompt_files import read_documents
    from qspec_llm.quantize import pipeline

    if field is not None and calibration is None:
        raise InputError("--field needs --calibration")
    options = pipeline.QuantizeOptions(
        method=method,
        gptq=gptq,
        group_size=group_size,
        calibration=read_documents(calibration, field) if calibration else None,
        calibration_tokens=calibration_tokens,
    )
    check_destination(output)
    pipeline.quantize(open_model(model, revision, lora), output, options)
    size = sum(path.stat().st_size for path in output.iterdir())
    print(f"Wrote {output} ({size / 1e6:.1f} MB)", file=sys.stderr)
