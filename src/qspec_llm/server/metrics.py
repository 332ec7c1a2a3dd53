"""Keeps Prometheus metrics, under vLLM's names."""

import collections
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from qspec_llm.core.results import Stats

PREFIX = "qspec:"
SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]
TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]
GAUGES = (
    ("num_requests_running", "running", "Sequences in the batch."),
    ("num_requests_waiting", "waiting", "Sequences in the queue."),
    ("kv_cache_usage_perc", "kv_tokens_in_use", "Pages in use, from 0 to 1."),
)
TOTALS = (
    ("prompt_tokens", "prompt_tokens", "Prompt tokens, cached or not."),
    ("generation_tokens", "generated_tokens", "Tokens generated."),
    ("num_preemptions", "preemptions", "Sequences that were preempted."),
    ("spec_decode_num_drafts", "drafted_verifications", "Runs of drafts verified."),
    ("spec_decode_num_draft_tokens", "drafted", "Tokens drafted."),
    ("spec_decode_num_accepted_tokens", "accepted", "Draft tokens that were accepted."),
)


def single(
    kind: type[GaugeMetricFamily | CounterMetricFamily],
    name: str,
    meaning: str,
    model: str,
    value: float,
) -> Metric:
    family = kind(PREFIX + name, meaning, labels=["model_name"])
    family.add_metric([model], value)
    return family


class Metrics(Collector):
    """The metrics of one process. A model's counters go on from where they were at its unload."""

    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self._engines: dict[ModelMetrics, None] = {}
        self._past = defaultdict[str, collections.Counter[str]](collections.Counter)
        self._lock = threading.Lock()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        self.first_token = self._histogram(
            "time_to_first_token_seconds", "From acceptance to a choice's first token.", SECONDS
        )
        self.between_tokens = self._histogram(
            "inter_token_latency_seconds", "Between the rounds that extend a choice.", SECONDS
        )
        self.latency = self._histogram(
            "e2e_request_latency_seconds", "From acceptance to a choice's end.", SECONDS
        )
        self.prompt_length = self._histogram(
            "request_prompt_tokens", "The length of a finished choice's prompt.", TOKENS
        )
        self.answer_length = self._histogram(
            "request_generation_tokens", "The length of a finished choice.", TOKENS
        )
        self.cache_queries = self._counter(
            "prefix_cache_queries", "Prompt tokens looked up in the prefix cache."
        )
        self.cache_hits = self._counter(
            "prefix_cache_hits", "Prompt tokens found in the prefix cache."
        )
        self.ended = self._counter("request_success", "Choices that ended.", "finished_reason")

    def watch(self, model: str, stats: Callable[[], Stats], kv_cache_tokens: int) -> "ModelMetrics":
        engine = ModelMetrics(self, model, stats, kv_cache_tokens)
        with self._lock:
            self._engines[engine] = None
        return engine

    def retire(self, engine: "ModelMetrics") -> None:
        """Keeps the totals of an engine that is about to be closed."""
        with self._lock:
            if engine in self._engines:
                del self._engines[engine]
                values = engine.values()
                self._past[engine.model].update({name: values[name] for name, _, _ in TOTALS})

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """What the engines count themselves is read when it is asked for."""
        with self._lock:
            models = {model: past.copy() for model, past in self._past.items()}
            for engine in self._engines:
                models.setdefault(engine.model, collections.Counter()).update(engine.values())
        for kind, listed in ((GaugeMetricFamily, GAUGES), (CounterMetricFamily, TOTALS)):
            for name, _, meaning in listed:
                family = kind(PREFIX + name, meaning, labels=["model_name"])
                for model, values in models.items():
                    family.add_metric([model], values[name])
                yield family

    def _histogram(self, name: str, meaning: str, buckets: list[float] | list[int]) -> Histogram:
        return Histogram(
            PREFIX + name, meaning, ["model_name"], registry=self._registry, buckets=buckets
        )

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(PREFIX + name, meaning, ["model_name", *labels], registry=self._registry)


class ModelMetrics:
    """The metrics of one engine, which have its model's name as their label."""

    def __init__(
        self, metrics: Metrics, model: str, stats: Callable[[], Stats], kv_cache_tokens: int
    ) -> None:
        self.model, self._stats, self._kv_cache_tokens = model, stats, kv_cache_tokens
        self.first_token = metrics.first_token.labels(model)
        self.between_tokens = metrics.between_tokens.labels(model)
        self.latency = metrics.latency.labels(model)
        self.prompt_length = metrics.prompt_length.labels(model)
        self.answer_length = metrics.answer_length.labels(model)
        self.cache_queries = metrics.cache_queries.labels(model)
        self.cache_hits = metrics.cache_hits.labels(model)
        reasons = ("stop", "length", "abort", "error")
        self.ended = {reason: metrics.ended.labels(model, reason) for reason in reasons}

    def values(self) -> dict[str, Any]:
        stats = self._stats()
        values: dict[str, Any] = {name: stats[key] for name, key, _ in (*GAUGES, *TOTALS)}
        values["kv_cache_usage_perc"] /= self._kv_cache_tokens
        return values
