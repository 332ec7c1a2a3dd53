"""`qspec generate --input`: runs the job and shows how far it is."""

import sys
import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn

from qspec_llm.cli.flags import SamplingFlags
from qspec_llm.engine import Engine
from qspec_llm.errors import InputError
from qspec_llm.loading import cached_checkpoint, load_model
from qspec_llm.options import EngineOptions
from qspec_llm.prompt_job import PromptJob
from qspec_llm.text.prompt_files import as_messages, read_prompts

LOG_SECONDS = 10
"""Between lines of progress, where there is no terminal to draw a bar on."""


def answer_file(
    model: str,
    options: EngineOptions,
    sampling: SamplingFlags,
    source: Path,
    output: Path | None,
    *,
    field: str | None,
    chat: bool,
) -> None:
    records = read_prompts(source, field)
    if chat:
        records = [replace(record, prompt=as_messages(record.prompt)) for record in records]
    if output is not None and output.is_file() and output.samefile(source):
        raise InputError(f"{output} is both the input and the output")
    # Drafts, batch sizes and threads cannot change an answer, so they may differ on resuming.
    name = cached_checkpoint(model, options.revision).name
    limits = {"precision": options.precision, "max_model_len": options.max_model_len}
    job = PromptJob(records, {"model": name, **limits, **vars(sampling)})
    to_stdout = output is None or output == Path("-")
    with job.output(output) if output and not to_stdout else nullcontext(sys.stdout.buffer) as file:
        if job.done == len(records):
            _say(f"{output} already holds all {job.done} results")
            return
        if job.done:
            _say(f"Resuming {output} after {job.done} of {len(records)} results")
        engine, params = (
            Engine.load(load_model(model, options.revision), options),
            sampling.params(),
        )
        try:
            job.check(engine, params)
        except InputError as error:
            raise InputError(f"{source}, {error}") from None
        with _Meter(job, engine, bar=not (to_stdout and sys.stdout.isatty())) as meter:
            job.run(engine, params, file, meter.show)
    _say(meter.summary())


class _Meter(Progress):
    def __init__(self, job: PromptJob, engine: Engine, bar: bool) -> None:
        console = Console(stderr=True)
        super().__init__(
            *Progress.get_default_columns(),
            MofNCompleteColumn(),
            TextColumn("{task.fields[speed]}"),
            console=console,
            transient=True,
            redirect_stdout=False,
            disable=not (bar and console.is_terminal),
        )
        self._job, self._engine = job, engine
        self._start = self._logged = time.perf_counter()
        self._task = self.add_task(
            "Answering", total=len(job.records), completed=job.done, speed=""
        )

    def show(self) -> None:
        self.update(self._task, completed=self._job.done, speed=self._speed())
        if self.disable and time.perf_counter() > self._logged + LOG_SECONDS:
            self._logged = time.perf_counter()
            _say(self.summary())

    def summary(self) -> str:
        stats = self._engine.stats()
        drafts = f", acceptance {stats.accepted / stats.drafted:.0%}" if stats.drafted else ""
        return f"{self._job.done} of {len(self._job.records)} results, {self._speed()}{drafts}"

    def _speed(self) -> str:
        tokens = self._engine.stats().generated_tokens
        return f"{tokens / (time.perf_counter() - self._start):.1f} tokens/s"


def _say(message: str) -> None:
    print(message, file=sys.stderr)
