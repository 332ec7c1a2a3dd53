from pathlib import Path
from typing import Annotated

import typer

from qspec_llm.api.llm import LLM
from qspec_llm.cli.answer import stream_answer
from qspec_llm.cli.flags import Model, SamplingFlags, with_flags
from qspec_llm.cluster import ClusterOptions
from qspec_llm.core.errors import InputError
from qspec_llm.core.options import EngineOptions


@with_flags
def generate(
    model: Model,
    sampling: SamplingFlags,
    options: EngineOptions,
    cluster: ClusterOptions,
    prompt: Annotated[
        str | None, typer.Option("--prompt", "-p", help="The text to continue.")
    ] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send text as a user's message.")] = False,
    source: Annotated[
        Path | None, typer.Option("--input", "-i", help="Prompts: text, JSON Lines, JSON or CSV.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="JSON Lines, resumed if unfinished. Default: stdout."),
    ] = None,
    field: Annotated[
        str | None, typer.Option(help="The key or column of --input that holds the prompts.")
    ] = None,
) -> None:
    """Stream an answer to stdout and its speed to stderr, or answer a file of prompts."""
    params = sampling.params()
    if (prompt is None) == (source is None):
        raise InputError("give either --prompt or --input")
    if source is not None:
        from qspec_llm.cli.answer_file import answer_file  # Keeps a single prompt's start quick.

        answer_file(model, options, cluster, sampling, source, output, field=field, chat=chat)
        return
    if output is not None or field is not None or cluster.replicas is not None:
        raise InputError("--output, --field and --replicas need --input")
    if not prompt:
        raise InputError("the prompt is empty")
    llm = LLM(model, **vars(options))
    stream_answer(llm, [{"role": "user", "content": prompt}] if chat else prompt, params)
