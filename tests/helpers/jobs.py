"""Stands in for the model of a job, in tests that run none."""

from qspec_llm.batch.inputs.options import InputOptions
from qspec_llm.batch.inputs.prompts import read_prompts
from qspec_llm.batch.prompt_job import PromptJob, ResultOptions
from qspec_llm.batch.settings import JobIdentity
from qspec_llm.core.model_ref import ModelRef
from qspec_llm.core.results import CompletionOutput, RequestOutput

FINGERPRINT = "fp_0123456789abcdef-w4a16-kv16-r1a2b3c4d-cpu1"


def identity(**settings):
    return JobIdentity({"seed": None, **settings}, ModelRef("tests/model"), ["0123456789abcdef"])


class Echo:
    """An answerer that says each prompt back, and is interrupted after `limit` of them."""

    def __init__(self, limit=None, times=1):
        self._limit, self._times = limit, times

    def answers(self, records):
        for count, record in enumerate(records):
            if count == self._limit:
                raise KeyboardInterrupt
            output = CompletionOutput(0, record.prompt * self._times, [1], finish_reason="stop")
            yield [RequestOutput(0, [1], [output])]


def echo_job(source, output, answerer=None, json_keys=(), **settings):
    """Runs a job that keeps its fields, and returns how many results it found already there."""
    records = read_prompts(source, InputOptions("review"))
    job = PromptJob(records, identity(**settings), "avx2", ResultOptions(True, json_keys))
    with job.output(output) as file:
        found = job.done
        job.take_fingerprint(FINGERPRINT)
        job.run(answerer or Echo(), file, lambda finished: None)
    return found
