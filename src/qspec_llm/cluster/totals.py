"""The metrics of all replicas as those of one server."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from qspec_llm.server.metrics import PREFIX, single

AVERAGED = (f"{PREFIX}kv_cache_usage_perc",)
LEFT_OUT = ("_created", "process_start_time_seconds", "process_max_fds")
"""The ends of names whose sum means nothing."""
REMEMBERED_REPLICAS = 1024

Key = tuple[str, tuple[tuple[str, str], ...]]


class Totals(Collector):
    """Counters keep what a replica had counted when last asked, so they never fall when it dies."""

    def __init__(self, model: str) -> None:
        self.failovers = 0
        self._model, self._replicas = model, 0
        self._families: dict[str, tuple[Metric, defaultdict[Key, float]]] = {}
        self._last: dict[str, dict[Key, float]] = {}

    def render(self, reports: Mapping[str, bytes]) -> bytes:
        """`reports` are by the name of each replica that is running."""
        self._replicas = len(reports)
        for family, sums in self._families.values():
            if family.type == "gauge":
                sums.update(dict.fromkeys(sums, 0))
        for replica, report in reports.items():
            last = self._last[replica] = self._last.pop(replica, {})
            for family in text_string_to_metric_families(report.decode()):
                if not family.name.endswith(LEFT_OUT):
                    self._add(family, last, len(reports))
        while len(self._last) > max(REMEMBERED_REPLICAS, len(reports)):
            del self._last[next(iter(self._last))]
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        for kind, name, value, meaning in (
            (GaugeMetricFamily, "num_replicas", self._replicas, "Replicas running."),
            (CounterMetricFamily, "num_failovers", self.failovers, "Requests that moved."),
        ):
            yield single(kind, name, meaning, self._model, value)
        for family, sums in self._families.values():
            total = Metric(family.name, family.documentation, family.type)
            for (sample, labels), amount in sums.items():
                total.add_sample(sample, dict(labels), amount)
            yield total

    def _add(self, family: Metric, last: dict[Key, float], replicas: int) -> None:
        _, sums = self._families.setdefault(family.name, (family, defaultdict(float)))
        for sample in family.samples:
            key = (sample.name, tuple(sample.labels.items()))
            if family.type == "gauge":
                sums[key] += sample.value / (replicas if family.name in AVERAGED else 1)
            else:
                gain = max(sample.value - last.get(key, 0), 0)  # Scrapes can overtake each other.
                sums[key] += gain
                last[key] = last.get(key, 0) + gain
