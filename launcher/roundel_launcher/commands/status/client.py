"""Finds this user's jobs, and queries each through the status socket of a rank on this host."""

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
from pathlib import Path
from typing import Any

from roundel_launcher.common.errors import LaunchError

VERSION = 1
Json = dict[str, Any]

_LENGTH = struct.Struct("=I")
_CREDENTIALS = struct.Struct("=iII")
# Seconds to wait for one rank before also trying the next, since the first may be frozen.
_NEXT_RANK_DELAY = 0.2


def find_jobs() -> dict[str, list[int]]:
    """Each job's ranks on this host, found from the names of their status sockets."""
    pattern = rb"@roundel\.status\.%d\.([0-9a-z-]+)\.(\d+)$" % os.geteuid()
    jobs = defaultdict(set)
    for name, rank in re.findall(pattern, Path("/proc/net/unix").read_bytes(), re.MULTILINE):
        jobs[name.decode()].add(int(rank))
    return {name: sorted(ranks) for name, ranks in sorted(jobs.items())}


def query(name: str, local_ranks: list[int], wants_dumps: bool, timeout: float) -> Json | None:
    """The job with its ranks' answers, or None if it has ended or belongs to another user."""
    request = b"dump" if wants_dumps else b"status"
    here = socket.gethostname()
    ranks: dict[int, Json] = {}
    with contextlib.ExitStack() as stack:
        connections: list[socket.socket] = []
        for rank in local_ranks:
            connection = stack.enter_context(socket.socket(socket.AF_UNIX))
            connection.settimeout(timeout)
            with contextlib.suppress(OSError):
                connection.connect(f"\0roundel.status.{os.geteuid()}.{name}.{rank}")
                pid, uid, _ = _CREDENTIALS.unpack(
                    connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
                )
                if uid == os.geteuid():  # Any user can bind an abstract socket name.
                    connection.sendall(_LENGTH.pack(len(request)) + request)
                    connections.append(connection)
                    ranks[rank] = {"rank": rank, "host": here, "pid": pid, "answered": False}
            if connections and select.select(connections, [], [], _NEXT_RANK_DELAY)[0]:
                break
        if not connections:
            return None
        job: Json = {
            "job": name,
            "size": None,
            "command": _command_of(next(iter(ranks.values()))["pid"]),
        }
        for connection in select.select(connections, [], [], timeout)[0][:1]:
            if everyone := _gather(connection, time.monotonic() + timeout):
                ranks, job["size"] = everyone, len(everyone)
    return job | {"ranks": list(ranks.values())}


def _gather(connection: socket.socket, deadline: float) -> dict[int, Json]:
    """Read the list of ranks, and then each rank's answer as it arrives."""
    messages = _messages(connection, deadline)
    header = next(messages, None)
    if header is None:
        return {}
    if header["version"] > VERSION:
        raise LaunchError(f"job {header['job']} runs a newer Roundel; use that one's command")
    ranks = {entry["rank"]: entry | {"answered": False} for entry in header["ranks"]}
    for count, answer in enumerate(messages, 1):
        ranks[answer["rank"]] |= answer | {"answered": True}
        if count == len(ranks):
            break
    return ranks


def _messages(connection: socket.socket, deadline: float) -> Iterator[Json]:
    with (
        connection.makefile("rb") as stream,
        contextlib.suppress(OSError, ValueError, struct.error),
    ):
        while (left := deadline - time.monotonic()) > 0:
            connection.settimeout(left)
            (length,) = _LENGTH.unpack(stream.read(_LENGTH.size))
            yield json.loads(stream.read(length))


def _command_of(pid: int) -> list[str]:
    try:
        words = Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return []
    return words.decode(errors="replace").split("\0")[:-1]
