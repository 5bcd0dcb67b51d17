"""Finds this user's jobs, and talks to each through the debug server of a rank on this host."""

import contextlib
import json
import os
import re
import select
import socket
import struct
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from roundel_launcher.common.errors import LaunchError

VERSION = 1
Json = dict[str, Any]
# Each job's ranks on this host, by the job's id.
LocalRanks = dict[str, list[int]]

# The ranks give up on each other's counters after 2 s.
_COUNTERS_TIMEOUT = 4.0
_LENGTH = struct.Struct("=I")
_CREDENTIALS = struct.Struct("=iII")
# Seconds to wait for one rank before also trying the next, since the first may be frozen.
_NEXT_RANK_DELAY = 0.2


def launch_id(job_id: str) -> str:
    """A launch's later runtimes, such as an elastic job's generations, have a suffix."""
    return job_id.partition("-")[0]


def find_jobs(wanted: str | None = None) -> LocalRanks:
    """All jobs, or those with that id, as the names of their ranks' sockets show them."""
    wanted = wanted and wanted.strip().lower()
    pattern = rb"@roundel\.status\.%d\.([0-9a-z-]+)\.(\d+)$" % os.geteuid()
    jobs = defaultdict(set)
    for name, rank in re.findall(pattern, Path("/proc/net/unix").read_bytes(), re.MULTILINE):
        jobs[name.decode()].add(int(rank))
    return {
        name: sorted(ranks)
        for name, ranks in sorted(jobs.items())
        if wanted in (None, name, launch_id(name))
    }


def no_such_job(wanted: str | None) -> LaunchError:
    which = "no job" if wanted is None else f"no job named {wanted!r}"
    found = find_jobs()
    others = f" (found: {', '.join(found)})" if found and not find_jobs(wanted) else ""
    return LaunchError(
        f"you have {which} on this host{others}; run this as the job's user, on a host and in a "
        "container that has one of its ranks"
    )


class Connection:
    """Length-prefixed messages to one rank, which replies in JSON."""

    def __init__(self, connected: socket.socket) -> None:
        self._socket, self._stream = connected, connected.makefile("rb")

    def close(self) -> None:
        self._stream.close()
        self._socket.close()

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: bytes) -> None:
        with contextlib.suppress(OSError):  # `receive` then finds that the rank is gone.
            self._socket.sendall(_LENGTH.pack(len(message)) + message)

    def receive(self, timeout: float) -> Json | None:
        """None if the rank has disconnected or the time is up. Either is final."""
        with contextlib.suppress(OSError, ValueError, struct.error):
            self._socket.settimeout(max(timeout, 1e-3))
            (length,) = _LENGTH.unpack(self._stream.read(_LENGTH.size))
            reply: Json = json.loads(self._stream.read(length))
            return reply
        return None


@contextlib.contextmanager
def connect(
    name: str, local_ranks: list[int], request: bytes, timeout: float
) -> Iterator[tuple[Json | None, Connection | None]]:
    """Send a request, and yield the job's description and the rank that was first to reply.

    There is no description if the job has ended or belongs to another user. There is no connection
    if no rank on this host replies, and the description then has only those ranks.
    """
    with contextlib.ExitStack() as stack:
        connections: list[Connection] = []
        ranks: list[Json] = []
        for rank in local_ranks:
            if (opened := _open(name, rank, timeout)) is None:
                continue
            connection, pid = opened
            stack.callback(connection.close)
            connection.send(request)
            connections.append(connection)
            ranks.append({"rank": rank, "host": socket.gethostname(), "pid": pid})
            if select.select(connections, [], [], _NEXT_RANK_DELAY)[0]:
                break
        if not connections:
            yield None, None
            return
        job: Json = {"job": name, "size": None, "command": _command_of(ranks[0]["pid"])}
        first = next(iter(select.select(connections, [], [], timeout)[0]), None)
        if header := first and first.receive(timeout):
            if header["version"] > VERSION:
                raise LaunchError(f"job {name} runs a newer Roundel; use that one's command")
            ranks = header["ranks"]
            job |= {"size": len(ranks), "generation": header.get("generation", -1)}
        job["ranks"] = [rank | {"answered": False} for rank in ranks]
        yield job, first if header else None


def query(name: str, local_ranks: list[int], request: bytes, timeout: float) -> Json | None:
    """The job with its ranks' answers, or None if it has ended or belongs to another user."""
    with connect(name, local_ranks, request, timeout) as (job, connection):
        if job and connection:
            deadline = time.monotonic() + timeout
            for _ in job["ranks"]:
                if (answer := connection.receive(deadline - time.monotonic())) is None:
                    break
                job["ranks"][answer["rank"]] |= answer | {"answered": True}
        return job


def query_all(jobs: LocalRanks, request: bytes, timeout: float) -> list[Json]:
    with ThreadPoolExecutor() as pool:
        answers = pool.map(lambda name: query(name, jobs[name], request, timeout), jobs)
        return [job for job in answers if job]


def query_counters(wanted: str | None) -> list[Json]:
    """Each rank's answer has the keys that runtime/diagnostics/counter_queries.cc writes."""
    return query_all(find_jobs(wanted), b"counters", _COUNTERS_TIMEOUT)


def _open(name: str, rank: int, timeout: float) -> tuple[Connection, int] | None:
    """A connection to the rank, and its pid."""
    connected = socket.socket(socket.AF_UNIX)
    connected.settimeout(timeout)
    with contextlib.suppress(OSError):
        connected.connect(f"\0roundel.status.{os.geteuid()}.{name}.{rank}")
        pid, uid, _ = _CREDENTIALS.unpack(
            connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        )
        if uid == os.geteuid():  # Any user can bind an abstract socket name.
            return Connection(connected), pid
    connected.close()
    return None


def _command_of(pid: int) -> list[str]:
    try:
        words = Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return []
    return words.decode(errors="replace").split("\0")[:-1]
