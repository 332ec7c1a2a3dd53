"""Runs each task at each precision, leaving out the samples that are already saved."""

import json
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import xxhash

from qspec_llm.api.loading import cache_entry
from qspec_llm.core.options import EngineOptions
from qspec_llm.evaluate.adapter import QSpecLM
from qspec_llm.evaluate.harness_task import HarnessTask
from qspec_llm.evaluate.report import BASELINE, DRAFTED, TaskResult, summarize
from qspec_llm.evaluate.store import Sample, open_samples

SCORED_TOGETHER = 16
"""Samples: enough to fill the passes, and few enough that a stop loses little."""
Progress = Callable[[str, int, int], None]
"""Takes what is running, how many of its samples are done, and of how many."""


@dataclass(frozen=True)
class Study:
    model: str
    options: EngineOptions
    """With the drafts of the QSpec column. The others have none."""
    precisions: list[str]
    folder: Path

    def run(self, tasks: list[HarnessTask], progress: Progress) -> list[TaskResult]:
        found = {name: self._column(name, name, "off", tasks, progress) for name in self.precisions}
        if BASELINE in found and self.options.draft != "off":
            # Scoring given text makes no drafts: there QSpec is the w4a16 pass itself.
            generating = [task for task in tasks if task.spec.generates]
            drafted = self._column(DRAFTED, BASELINE, self.options.draft, generating, progress)
            found[DRAFTED] = found[BASELINE] | drafted
        return [r for t in tasks for r in _results(t, {c: found[c][t.name] for c in found})]

    def _column(
        self, column: str, precision: str, draft: str, tasks: list[HarnessTask], progress: Progress
    ) -> dict[str, list[Sample]]:
        if not tasks:
            return {}
        options = self.options
        if draft == "off":
            options = replace(options, draft=draft, draft_model=None, spec_tokens=None)
        model = QSpecLM(self.model, **asdict(options) | {"precision": precision})
        # The kernels decide the bits. The thread count, which follows their name, does not.
        kernels = model.engine.backend.name.split(",")[0]
        entry = cache_entry(self.model, options.revision, options.lora)
        model_files = entry.source_digest()
        limits = [options.spec_tokens, options.max_model_len]
        settings = [entry.folder.name, kernels, precision, draft, *limits, version("lm_eval")]
        if options.draft_model is not None:  # It decides the acceptance that a sample records.
            settings.append(cache_entry(options.draft_model).folder.name)
        found = {}
        for task in tasks:
            keys = [_key(settings, requests) for requests in task.samples]
            label = f"{task.name} at {column}"
            with open_samples(self.folder / f"{task.name}.{column}.jsonl", model_files) as file:
                missing = [index for index, key in enumerate(keys) if key not in file.samples]
                progress(label, done := len(keys) - len(missing), len(keys))
                compute = _answer if task.spec.generates else _score
                for group in compute(model, task, missing):
                    for index, responses, details in group:
                        score = task.score(index, responses)
                        file.add(Sample(index, keys[index], score, responses, **details))
                    progress(label, done := done + len(group), len(keys))
                found[task.name] = [file.samples[key] for key in keys]
        return found


def _results(task: HarnessTask, columns: dict[str, list[Sample]]) -> Iterator[TaskResult]:
    yield summarize(task.name, task.spec.metric, task.total, columns)
    if flexible := task.spec.flexible_filter:
        rescored = {
            column: [
                Sample(s.index, s.key, task.score(s.index, s.responses, flexible), s.responses)
                for s in samples
            ]
            for column, samples in columns.items()
        }
        yield summarize(f"{task.name}_flexible", task.spec.metric, task.total, rescored)


Computed = Iterator[list[tuple[int, list[Any], dict[str, Any]]]]
"""Samples that end together: the index, responses and details of each."""


def _answer(model: QSpecLM, task: HarnessTask, indices: list[int]) -> Computed:
    for place, answer in model.answers([task.samples[index][0] for index in indices]):
        details = {name: getattr(answer, name) for name in ("token_ids", "drafted", "accepted")}
        yield [(indices[place], [answer.text], details)]


def _score(model: QSpecLM, task: HarnessTask, indices: list[int]) -> Computed:
    for first in range(0, len(indices), SCORED_TOGETHER):
        group = indices[first : first + SCORED_TOGETHER]
        requests = [request for index in group for request in task.samples[index]]
        responses = iter(getattr(model, requests[0].request_type)(requests, disable_tqdm=True))
        yield [(index, [next(responses) for _ in task.samples[index]], {}) for index in group]


def _key(settings: list[Any], requests: list[Any]) -> str:
    sample = [requests[0].doc_id, requests[0].doc, [request.args for request in requests]]
    return xxhash.xxh64_hexdigest(json.dumps([settings, sample], sort_keys=True).encode())
