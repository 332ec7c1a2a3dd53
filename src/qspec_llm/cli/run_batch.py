import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Annotated

import typer

from qspec_llm.cli.flags import ChatTemplate, Model, with_flags
from qspec_llm.cli.serve import open_service
from qspec_llm.cluster import ClusterOptions
from qspec_llm.core.options import EngineOptions
from qspec_llm.core.params import MAX_COUNT
from qspec_llm.server.options import ServerOptions


@with_flags
def run_batch(
    model: Model,
    options: EngineOptions,
    cluster: ClusterOptions,
    source: Annotated[
        Path,
        typer.Option("--input-file", "--input", "-i", help="OpenAI's batch input; - for stdin."),
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output-file", "--output", "-o", help="Resumed if unfinished. Default: stdout."
        ),
    ] = None,
    served_model_name: Annotated[
        str | None, typer.Option(help="The model's name in the requests. By default, MODEL.")
    ] = None,
    chat_template: ChatTemplate = None,
    embedding_model: Annotated[
        str | None, typer.Option(help="A second model, for the lines to /v1/embeddings.")
    ] = None,
) -> None:
    """Answer a file of requests in OpenAI's batch format."""
    from qspec_llm.batch.batch_job import App
    from qspec_llm.batch.run_batch import OpenApp, answer_batch
    from qspec_llm.chat.prompt.template import read_template
    from qspec_llm.core.text_files import STDIN
    from qspec_llm.server.app import build_app
    from qspec_llm.server.engine_host import SWITCH_SECONDS

    server = ServerOptions(
        served_model_name=[served_model_name] if served_model_name else None,
        chat_template=chat_template,
        embedding_model=embedding_model,
        max_queue=MAX_COUNT,  # The job holds its own lines back, so none is refused for load.
    )

    @contextmanager
    def service() -> Iterator[OpenApp]:
        place = ("batch", os.getpid())
        with open_service(model, options, server, cluster, place) as open_pool:

            @contextmanager
            def open_app() -> Iterator[App]:
                with closing(open_pool()) as pool:
                    yield build_app(pool)

            sys.setswitchinterval(SWITCH_SECONDS)
            yield open_app

    settings = {
        "served_model_name": served_model_name,
        "chat_template": chat_template and read_template(Path(chat_template)),
    }
    source = STDIN if source == Path("-") else source
    replicas = cluster.replicas or 1
    answer_batch(model, options, embedding_model, settings, source, output, service(), replicas)
