"""`qspec run-batch`: checks the job, runs it through the server's routes and says how it went."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

from qspec_llm.api.loading import load_model
from qspec_llm.backends import runs_on_gpu
from qspec_llm.batch.batch_job import App, BatchJob
from qspec_llm.batch.inputs.requests import read_batch
from qspec_llm.batch.progress import JobProgress, job_output
from qspec_llm.batch.settings import JobIdentity, engine_settings, model_contents
from qspec_llm.core.options import EngineOptions
from qspec_llm.core.terminal import counted, say
from qspec_llm.engine.fingerprint import fingerprint_of

LINES_PER_SLOT = 2
"""While one line holds a running slot, the next is parsed and queued."""

OpenApp = Callable[[], AbstractContextManager[App]]
"""Opens the server's routes on the running event loop."""


def answer_batch(
    model: str,
    options: EngineOptions,
    embedding_model: str | None,
    server_settings: Mapping[str, Any],
    source: Path,
    output: Path | None,
    service: AbstractContextManager[OpenApp],
    replicas: int,
) -> None:
    """`service` loads the model, and is entered only if some line is still to be answered."""
    requests, settings = read_batch(source), engine_settings(options) | dict(server_settings)
    ref = options.model_ref(model)
    identity = JobIdentity(settings, ref, model_contents(ref, embedding_model), embedding_model)
    # Which GPU will run it is not known yet, since it may be a replica's.
    fingerprint = fingerprint_of(load_model(ref), replace(options, device="cpu"))
    job = BatchJob(requests, identity, fingerprint + " gpu" * runs_on_gpu(options.device))
    with job_output(job, source, output) as file:
        if job.done < job.total:
            with service as open_app:
                identity.check_unchanged()
                at_once = LINES_PER_SLOT * options.max_num_seqs * replicas
                asyncio.run(_run(job, open_app, at_once, file))
    if job.first_failure:
        say(f"{counted(job.failed, 'request')} failed; the first is {source}, {job.first_failure}")
    if job.names_another_model:
        say("To answer for the model that the requests name, pass it as --served-model-name.")


async def _run(job: BatchJob, open_app: OpenApp, at_once: int, file: BinaryIO) -> None:
    with open_app() as app, JobProgress(job, file) as progress:
        await job.run(app, at_once, file, lambda: progress.show(job.tokens))
    say(progress.summary())
