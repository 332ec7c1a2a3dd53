"""`qspec generate --input`: checks the job, runs it and says how it went."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from qspec_llm.api.engines import open_engine
from qspec_llm.api.loading import load_model
from qspec_llm.backends.cpu import backend as cpu
from qspec_llm.backends.cuda.driver import CudaError, find_gpu
from qspec_llm.batch.answerer import Answerer, AnswerOptions, EngineAnswerer
from qspec_llm.batch.defaults import PromptDefaults, RecordError
from qspec_llm.batch.inputs.files import naming
from qspec_llm.batch.inputs.prompts import ErrorKind, PromptRecord
from qspec_llm.batch.made_with import template_time
from qspec_llm.batch.progress import JobProgress, TokenEstimate, job_output
from qspec_llm.batch.prompt_job import PromptJob, ResultOptions
from qspec_llm.batch.scoring import check_scorable
from qspec_llm.batch.settings import JobIdentity, engine_settings, sampling_settings
from qspec_llm.core.errors import InputError
from qspec_llm.core.options import EngineOptions
from qspec_llm.core.results import RequestOutput, Stats
from qspec_llm.core.terminal import say

OpenAnswerer = Callable[[str, EngineOptions, AnswerOptions], AbstractContextManager[Answerer]]


def answer_file(
    model: str,
    options: EngineOptions,
    defaults: PromptDefaults,
    records: Sequence[PromptRecord],
    source: Path,
    output: Path | None,
    results: ResultOptions,
    on_replicas: OpenAnswerer | None = None,
) -> None:
    asked = AnswerOptions(defaults.params, results.probabilities)
    if results.probabilities:
        check_scorable(defaults.params, defaults.params)
        if defaults.reasoning_effort not in (None, "none"):
            raise InputError("--probabilities turns reasoning off, so leave out --reasoning-effort")
    with naming(source, RecordError):
        records = defaults.apply(records)
    ref = options.model_ref(model)
    settings = engine_settings(options) | sampling_settings(defaults.params)
    settings.pop("generation_config", None)  # The flags leave no sampling setting to the model.
    assets = load_model(ref)
    if now := template_time(assets.text.chat_template if assets.text else None):
        records = [
            r if isinstance(r.prompt, str) else replace(r, template_time=now) for r in records
        ]
    identity = JobIdentity(settings, ref, [assets.identity()])
    job = PromptJob(records, identity, _kernels(options.device), results)
    with job_output(job, source, output) as file, ExitStack() as stack:
        if job.done == job.total:
            return
        answerer: Answerer
        if on_replicas is None:
            answerer = EngineAnswerer(open_engine(assets, options), asked)
        else:
            answerer = stack.enter_context(on_replicas(model, options, asked))
            identity.check_unchanged()
        del assets  # The engine has its own layout of the weights.
        with JobProgress(job, file) as progress, naming(source, RecordError):
            _run(job, answerer, file, progress, defaults.skip_errors)
        say(", ".join([progress.summary(), *_remarks(job, answerer.stats())]))
    for title, counts in (("Labels", job.labels), ("Errors", job.errors)):
        if counts:
            say(f"{title}: {', '.join(f'{name} {count}' for name, count in counts.items())}")


def _run(
    job: PromptJob, answerer: Answerer, file: BinaryIO, progress: JobProgress, skip_errors: bool
) -> None:
    checked = answerer.check(progress.checking(job.records[job.done :]), skip_errors)
    job.take_fingerprint(checked.fingerprint)
    errors = [str(record.error).partition(": ") for record in checked.refused.values()]
    # If no record can run, whatever its length, the flags or the model are at fault.
    kinds = {kind for kind, _, _ in errors}
    if kinds == {ErrorKind.MALFORMED} and not (checked.prompt_tokens or job.done):
        raise RecordError(errors[0][2])
    for place, record in checked.refused.items():
        job.records[job.done + place] = record
    runnable = sum(not record.error for record in job.records[job.done :])
    estimate = TokenEstimate(runnable, checked.prompt_tokens, answerer.stats)

    def report(finished: list[RequestOutput]) -> None:
        estimate.add(finished)
        progress.show(answerer.stats().generated_tokens, estimate.share_done())

    job.run(answerer, file, report)


def _kernels(device: str) -> str:
    """Returns the name of the kernel set that this machine would use."""
    if device == "auto":
        try:
            find_gpu()
        except CudaError:
            return cpu.chosen_instruction_set()
        return "cuda"
    return cpu.chosen_instruction_set() if device == "cpu" else device


def _remarks(job: PromptJob, stats: Stats) -> Iterator[str]:
    if stats.drafted:
        yield f"acceptance {stats.accepted / stats.drafted:.0%}"
    if stats.cached_tokens:
        yield f"{stats.cached_tokens} prompt tokens from the cache"
    if job.cut_off:
        yield f"{job.cut_off} cut off by max_tokens or the context"
