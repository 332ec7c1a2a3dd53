from pathlib import Path
from typing import Annotated

import typer

from qspec_llm.cli.flags import Model, with_flags
from qspec_llm.core.options import EngineOptions

NOT_VERIFIED = 1
AS_IN_THE_FILE = "By default, as the results say."


@with_flags
def verify(
    model: Model,
    options: EngineOptions,
    source: Annotated[
        Path, typer.Option("--input", "-i", help="The results of qspec generate; - for stdin.")
    ],
    precision: Annotated[str | None, typer.Option(help=AS_IN_THE_FILE)] = None,
    kv_cache_dtype: Annotated[str | None, typer.Option(help=AS_IN_THE_FILE)] = None,
    max_model_len: Annotated[int | None, typer.Option(help=AS_IN_THE_FILE)] = None,
) -> None:
    """Check that the answers of a job are this model's."""
    from qspec_llm.batch.verify import verify_file
    from qspec_llm.core.text_files import STDIN

    own = {"precision": precision, "kv_cache_dtype": kv_cache_dtype, "max_model_len": max_model_len}
    given = {name: value for name, value in own.items() if value is not None}
    if not verify_file(model, options, given, STDIN if source == Path("-") else source):
        raise typer.Exit(NOT_VERIFIED)
