import sys
from pathlib import Path
from typing import Annotated

import typer

from qspec_llm.cli.flags import Model
from qspec_llm.errors import InputError
from qspec_llm.loading import open_model


def quantize(
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="A new or empty folder.")],
    method: Annotated[str, typer.Option(help="hadamard.")] = "hadamard",
    group_size: Annotated[
        int | None, typer.Option(help="Weights that share a scale. By default 64.")
    ] = None,
    calibration: Annotated[
        Path | None, typer.Option(help="Text like what the model will see.")
    ] = None,
    revision: Annotated[str | None, typer.Option(help="Of a hub model.")] = None,
) -> None:
    """Write a 4-bit checkpoint."""
    # Imported here to keep them out of the other commands' start-up.
    from qspec_llm.checkpoint.writer import check_destination
    from qspec_llm.quantize import pipeline

    try:
        text = calibration.read_text(encoding="utf-8-sig") if calibration else None
    except UnicodeDecodeError:
        raise InputError(f"{calibration} is not UTF-8 text") from None
    options = pipeline.QuantizeOptions(method=method, group_size=group_size, calibration=text)
    check_destination(output)
    pipeline.quantize(open_model(model, revision), output, options)
    size = sum(path.stat().st_size for path in output.iterdir())
    print(f"Wrote {output} ({size / 1e6:.1f} MB)", file=sys.stderr)
