"""Answers prompts on Ray Data, for `qspec generate --input --replicas`."""

import logging
import os
import pickle
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import ray
import ray.data

from qspec_llm.api.loading import load_model
from qspec_llm.batch.answerer import AnswerOptions, Checked, EngineAnswerer
from qspec_llm.batch.inputs.prompts import PromptRecord
from qspec_llm.cluster import MAX_DEATHS, ClusterOptions, resources
from qspec_llm.cluster.model import SharedModel, how_identities_differ
from qspec_llm.cluster.runtime import connected, last_cause
from qspec_llm.core.errors import QSpecError
from qspec_llm.core.options import EngineOptions
from qspec_llm.core.results import RequestOutput, Stats

BATCHES_PER_BLOCK = 4
"""A block ends with a thin batch, so larger ones are faster, but are written later."""


@contextmanager
def on_replicas(
    model: str, options: EngineOptions, asked: AnswerOptions, cluster: ClusterOptions
) -> Iterator["ClusterAnswerer"]:
    replicas = cluster.replicas or 1
    # Or Ray logs a false alarm about restarts, as an error, for every pool of Ray Data's.
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
    with connected(cluster.ray_address):
        options = resources.share(options, replicas)
        resources.check_room(options, replicas)
        shared = SharedModel.of(model, load_model(options.model_ref(model)), options)
        yield ClusterAnswerer(shared, asked, replicas)


class ClusterAnswerer:
    """An `Answerer`. Rows hold pickles, since Arrow cannot hold every string that Python can."""

    def __init__(self, model: SharedModel, asked: AnswerOptions, replicas: int) -> None:
        self._model, self._asked, self._replicas = model, asked, replicas
        self._needs = resources.actor_options(model.options)
        self._identity = ""
        self._totals = Counter(dict.fromkeys(Stats.__annotations__, 0))

    def check(self, records: Iterable[PromptRecord], skip_errors: bool) -> Checked:
        # Its process ends with it, which frees the weights.
        task = ray.remote(max_calls=1, **self._needs)(_check)
        with _plain_errors():
            call = task.remote(self._model, self._asked, list(records), skip_errors)
            self._identity, checked = ray.get(call)
        return Checked(*checked)

    def answers(self, records: Sequence[PromptRecord]) -> Iterator[list[RequestOutput]]:
        for row in self._rows(records):
            identity, results = pickle.loads(row["data"])
            if identity != self._identity:
                cause = how_identities_differ(self._identity, identity)
                raise QSpecError(f"the replicas would not answer alike: {cause}")
            for result in results:
                (output,) = result.outputs
                self._totals.update(
                    prefilled_tokens=len(result.prompt_token_ids) - result.num_cached_tokens,
                    cached_tokens=result.num_cached_tokens,
                    generated_tokens=len(output.token_ids),
                    drafted=output.drafted,
                    accepted=output.accepted,
                )
            yield results

    def stats(self) -> Stats:
        return Stats(self._totals)

    def _rows(self, records: Sequence[PromptRecord]) -> Iterator[dict[str, Any]]:
        most = BATCHES_PER_BLOCK * self._model.options.max_num_seqs
        rounds = -(-len(records) // (most * self._replicas))
        size = -(-len(records) // (rounds * self._replicas))
        rows = [
            {"data": pickle.dumps(records[at : at + size])} for at in range(0, len(records), size)
        ]
        logging.getLogger("ray.data").handlers.clear()
        logging.getLogger("ray.data").addHandler(logging.NullHandler())
        context = ray.data.DataContext.get_current()
        context.execution_options.preserve_order = True
        context.enable_progress_bars = False
        pool = ray.data.ActorPoolStrategy(
            size=min(self._replicas, len(rows)), max_tasks_in_flight_per_actor=1
        )
        # Nothing else limits restarts in this version of Ray.
        warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")
        blocks = ray.data.from_items(rows, override_num_blocks=len(rows)).map(
            _Worker,
            compute=pool,
            fn_constructor_args=(self._model, self._asked),
            max_restarts=MAX_DEATHS - 1,
            max_task_retries=MAX_DEATHS - 1,
            **self._needs,
        )
        with _plain_errors():
            yield from blocks.iter_rows()


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except ray.exceptions.RayError as error:
        if isinstance(cause := getattr(error, "cause", None), QSpecError):
            raise cause from None
        raise QSpecError(f"a replica failed: {last_cause(error)}") from None


def _check(
    model: SharedModel, asked: AnswerOptions, records: Sequence[PromptRecord], skip_errors: bool
) -> tuple[str, Checked]:
    engine, identity = model.load()
    return identity, EngineAnswerer(engine, asked).check(records, skip_errors)


class _Worker:
    def __init__(self, model: SharedModel, asked: AnswerOptions) -> None:
        engine, self._identity = model.load()
        self._answerer, self._disk = EngineAnswerer(engine, asked), engine.disk

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        rounds = self._answerer.answers(pickle.loads(row["data"]))
        results = [result for done in rounds for result in done]
        if self._disk:  # Ray kills the process after its last block.
            self._disk.flush()
        return {"data": pickle.dumps((self._identity, results))}
