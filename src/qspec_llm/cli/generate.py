import gc
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from qspec_llm.cli.flags import (
    Model,
    ReasoningEffort,
    SamplingFlags,
    StructuredOutputFlags,
    with_flags,
)
from qspec_llm.cluster import ClusterOptions, ray_extra
from qspec_llm.core.collector import collector_paused
from qspec_llm.core.errors import InputError
from qspec_llm.core.options import EngineOptions


@with_flags
def generate(
    model: Model,
    structured: StructuredOutputFlags,
    sampling: SamplingFlags,
    options: EngineOptions,
    cluster: ClusterOptions,
    prompt: Annotated[
        str | None, typer.Option("--prompt", "-p", help="The text to continue. Piped text follows.")
    ] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send text as a user's message.")] = False,
    system: Annotated[str | None, typer.Option(help="The system message. Implies --chat.")] = None,
    reasoning_effort: ReasoningEffort = None,
    source: Annotated[
        Path | None,
        typer.Option("--input", "-i", help="Text, JSON, CSV, .xlsx or .parquet; - for stdin."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="JSON Lines, .csv, .xlsx or .parquet; it resumes."),
    ] = None,
    field: Annotated[
        str | None, typer.Option(help="The key or column of --input that holds the prompts.")
    ] = None,
    template: Annotated[
        str | None, typer.Option(help="Builds each prompt from fields: 'Classify: {review}'.")
    ] = None,
    keep_fields: Annotated[
        bool, typer.Option("--keep-fields", help="Copy the input's fields to the output.")
    ] = False,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="Add each --choice's probability, as p_CHOICE.")
    ] = False,
    expand_json: Annotated[
        bool, typer.Option("--expand-json", help="Add a column for each key of --json-schema.")
    ] = False,
    skip_errors: Annotated[
        bool, typer.Option("--skip-errors", help="Give a bad record an error, and go on.")
    ] = False,
    encoding: Annotated[
        str | None, typer.Option(help="The encoding of input that is not Unicode, such as cp1252.")
    ] = None,
    sheet: Annotated[str | None, typer.Option(help="The sheet of a workbook to read.")] = None,
    record_settings: Annotated[
        bool, typer.Option(help="Use a record's own max_tokens, temperature, stop and the like.")
    ] = True,
    stdin: Annotated[
        bool | None, typer.Option(help="Add stdin to the prompt. By default, if it is a pipe.")
    ] = None,
) -> None:
    """Answer a prompt, piped text or a file of prompts."""
    from qspec_llm.batch.defaults import PromptDefaults, default_effort
    from qspec_llm.batch.inputs.field_names import field_key
    from qspec_llm.batch.inputs.options import InputOptions
    from qspec_llm.batch.inputs.template import PromptTemplate
    from qspec_llm.cli.piped import is_piped, with_piped_text
    from qspec_llm.core.text_files import STDIN

    if prompt is not None and source is not None:
        raise InputError(
            "give either --prompt or --input; --template puts words around each record"
        )
    if template is not None and field is not None:
        raise InputError("give either --template or --field")
    pattern = None if template is None else PromptTemplate(template)
    params = sampling.params(structured.params())
    data_fields = pattern.keys if pattern else [field_key(field or "")]
    defaults = PromptDefaults(
        params, chat, system, record_settings, data_fields, skip_errors, reasoning_effort
    )
    flags = ("--field", "--encoding", "--sheet", "--skip-errors")
    reading = InputOptions(field, pattern, encoding, sheet, skip_errors, flags)

    of_records = {
        "--output": output,
        "--field": field,
        "--sheet": sheet,
        "--keep-fields": keep_fields,
        "--probabilities": probabilities,
        "--expand-json": expand_json,
        "--skip-errors": skip_errors,
        "--replicas": cluster.replicas,
    }
    needs_records = next((flag for flag, value in of_records.items() if value), None)
    if prompt is None and source is None:
        if not (stdin or (stdin is None and is_piped())):
            raise InputError("give either --prompt or --input, or pipe in some text")
        if needs_records or (pattern and not pattern.takes_plain_text):
            source = STDIN
    if source is not None:
        from qspec_llm.batch.generate import answer_file
        from qspec_llm.batch.inputs.prompts import read_prompts
        from qspec_llm.batch.inputs.schema import schema_keys
        from qspec_llm.batch.prompt_job import ResultOptions

        source = STDIN if source == Path("-") else source
        form = params.structured_outputs
        json_keys = schema_keys(form) if expand_json else ()
        choices = (form and form.choice) or ()
        results = ResultOptions(keep_fields, json_keys, choices, probabilities)
        records = read_prompts(source, reading)
        replicas = None
        if cluster.replicas is not None:
            with ray_extra():
                from qspec_llm.cluster.batch import on_replicas
            replicas = partial(on_replicas, cluster=cluster)
        answer_file(model, options, defaults, records, source, output, results, replicas)
        return
    if needs_records:
        raise InputError(f"{needs_records} needs --input")
    if not (text := with_piped_text(prompt, stdin, reading)):
        raise InputError("the prompt is empty; give --prompt or --input, or pipe in some text")
    asked = defaults.prompt(pattern.fill_plain(text) if pattern else text)

    if not isinstance(asked, str):
        from qspec_llm.chat.prompt.template import start_sandbox

        start_sandbox()

    with collector_paused():  # Imports make many objects and no garbage.
        from qspec_llm.api.llm import LLM
        from qspec_llm.cli.answer import stream_answer

        gc.freeze()  # These two make all objects old, or the next collection would walk them.
        gc.unfreeze()

    effort = None if isinstance(asked, str) else reasoning_effort or default_effort(params)
    stream_answer(LLM(model, **vars(options)), asked, params, effort)
