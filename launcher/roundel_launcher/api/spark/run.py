"""Runs a fixed or an elastic job in Spark tasks."""

import json
import pickle
import re
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pyspark import SparkContext

from roundel._limits import MAX_RANKS
from roundel.spark.task import TASKS_VARIABLE
from roundel_launcher.api import caller
from roundel_launcher.api.cluster_job import ClusterJob, Elasticity
from roundel_launcher.api.messages import Call
from roundel_launcher.api.spark.data import batches_of
from roundel_launcher.api.spark.shared_variables import PickledCall
from roundel_launcher.api.spark.tasks import SparkTasks
from roundel_launcher.backends.cluster import OWN_PYTHON
from roundel_launcher.backends.spark.server import SparkHost, Task

POLL_SECONDS = 0.25


def active_context() -> Any:
    if SparkContext._active_spark_context is None:
        raise RuntimeError(
            "there is no active SparkContext; create a SparkSession first. Spark Connect has none"
        )
    return SparkContext._active_spark_context


def default_size() -> int:
    """Spark's default parallelism counts cores, but a task may need several, or a GPU."""
    context = active_context()
    parallelism: int = context.defaultParallelism
    if context.getConf().contains("spark.default.parallelism"):
        return parallelism
    return min(parallelism, _slots(context) or parallelism)


def _slots(context: Any) -> int:
    """How many tasks the present executors can run at once. Spark has no public call for this."""
    scala = context._jsc.sc()
    return int(scala.maxNumConcurrentTasks(scala.resourceProfileManager().defaultResourceProfile()))


def _check_local_slots(context: Any, size: int) -> None:
    """A local master never gains slots, so waiting for more would be in vain."""
    if re.fullmatch(r"local(\[.*\])?", context.master) and size > (slots := _slots(context)):
        raise ValueError(
            f"the job needs {size} tasks at the same time, but the master {context.master} runs "
            f"only {slots}; pass num_proc={slots}, or give the master more threads"
        )


@dataclass(frozen=True)
class SparkJob:
    call: Call
    variables: Mapping[str, str]
    parser: caller.OutputParser
    start_timeout: float
    flags: Sequence[str]
    python: str | None = None

    def run(self, size: int | None, frame: Any) -> list[Any]:
        context, call = active_context(), PickledCall(self.call)
        if frame is None:
            rdd, schema = context.parallelize([], size or default_size()), b""
        else:
            rdd, schema = batches_of(frame, size)
        if (size := rdd.getNumPartitions()) > MAX_RANKS:
            raise ValueError(f"{size} ranks are more than a job can have; set num_proc")
        _check_local_slots(context, size)
        with SparkTasks(rdd, schema, self.variables) as spark:
            tasks = spark.wait_for(size, self.start_timeout)
            by_container: dict[str, list[Task]] = {}
            for task in tasks:
                by_container.setdefault(task.facts.container, []).append(task)
            slots: dict[Any, int] = {}
            for own in by_container.values():
                host = SparkHost(own[0].facts.hostname, {each.name for each in slots}, own)
                host.variables[TASKS_VARIABLE] = _describe(own, tasks)
                slots[host] = len(own)
            job = self._cluster_job()
            job.list_hosts(slots)
            status = job.run(self._program(), size, None, _payload(call), self.flags)
            self._note_failure(spark)
        return call.finish(caller.results(status, size, self.parser, has_summary=True))

    def run_elastic(self, size: int, elasticity: Elasticity) -> list[Any]:
        rdd, call = active_context().parallelize([], elasticity.max_ranks), PickledCall(self.call)
        _check_local_slots(rdd.context, size)
        job, is_over = self._cluster_job(), threading.Event()
        with SparkTasks(rdd, b"", self.variables) as spark:
            spark.wait_for(size, self.start_timeout)
            threading.Thread(target=_track_tasks, args=[spark, job, is_over], daemon=True).start()
            try:
                status = job.run(self._program(), size, elasticity, _payload(call), self.flags)
            finally:
                is_over.set()
            self._note_failure(spark)
        return call.finish(caller.elastic_results(status, self.parser))

    def _note_failure(self, spark: SparkTasks) -> None:
        """The launcher sees only that tasks end. Spark may know why."""
        if spark.error:
            self.parser.notices.append(f"roundel: {spark.failure()}")

    def _program(self) -> list[str]:
        return [self.python or OWN_PYTHON, "-m", "roundel_launcher.api.worker"]

    def _cluster_job(self) -> ClusterJob:
        cpus = float(active_context().getConf().get("spark.task.cpus", "1"))
        return ClusterJob(self.parser, self.variables, cpus)


def _payload(call: PickledCall) -> bytes:
    """The module search path is empty, since the ranks use that of their tasks."""
    return pickle.dumps(([], call.data))


def _track_tasks(spark: SparkTasks, job: ClusterJob, is_over: threading.Event) -> None:
    """Each task is a host, so that the loss of one leaves its neighbours' state alone."""
    hosts: dict[Task, SparkHost] = {}
    while not is_over.is_set() and not spark.error:
        tasks = [task for task in spark.server.tasks() if task.ready]
        for task in tasks:
            if task not in hosts:
                name = f"{task.facts.hostname}-task{task.facts.attempt}"
                hosts[task] = SparkHost(name, (), [task])
                hosts[task].variables[TASKS_VARIABLE] = _describe([task], [task])
        job.list_hosts({hosts[task]: 1 for task in tasks})
        is_over.wait(POLL_SECONDS)
    job.interrupt()


def _describe(own: Sequence[Task], everyone: Sequence[Task]) -> str:
    """What `roundel.spark.task` reads."""
    rows = [task.ready.rows for task in everyone if task.ready]
    tasks = [
        {"gpus": task.facts.gpus, "partition": task.facts.partition, **vars(task.ready)}
        for task in own
    ]
    return json.dumps({"tasks": tasks, "total_rows": sum(rows), "max_rows": max(rows)})
