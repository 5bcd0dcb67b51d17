"""Turns the ranks' counters into Prometheus metrics. Each scrape asks the ranks anew."""

import collections
import threading
import time
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import NamedTuple

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from roundel_launcher.commands.live import client
from roundel_launcher.commands.live.client import Json
from roundel_launcher.commands.live.wording import seconds_since

# However often the endpoint is read, the ranks are asked at most once in this many seconds.
_MAX_AGE = 1.0


class RankMetric(NamedTuple):
    family: type[CounterMetricFamily | GaugeMetricFamily]
    name: str
    read: Callable[[Json], float]
    help: str


def _oldest_operation_seconds(rank: Json) -> float:
    return max((seconds_since(rank, each["submitted"]) for each in rank["operations"]), default=0)


def _counter(name: str, key: str, text: str) -> RankMetric:
    return RankMetric(CounterMetricFamily, name, itemgetter(key), text)


def _gauge(name: str, read: Callable[[Json], float], text: str) -> RankMetric:
    return RankMetric(GaugeMetricFamily, name, read, text)


RANK_METRICS = [
    _counter("steps", "steps", "Training steps."),
    _counter("operations", "finished", "Operations that have ended, with or without an error."),
    _counter("failed_operations", "failures", "Operations that have ended with an error."),
    _counter("input_bytes", "bytes", "The size of the inputs of the operations that succeeded."),
    _counter("peer_wait_seconds", "peer_wait_seconds", "Time spent waiting for other ranks."),
    _counter("transfer_seconds", "transfer_seconds", "Time in transfers, or their GPU launches."),
    _counter("blocked_seconds", "blocked_seconds", "Time in blocking calls that have returned."),
    _gauge("open_operations", itemgetter("in_flight"), "Operations in flight."),
    _gauge("oldest_operation_seconds", _oldest_operation_seconds, "Age of the oldest operation."),
    _gauge("straggler", itemgetter("is_straggler"), "1 if the other ranks wait for this one."),
]
_RANK_LABELS = ["job_id", "rank", "host"]


class JobCollector(Collector):
    def __init__(self, wanted: str | None) -> None:
        self._wanted = wanted
        self._lock = threading.Lock()
        self._jobs: list[Json] = []
        self._asked = -_MAX_AGE

    def collect(self) -> Iterator[Metric]:
        with self._lock:
            if time.monotonic() - self._asked >= _MAX_AGE:
                self._jobs, self._asked = client.query_counters(self._wanted), time.monotonic()
            jobs = _by_label(self._jobs)
        yield from _job_metrics(jobs)
        yield from _rank_metrics(jobs)


def _by_label(jobs: list[Json]) -> dict[str, Json]:
    """An elastic job keeps one label through its generations, so that its series go on."""
    launches = [client.launch_id(job["job"]) for job in jobs]
    counts = collections.Counter(launches)
    return {
        launch if counts[launch] == 1 else job["job"]: job
        for launch, job in zip(launches, jobs, strict=True)
    }


def _job_metrics(jobs: dict[str, Json]) -> Iterator[Metric]:
    size = GaugeMetricFamily("roundel_ranks", "The number of ranks.", labels=["job_id"])
    generation = GaugeMetricFamily(
        "roundel_generation", "How often an elastic job has changed its ranks.", labels=["job_id"]
    )
    for label, job in jobs.items():
        if job["size"] is not None:
            size.add_metric([label], job["size"])
            generation.add_metric([label], max(job["generation"], 0))
    yield from (size, generation)


def _rank_metrics(jobs: dict[str, Json]) -> Iterator[Metric]:
    ranks = [
        ([label, str(rank["rank"]), rank["host"]], rank)
        for label, job in jobs.items()
        for rank in job["ranks"]
    ]
    up = GaugeMetricFamily("roundel_rank_up", "1 if the rank answered.", labels=_RANK_LABELS)
    for labels, rank in ranks:
        up.add_metric(labels, rank["answered"])
    yield up
    for metric in RANK_METRICS:
        family = metric.family(f"roundel_{metric.name}", metric.help, labels=_RANK_LABELS)
        for labels, rank in ranks:
            if rank["answered"]:
                family.add_metric(labels, metric.read(rank))
        yield family
