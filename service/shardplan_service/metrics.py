"""Prometheus metrics. Those of jobs come from the store, so workers need no port of their own."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from shardplan_workers.store.job_model import BATCH_QUEUE, PLAN_QUEUE
from shardplan_workers.store.job_store import Store
from shardplan_workers.store.records import StoreUnavailableError

_METHODS = ("GET", "POST", "PUT", "DELETE")
_COUNTS = {
    "jobs": ("Jobs that have ended", ["kind", "state"]),
    "runs": ("Times that a worker started some work", ["kind"]),
    "crashes": ("Attempts that ended with a dead process or worker", ["kind"]),
}


class Metrics(Collector):
    def __init__(self, store: Store) -> None:
        self.store, self.registry = store, CollectorRegistry()
        self._requests = Counter(
            "shardplan_requests", "Replies", ["method", "route", "status"], registry=self.registry
        )
        self._seconds = Histogram(
            "shardplan_request_seconds", "Time to reply", ["method", "route"], registry=self.registry
        )
        self.lookups = Counter(
            "shardplan_cache_lookups", "Requests for a plan", ["result"], registry=self.registry
        )
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def observe(self, method: str, route: str | None, status: int, seconds: float) -> None:
        """No label takes a caller's text, so the number of series is bounded."""
        labels = (method if method in _METHODS else "other", route or "none")
        self._requests.labels(*labels, status).inc()
        self._seconds.labels(*labels).observe(seconds)

    def collect(self) -> Iterator[Metric]:
        try:
            found = list(self._of_store())
        except StoreUnavailableError:
            found = []
        yield GaugeMetricFamily("shardplan_store_up", "Whether the store answers", bool(found))
        yield from found

    def _of_store(self) -> Iterator[Metric]:
        records, workers = self.store.records, self.store.workers()
        yield GaugeMetricFamily("shardplan_workers", "Live workers", len(workers))
        gpus = sum(len(card.gpus) for card in workers)
        yield GaugeMetricFamily("shardplan_worker_gpus", "Their GPUs", gpus)
        yield GaugeMetricFamily("shardplan_running", "Work in progress", records.size("running"))
        queued = GaugeMetricFamily("shardplan_queued", "Work that waits for a worker", labels=["queue"])
        for queue in sorted({PLAN_QUEUE, BATCH_QUEUE, *records.members("queues")}):
            queued.add_metric([queue], records.size(f"queued:{queue}"))
        yield queued
        families = {
            name: CounterMetricFamily(f"shardplan_{name}", text, labels=labels)
            for name, (text, labels) in _COUNTS.items()
        }
        for key, count in sorted(records.counts().items()):
            name, *labels = key.split(":")
            if name in families:
                families[name].add_metric(labels, count)
        yield from families.values()
