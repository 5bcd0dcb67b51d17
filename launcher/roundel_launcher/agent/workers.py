"""The workers of this host: which of their processes get a signal, and whether they are busy."""

import contextlib
import math
import os
from collections.abc import Container, Iterable
from dataclasses import dataclass

import psutil

from roundel_launcher.agent.processes import Child, ancestors, descendants

SAMPLE_SECONDS = 0.5


@dataclass
class Worker:
    number: int
    child: Child
    # The process that called `init`, once it has. It is not `child` if a script started it.
    runtime_pid: int | None = None
    exit_code: int | None = None
    # Whether it was still running when MPI ended the job.
    is_aborted: bool = False
    # Whether its exit has been reported.
    has_ended: bool = False
    is_stopped: bool = False

    def runtime_state(self) -> str | None:
        """psutil's status of the process that called `init`, or None if there is none by now."""
        if self.runtime_pid and self.child.subreaper_pid in ancestors(self.runtime_pid):
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(self.runtime_pid)
                status = process.status()
                # A process whose main thread has ended shows as a zombie while others still run.
                return status if status != "zombie" or process.num_threads() > 1 else None
        return None


def signal_trees(workers: Iterable[Worker], number: int) -> None:
    """Signal the workers and all that they started."""
    # Rank 0 is the most likely to save, so it gets the signal before a peer's exit can fail it.
    in_order = sorted(workers, key=lambda worker: worker.number)
    for process in descendants([worker.child.subreaper_pid for worker in in_order]):
        _signal(process.pid, number)


def signal_runtimes(workers: Iterable[Worker], number: int) -> None:
    """Spare a worker's data loaders and wrapper script, which it needs to finish its step."""
    uninitialized = []
    for worker in workers:
        if worker.runtime_pid and worker.runtime_state():
            _signal(worker.runtime_pid, number)
        else:
            uninitialized.append(worker)
    signal_trees(uninitialized, number)


def _signal(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


class ActivityMonitor:
    """Tells workers that may be writing a checkpoint from workers that are idle."""

    def __init__(self) -> None:
        self._counters: set[object] | None = None
        self._sampled_at = -math.inf

    def is_busy(self, workers: Iterable[Worker], in_init: Container[int], now: float) -> bool:
        """Whether any of their processes is new, waits for a disk, or has used the CPU or done I/O.

        The processes `in_init` are left out: they only seem busy, because MPI_Init polls.
        """
        if now < self._sampled_at + SAMPLE_SECONDS:
            return False
        self._sampled_at = now
        counters: set[object] = set()
        is_waiting_for_disk = False
        for process in descendants([worker.child.subreaper_pid for worker in workers]):
            if process.pid not in in_init:
                with contextlib.suppress(psutil.Error), process.oneshot():
                    is_waiting_for_disk |= process.status() == psutil.STATUS_DISK_SLEEP
                    counters.add((process.pid, process.cpu_times()[:4], _bytes_moved(process)))
        before, self._counters = self._counters, counters
        return is_waiting_for_disk or (before is not None and not counters <= before)


def _bytes_moved(process: psutil.Process) -> int:
    # Some kernels keep no such counts, and then psutil lacks the method or fails in it.
    with contextlib.suppress(psutil.Error, AttributeError, OSError, ValueError, RuntimeError):
        counts = process.io_counters()
        return counts.read_chars + counts.write_chars
    return 0
