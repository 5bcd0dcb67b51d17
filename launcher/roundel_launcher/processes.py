"""Starts child processes, and asks the kernel about any process of this host."""

import contextlib
import ctypes
import os
import re
import signal
import subprocess
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from roundel_launcher.output import STREAMS

PR_SET_PDEATHSIG = 1


class Child:
    """It leads a session, by which its descendants can be found and ended with it."""

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        *,
        if_orphaned: int,
        stdin: int | None = subprocess.DEVNULL,
        blocked: Collection[int] = (),
    ) -> None:
        prctl = ctypes.CDLL(None).prctl

        def prepare() -> None:
            prctl(PR_SET_PDEATHSIG, if_orphaned)
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)

        pipes = {stream: os.pipe() for stream in STREAMS}
        self._process = subprocess.Popen(
            command,
            env=environment,
            stdin=stdin,
            stdout=pipes["stdout"][1],
            stderr=pipes["stderr"][1],
            start_new_session=True,
            preexec_fn=prepare,
        )
        for _, writer in pipes.values():
            os.close(writer)
        self.pid = self._process.pid
        self.output = {stream: reader for stream, (reader, _) in pipes.items()}

    def watch(self, on_exit: Callable[[int], None]) -> None:
        """Call `on_exit` from a thread, with a code that is negative for a signal."""
        threading.Thread(target=self._wait, args=[on_exit], daemon=True).start()

    def reap(self) -> None:
        """Until now it stayed a zombie, so that no stranger could get its session's id."""
        self._process.wait()

    def _wait(self, on_exit: Callable[[int], None]) -> None:
        with contextlib.suppress(ChildProcessError):
            if end := os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT):
                on_exit(end.si_status if end.si_code == os.CLD_EXITED else -end.si_status)


class Process(NamedTuple):
    pid: int
    is_stopped: bool
    parent: int
    group: int
    session: int


def look_up(pid: int) -> Process | None:
    """None if it has ended."""
    try:
        record = Path(f"/proc/{pid}/stat").read_bytes()
    except OSError:
        return None
    state, parent, group, session, *rest = record.rpartition(b")")[2].split()
    if state in b"ZX" and int(rest[13]) <= 1:  # Other threads may outlive the main one.
        return None
    return Process(pid, state == b"T", int(parent), int(group), int(session))


def lineage(pid: int) -> Iterator[int]:
    """The process and its ancestors, with the leaders of their groups and sessions."""
    yield pid
    while process := look_up(pid):
        yield from (process.group, process.session, pid := process.parent)


def led_by(leaders: Collection[int]) -> set[int]:
    """The processes in the groups and sessions of those leaders."""
    members = set()
    for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if os.getsid(pid) in leaders or os.getpgid(pid) in leaders:
                members.add(pid)
    return members


def send(number: int, pids: Iterable[int]) -> None:
    for pid in sorted(pids):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def oom_kills(root: Path = Path("/")) -> int:
    """How many processes of this cgroup the kernel has killed for want of memory."""
    with contextlib.suppress(OSError):
        groups = (root / "proc/self/cgroup").read_text()
        if version_1 := re.search(r"(?m)^\d+:memory:/(.*)", groups):
            tree, group, name = root / "sys/fs/cgroup/memory", version_1[1], "memory.oom_control"
        else:
            group = "".join(re.findall(r"(?m)^0::/(.*)", groups))
            tree, name = root / "sys/fs/cgroup", "memory.events"
        # A container sees only the top of the tree.
        folder = tree / group if (tree / group).is_dir() else tree
        return sum(map(int, re.findall(r"(?m)^oom_kill (\d+)", (folder / name).read_text())))
    return 0
