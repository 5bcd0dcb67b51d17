"""A launch without MPI: the ranks are this process's children, and meet at a local socket."""

import contextlib
import ctypes
import os
import queue
import secrets
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import IO

from roundel_launcher.job import Job

# After a failure, the other ranks first get a moment to report it themselves.
SECONDS_BEFORE_SIGTERM = 3.0
SECONDS_BEFORE_SIGKILL = 3.0
PR_SET_PDEATHSIG = 1

Process = subprocess.Popen[bytes]


def launch(job: Job) -> int:
    """Run the job, and return the exit status of the first rank that failed."""
    events: queue.SimpleQueue[tuple[int | None, int]] = queue.SimpleQueue()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: events.put((None, received)))
    meeting = {
        "ROUNDEL_SIZE": str(job.ranks),
        "ROUNDEL_RENDEZVOUS": secrets.token_hex(16),
        "ROUNDEL_SECRET": secrets.token_hex(16),
    }
    ranks = [
        _start(job, meeting | {"ROUNDEL_RANK": str(rank)}, rank == 0) for rank in range(job.ranks)
    ]
    relays = []
    for rank, process in enumerate(ranks):
        _in_thread(lambda r=rank, p=process: events.put((r, p.wait())))
        relays.append(_in_thread(_relay, process.stdout, sys.stdout.buffer, f"[{rank}]<stdout>:"))
        relays.append(_in_thread(_relay, process.stderr, sys.stderr.buffer, f"[{rank}]<stderr>:"))

    status = _supervise(ranks, events)
    for relay in relays:
        relay.join(SECONDS_BEFORE_SIGKILL)
    return status


def _start(job: Job, identity: dict[str, str], reads_input: bool) -> Process:
    prctl = ctypes.CDLL(None).prctl
    return subprocess.Popen(
        job.command,
        env=job.environment | identity,
        stdin=None if reads_input else subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,  # So that a rank's own children can be ended with it.
        preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGKILL),
    )


def _supervise(ranks: list[Process], events: queue.SimpleQueue[tuple[int | None, int]]) -> int:
    for _ in ranks:
        rank, code = events.get()
        if code != 0:
            break
    else:
        return 0
    if rank is None:
        _signal_all(ranks, code)
        status = 128 + code
    else:
        how = f"exited with status {code}" if code > 0 else f"got {signal.Signals(-code).name}"
        print(f"roundel: rank {rank} {how}; ending the job", file=sys.stderr, flush=True)
        _wait_for_all(ranks, SECONDS_BEFORE_SIGTERM)
        _signal_all(ranks, signal.SIGTERM)
        status = code if code > 0 else 128 - code
    _wait_for_all(ranks, SECONDS_BEFORE_SIGKILL)
    _signal_all(ranks, signal.SIGKILL)
    return status


def _signal_all(ranks: list[Process], number: int) -> None:
    for process in ranks:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, number)


def _wait_for_all(ranks: list[Process], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and any(process.returncode is None for process in ranks):
        time.sleep(0.02)


def _relay(source: IO[bytes], target: IO[bytes], tag: str) -> None:
    for line in source:
        with contextlib.suppress(BrokenPipeError):
            target.write(tag.encode() + line.removesuffix(b"\n") + b"\n")
            target.flush()


def _in_thread(function: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread
