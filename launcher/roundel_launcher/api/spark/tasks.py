"""The Spark job whose tasks hold the ranks' slots."""

import re
import secrets
import time
from collections.abc import Mapping
from typing import Any

from pyspark import InheritableThread

from roundel_launcher.agent import probe
from roundel_launcher.backends.spark.server import Task, TaskServer
from roundel_launcher.backends.spark.task import TaskFunction
from roundel_launcher.backends.tls import new_credentials
from roundel_launcher.common.interfaces import LOOPBACK
from roundel_launcher.common.text import counted, log

POLL_SECONDS = 0.05
# Asking Spark about its stages costs more than looking at the tasks.
STAGE_POLL_SECONDS = 0.5
LOG_DELAY = 20.0
# How long dismissed tasks have to return before they are cancelled.
RETURN_TIMEOUT = 3.0
# How long Spark has to confirm the cancellation.
CANCEL_TIMEOUT = 30.0


class SparkTasks:
    """One task for each partition of `rdd`. Leaving the context ends the Spark job."""

    def __init__(self, rdd: Any, schema: bytes, variables: Mapping[str, str]) -> None:
        self._context = rdd.context
        # Why the Spark job has failed.
        self.error: Exception | None = None
        # A tag, unlike a job group, leaves the user's own group in place.
        self._tag = f"roundel-{secrets.token_hex(8)}"
        driver_credentials, task_credentials = new_credentials()
        settings = self._context.getConf()
        host = settings.get("spark.driver.host").strip("[]")
        bound = settings.get("spark.driver.bindAddress", host).strip("[]")
        if self._context.master.startswith("local"):
            host = bound = LOOPBACK
        ports = range(*probe.allowed_ports(variables.get("ROUNDEL_PORTS")))
        self.server = TaskServer(bound, ports, driver_credentials)
        function = TaskFunction((host, self.server.port), task_credentials, schema)
        self._thread = InheritableThread(target=lambda: self._run(rdd, function), daemon=True)

    def __enter__(self) -> "SparkTasks":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.server.dismiss_tasks()
            self._thread.join(RETURN_TIMEOUT)
            deadline = time.monotonic() + CANCEL_TIMEOUT
            # Repeat it, since cancelling has no effect before the job is submitted.
            while self._thread.is_alive() and time.monotonic() < deadline:
                self._context.cancelJobsWithTag(self._tag)
                self._thread.join(0.5)
        finally:
            self.server.close()

    def wait_for(self, count: int, timeout: float) -> list[Task]:
        """Wait until the tasks of `count` partitions are ready, and return all that are.

        Only the wait for slots counts towards `timeout`, not computing or reading the rows.
        """
        since, has_logged = time.monotonic(), False
        while True:
            if self.error:
                raise self.failure() from self.error
            tasks = {task.facts.partition: task for task in self.server.tasks()}
            if len(ready := [task for _, task in sorted(tasks.items()) if task.ready]) >= count:
                return ready
            lack = f"{counted(count, 'task')} at the same time, and Spark runs {len(tasks)}"
            waited = time.monotonic() - since
            is_long_wait = waited > STAGE_POLL_SECONDS
            if len(tasks) >= count or (is_long_wait and self._runs_earlier_stage()):
                since = time.monotonic()
            elif waited > timeout:
                raise TimeoutError(
                    f"the job needs {lack} after {timeout:g} s (start_timeout); "
                    "pass a smaller num_proc, add executors, or end the other jobs that use them"
                )
            elif waited > LOG_DELAY and not has_logged:
                has_logged = True
                log(f"waiting up to {timeout:g} s for slots, since the job needs {lack}")
            time.sleep(STAGE_POLL_SECONDS if is_long_wait else POLL_SECONDS)

    def failure(self) -> RuntimeError:
        """Spark's error without the Java stack trace."""
        text = re.split(r"\n\s+at [\w.$]+\(", str(self.error))[0].strip()
        return RuntimeError(f"the Spark job has failed: {text}")

    def _runs_earlier_stage(self) -> bool:
        """Whether Spark is still computing the DataFrame, as before a shuffle."""
        tracker = self._context.statusTracker()
        # PySpark's own tracker cannot look up a tag.
        for job_id in self._context._jsc.sc().statusTracker().getJobIdsForTag(self._tag):
            job = tracker.getJobInfo(job_id)
            earlier = map(tracker.getStageInfo, sorted(job.stageIds)[:-1] if job else ())
            if any(stage and stage.numActiveTasks for stage in earlier):
                return True
        return False

    def _run(self, rdd: Any, function: TaskFunction) -> None:
        try:
            self._context.addJobTag(self._tag)
            rdd.foreachPartition(function)
        except Exception as error:
            self.error = error
