"""Runs each task at each precision, leaving out the samples that are already saved."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any

from qspec_llm import migration
from qspec_llm.api.draft_choice import NONE
from qspec_llm.api.loading import load_model, model_identity, open_model
from qspec_llm.backends import Backend
from qspec_llm.core import arithmetic
from qspec_llm.core.assets import ModelAssets
from qspec_llm.core.errors import InputError
from qspec_llm.core.model_ref import ModelRef
from qspec_llm.core.options import EngineOptions
from qspec_llm.evaluate.adapter import QSpecLM
from qspec_llm.evaluate.catalog import KL, UNQUANTIZED
from qspec_llm.evaluate.divergence import WINDOW, Predictor, cut_windows, mean_divergence
from qspec_llm.evaluate.harness_task import HarnessTask
from qspec_llm.evaluate.report import DRAFTED, KL_METRIC, TaskResult, summarize
from qspec_llm.evaluate.samples import Sample, open_samples, sample_key

SCORED_TOGETHER = 16
"""This many samples fill the passes, and are few enough that a stop loses little."""
Progress = Callable[[str, int, int], None]
"""It takes what is running, how many of its samples are done, and of how many."""
Computed = Iterator[tuple[int, dict[str, Any]]]
"""It yields each sample's index, and the fields of `Sample` that come from running it."""
Column = dict[str, list[Sample]]
"""It maps the name of each task to its samples."""


@dataclass(frozen=True)
class Evaluation:
    model: str
    options: EngineOptions
    """These are the QSpec column's, whose precision is the baseline. The others have no drafts."""
    precisions: list[str]
    folder: Path
    progress: Progress
    source: ModelRef | None = None
    """The unquantized column runs this, if `model` is quantized already."""

    def run(self, tasks: list[HarnessTask]) -> list[TaskResult]:
        found = {name: self._column(name, tasks) for name in self.precisions}
        baseline = self.options.precision
        if self._drafts:
            # Scoring given text makes no drafts: there QSpec is the verifier's pass itself.
            generating = [task for task in tasks if task.spec.generates]
            drafted = self._column(DRAFTED, generating)
            found[baseline] |= self._renewed(baseline, generating, found[baseline], drafted)
            drafted |= self._renewed(DRAFTED, generating, drafted, found[baseline])
            found[DRAFTED] = found[baseline] | drafted
        columns = {task.name: {name: found[name][task.name] for name in found} for task in tasks}
        return [r for task in tasks for r in _results(task, columns[task.name], baseline)]

    def divergence(self, text: str, limit: int | None) -> TaskResult:
        """The unquantized model runs beside each precision: its logits are too many to keep."""
        source = self._assets(UNQUANTIZED)
        reference = Predictor(source, self._options(UNQUANTIZED))
        assert source.text is not None
        size = min(WINDOW, self.options.max_model_len or reference.backend.program.max_positions)
        if not (windows := cut_windows(text, source.text, size)[:limit]):
            raise InputError(f"{KL} needs a text of at least {size} tokens")

        def column(precision: str) -> list[Sample]:
            if precision == UNQUANTIZED:
                return [Sample(index, "", 0.0, []) for index in range(len(windows))]
            model = Predictor(self._assets(precision), self._options(precision))
            compute = partial(_diverge, reference, model, windows)
            return self._samples(KL, precision, model.backend, windows, compute)

        found = {name: column(name) for name in self.precisions}
        found |= {DRAFTED: found[self.options.precision]} if self._drafts else {}
        return summarize(KL, KL_METRIC, fmean, found, self.options.precision)

    @property
    def _drafts(self) -> bool:
        """Tells whether there is a QSpec column."""
        return self.options.precision in self.precisions and self.options.draft != "off"

    def _ref(self, column: str) -> ModelRef:
        source = self.source if column == UNQUANTIZED else None
        return source or self.options.model_ref(self.model)

    def _assets(self, column: str) -> ModelAssets:
        return (open_model if column == UNQUANTIZED else load_model)(self._ref(column))

    def _options(self, column: str) -> EngineOptions:
        if column == DRAFTED:
            return self.options
        plain = replace(self.options, draft="off", draft_model=None, spec_tokens=None)
        if column == UNQUANTIZED:
            plain = replace(plain, revision=self._ref(column).revision, lora=self._ref(column).lora)
            return replace(plain, precision="w4a16", kv_cache_dtype="auto")
        return replace(plain, precision=column)

    def _renewed(self, column: str, tasks: list[HarnessTask], own: Column, other: Column) -> Column:
        """Computes again the answers whose arithmetic is neither today's nor the other column's.

        Their differences would otherwise be put down to the drafts.
        """
        stale = {
            task.name: {
                index
                for index, sample in enumerate(own[task.name])
                if sample.arithmetic not in (arithmetic.VERSION, other[task.name][index].arithmetic)
            }
            for task in tasks
        }
        return self._column(column, [task for task in tasks if stale[task.name]], stale)

    def _column(
        self, column: str, tasks: list[HarnessTask], stale: Mapping[str, set[int]] | None = None
    ) -> Column:
        if not tasks:
            return {}
        keywords = asdict(self._options(column))
        keywords["draft_model"] = keywords["draft_model"] or NONE  # Any drafter is named by now.
        keywords |= {"precision": column} if column == UNQUANTIZED else {}
        model, found = QSpecLM(self._ref(column).name, **keywords), {}
        for task in tasks:
            inputs = [[s[0].doc_id, s[0].doc, [r.args for r in s]] for s in task.samples]
            run = partial(_answer if task.spec.generates else _score, model, task)
            backend, again = model.engine.backend, stale[task.name] if stale else ()
            found[task.name] = self._samples(task.name, column, backend, inputs, run, again)
        return found

    def _samples(
        self,
        task: str,
        column: str,
        backend: Backend,
        inputs: list[Any],
        compute: Callable[[list[int]], Computed],
        stale: Collection[int] = (),
    ) -> list[Sample]:
        """Gives a sample for each input. `compute` gets the indices of those unsaved or stale."""
        options, assets = self._options(column), self._assets(column)
        settings = {
            "model": assets.identity(),
            "quantizer": quantizer_of(assets),
            "precision": column if column == UNQUANTIZED else options.precision,
            # The kernels decide the bits. The thread count, which follows their name, does not.
            "kernels": backend.name.split(",")[0],
            # The drafts decide the acceptance rate that a sample records.
            "draft": options.draft,
            "draft_model": options.draft_model and model_identity(options.draft_model),
            "spec_tokens": options.spec_tokens,
            "max_model_len": options.max_model_len,
            "kv_cache_dtype": options.kv_cache_dtype,
            "harness": version("lm_eval"),
        }
        keys, label = [sample_key(settings, each) for each in inputs], f"{task} at {column}"
        label += " again, since the arithmetic has changed" if stale else ""
        released = settings | {"arithmetic": migration.RELEASED_ARITHMETIC}
        current = settings | {"arithmetic": arithmetic.VERSION}
        with open_samples(self.folder / f"{task}.{column}.jsonl") as file:
            earlier = migration.released_samples(
                file.records, assets.name, options, assets, settings
            )
            for index, key in enumerate(keys):
                if key not in file.samples and (fields := earlier(inputs[index])):
                    file.add(Sample(index, key, settings=released, **fields))
            missing = [i for i, key in enumerate(keys) if key not in file.samples or i in stale]
            self.progress(label, done := len(keys) - len(missing), len(keys))
            for index, fields in compute(missing):
                file.add(Sample(index, keys[index], settings=current, **fields))
                self.progress(label, done := done + 1, len(keys))
            return [file.samples[key] for key in keys]


def _results(
    task: HarnessTask, columns: dict[str, list[Sample]], baseline: str
) -> Iterator[TaskResult]:
    metric = task.spec.metric
    yield summarize(task.name, metric, task.total, columns, baseline)
    if flexible := task.spec.flexible_filter:
        rescored = {
            column: [
                Sample(s.index, s.key, task.score(s.index, s.responses, flexible), s.responses)
                for s in samples
            ]
            for column, samples in columns.items()
        }
        yield summarize(f"{task.name}_flexible", metric, task.total, rescored, baseline)


def quantizer_of(model: ModelAssets) -> str | None:
    """Names the method with the flags that change it, or the format of an imported model."""
    if (record := model.quantization) is None:
        return None
    flags = [f"--group-size {record['group_size']}"] if "group_size" in record else []
    return " ".join([record["method"], *flags, *["--gptq"] * bool(record.get("gptq"))])


def _answer(model: QSpecLM, task: HarnessTask, indices: list[int]) -> Computed:
    for place, answer in model.answers([task.samples[index][0] for index in indices]):
        index, responses = indices[place], [answer.text]
        counts = {name: getattr(answer, name) for name in ("token_ids", "drafted", "accepted")}
        yield index, {"score": task.score(index, responses), "responses": responses, **counts}


def _score(model: QSpecLM, task: HarnessTask, indices: list[int]) -> Computed:
    for first in range(0, len(indices), SCORED_TOGETHER):
        group = indices[first : first + SCORED_TOGETHER]
        requests = [request for index in group for request in task.samples[index]]
        found = iter(getattr(model, requests[0].request_type)(requests, disable_tqdm=True))
        for index in group:
            responses = [next(found) for _ in task.samples[index]]
            yield index, {"score": task.score(index, responses), "responses": responses}


def _diverge(
    reference: Predictor, model: Predictor, windows: list[list[int]], indices: list[int]
) -> Computed:
    for index in indices:
        both = (each.log_probabilities(windows[index]) for each in (reference, model))
        yield index, {"score": mean_divergence(*both), "responses": []}
