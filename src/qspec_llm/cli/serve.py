import dataclasses
import logging
from pathlib import Path
from typing import Annotated

import typer

from qspec_llm import checks
from qspec_llm.cli.flags import Model, with_flags
from qspec_llm.engine import Engine
from qspec_llm.errors import InputError, ModelError
from qspec_llm.loading import load_model
from qspec_llm.options import EngineOptions


@with_flags
def serve(
    model: Model,
    options: EngineOptions,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 takes any free port.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar="QSPEC_API_KEY", help="Clients must send this key.")
    ] = None,
    served_model_name: Annotated[
        str | None, typer.Option(help="The model's name in the API. By default, MODEL.")
    ] = None,
    chat_template: Annotated[
        Path | None, typer.Option(help="A Jinja file to use in place of the model's template.")
    ] = None,
    max_queue: Annotated[
        int, typer.Option(help="Sequences that may wait, beyond --max-num-seqs.")
    ] = 1024,
    shutdown_timeout: Annotated[
        int, typer.Option(help="Seconds that requests get to finish after SIGTERM.")
    ] = 25,
) -> None:
    """Serve OpenAI's API, and a chat page at /."""
    checks.integer("port", port, 0, 65535)
    checks.integer("max_queue", max_queue, 0)
    checks.integer("shutdown_timeout", shutdown_timeout, 0)
    if api_key is not None and not (api_key and api_key == api_key.strip() and api_key.isascii()):
        raise InputError("the API key must be ASCII text, with no spaces around it")
    template = None if chat_template is None else _read_template(chat_template)

    # Imported here to keep them out of the start-up of the other commands.
    import asyncio

    from qspec_llm.server.run import bind, run_server

    logging.getLogger("qspec_llm.server").setLevel(logging.INFO)
    with bind(host, port) as listener:  # Before loading, so that a taken port fails at once.
        asyncio.run(
            run_server(
                _load(model, options, template),
                listener,
                name=served_model_name or model,
                api_key=api_key,
                max_queue=max_queue,
                shutdown_timeout=shutdown_timeout,
            )
        )


def _read_template(path: Path) -> str:
    try:
        return path.read_text("utf-8")
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot read the chat template {path}: {error}") from None


def _load(model: str, options: EngineOptions, template: str | None) -> Engine:
    assets = load_model(model, options.revision)
    if assets.text is None:
        raise ModelError(f"{model} has no tokenizer")
    if template is not None:
        text = dataclasses.replace(assets.text, chat_template=template)
        assets = dataclasses.replace(assets, text=text)
    engine = Engine.load(assets, options)
    if template is not None and engine.tokenizer is not None:
        _ = engine.tokenizer.template  # A template that does not parse fails now.
    return engine
