"""Finds this user's jobs, and asks each through one of its ranks on this host."""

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
# How long a rank has to itself before the next is tried too, since it may be the frozen one.
_HEAD_START = 0.2


def find_jobs() -> dict[str, list[int]]:
    """Each job's ranks on this host, going by the names of their sockets."""
    pattern = rb"@roundel\.status\.%d\.([0-9a-z-]+)\.(\d+)$" % os.geteuid()
    jobs = defaultdict(set)
    for name, rank in re.findall(pattern, Path("/proc/net/unix").read_bytes(), re.MULTILINE):
        jobs[name.decode()].add(int(rank))
    return {name: sorted(ranks) for name, ranks in sorted(jobs.items())}


def ask(name: str, local_ranks: list[int], wants_dumps: bool, timeout: float) -> Json | None:
    """The job with its ranks' answers, or None if it has ended or is somebody else's."""
    request = b"dump" if wants_dumps else b"status"
    here = socket.gethostname()
    ranks: dict[int, Json] = {}
    with contextlib.ExitStack() as stack:
        lines: list[socket.socket] = []
        for rank in local_ranks:
            line = stack.enter_context(socket.socket(socket.AF_UNIX))
            line.settimeout(timeout)
            with contextlib.suppress(OSError):
                line.connect(f"\0roundel.status.{os.geteuid()}.{name}.{rank}")
                pid, uid, _ = _CREDENTIALS.unpack(
                    line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
                )
                if uid == os.geteuid():  # Anybody can take such a name.
                    line.sendall(_LENGTH.pack(len(request)) + request)
                    lines.append(line)
                    ranks[rank] = {"rank": rank, "host": here, "pid": pid, "answered": False}
            if lines and select.select(lines, [], [], _HEAD_START)[0]:
                break
        if not lines:
            return None
        job: Json = {
            "job": name,
            "size": None,
            "command": _command_of(next(iter(ranks.values()))["pid"]),
        }
        for line in select.select(lines, [], [], timeout)[0][:1]:
            if everyone := _gather(line, time.monotonic() + timeout):
                ranks, job["size"] = everyone, len(everyone)
    return job | {"ranks": list(ranks.values())}


def _gather(line: socket.socket, deadline: float) -> dict[int, Json]:
    """The list of ranks comes first, and then an answer from each."""
    messages = _messages(line, deadline)
    roster = next(messages, None)
    if roster is None:
        return {}
    if roster["version"] > VERSION:
        raise LaunchError(f"job {roster['job']} runs a newer Roundel; use that one's command")
    ranks = {place["rank"]: place | {"answered": False} for place in roster["ranks"]}
    for count, answer in enumerate(messages, 1):
        ranks[answer["rank"]] |= answer | {"answered": True}
        if count == len(ranks):
            break
    return ranks


def _messages(line: socket.socket, deadline: float) -> Iterator[Json]:
    with line.makefile("rb") as stream, contextlib.suppress(OSError, ValueError, struct.error):
        while (left := deadline - time.monotonic()) > 0:
            line.settimeout(left)
            (length,) = _LENGTH.unpack(stream.read(_LENGTH.size))
            yield json.loads(stream.read(length))


def _command_of(pid: int) -> list[str]:
    try:
        words = Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return []
    return words.decode(errors="replace").split("\0")[:-1]
