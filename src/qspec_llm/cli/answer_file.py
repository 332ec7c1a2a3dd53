"""`qspec generate --input`: runs the job and shows how far it is."""

import sys
import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn

from qspec_llm.api.engines import open_engine
from qspec_llm.api.loading import cache_entry, load_model
from qspec_llm.backends import cpu
from qspec_llm.backends.cuda.driver import CudaError, find_card
from qspec_llm.cli.flags import SamplingFlags
from qspec_llm.cluster import ClusterOptions, ray_extra
from qspec_llm.core.errors import InputError
from qspec_llm.core.options import EngineOptions
from qspec_llm.core.params import SamplingParams
from qspec_llm.offline.prompt_job import Answerer, EngineAnswerer, PromptJob
from qspec_llm.prompts.prompt_files import as_messages, read_prompts

LOG_SECONDS = 10
"""Between lines of progress, where there is no terminal to draw a bar on."""


def answer_file(
    model: str,
    options: EngineOptions,
    cluster: ClusterOptions,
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
    entry = cache_entry(model, options.revision)
    limits = {"precision": options.precision, "max_model_len": options.max_model_len}
    settings = {"model": entry.folder.name, **limits, **vars(sampling)}
    job = PromptJob(records, settings, _kernels(options.device), entry.source_digest())
    to_stdout = output is None or output == Path("-")
    with job.output(output) if output and not to_stdout else nullcontext(sys.stdout.buffer) as file:
        if job.done == len(records):
            _say(f"{output} already holds all {job.done} results")
            return
        if job.done:
            _say(f"Resuming {output} after {job.done} of {len(records)} results")
        with _answerer(model, options, cluster, sampling.params()) as answerer:
            try:
                answerer.check(records[job.done :])
            except InputError as error:
                raise InputError(f"{source}, {error}") from None
            with _Meter(job, answerer, bar=not (to_stdout and sys.stdout.isatty())) as meter:
                job.run(answerer, file, meter.show)
            _say(meter.summary())


def _kernels(device: str) -> str:
    """Those that this machine would use."""
    if device == "auto":
        try:
            find_card()
        except CudaError:
            return cpu.chosen_instruction_set()
        return "cuda"
    return cpu.chosen_instruction_set() if device == "cpu" else device


def _answerer(
    model: str, options: EngineOptions, cluster: ClusterOptions, params: SamplingParams
) -> AbstractContextManager[Answerer]:
    if cluster.replicas is None:
        engine = open_engine(load_model(model, options.revision), options)
        return nullcontext(EngineAnswerer(engine, params))
    with ray_extra():
        from qspec_llm.cluster.batch import on_replicas
    return on_replicas(model, options, params, cluster)


class _Meter(Progress):
    def __init__(self, job: PromptJob, answerer: Answerer, bar: bool) -> None:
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
        self._job, self._answerer = job, answerer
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
        stats = self._answerer.stats()
        drafts = f", acceptance {stats.accepted / stats.drafted:.0%}" if stats.drafted else ""
        return f"{self._job.done} of {len(self._job.records)} results, {self._speed()}{drafts}"

    def _speed(self) -> str:
        tokens = self._answerer.stats().generated_tokens
        return f"{tokens / (time.perf_counter() - self._start):.1f} tokens/s"


def _say(message: str) -> None:
    print(message, file=sys.stderr)
