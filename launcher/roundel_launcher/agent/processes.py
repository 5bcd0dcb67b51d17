"""Starts child processes, and asks the kernel about any process of this host."""

import collections
import contextlib
import functools
import marshal
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from roundel_launcher.common import signals
from roundel_launcher.driver.output import STREAMS

# The kernel takes a while to free a large process, and one in a dead file system never ends.
SECONDS_TO_DIE = 30.0


def helper_command(script: str) -> list[str]:
    """Runs a file of this package quickly, and untouched by the variables meant for the program."""
    flags = "-Ss" if "PYTHONHOME" in os.environ else "-IS"
    return [sys.executable, flags, os.path.join(os.path.dirname(__file__), script)]


class Child:
    """A command that leads a session, under a keeper (`keeper.py`) that holds its descendants.

    It gets `descriptors`' values under their keys. `folders` exist for as long as the keeper does.
    """

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        *,
        stdin: int | None = subprocess.DEVNULL,
        blocked: Collection[int] = (),
        cpus: Sequence[int] = (),
        descriptors: Mapping[int, int] | None = None,
        folders: Sequence[str] = (),
    ) -> None:
        descriptors = dict(descriptors or {})
        arguments = [os.fsencode(word) for word in command]
        entries = [os.fsencode(f"{name}={value}") for name, value in environment.items()]
        request = arguments, entries, [*map(int, blocked)], [*cpus], descriptors, [*folders]
        pipes = {stream: os.pipe() for stream in STREAMS}
        self._line, far_end = socket.socketpair()
        with far_end, signals.children_shielded(signal.valid_signals()):
            self._keeper = subprocess.Popen(
                [*helper_command("keeper.py"), str(far_end.fileno())],
                stdin=stdin,
                stdout=pipes["stdout"][1],
                stderr=pipes["stderr"][1],
                pass_fds=[far_end.fileno(), *descriptors.values()],
                start_new_session=True,
            )
        for _, writer in pipes.values():
            os.close(writer)
        self._line.sendall(marshal.dumps(request))
        self._answers = self._line.makefile("rb")
        self.keeper = self._keeper.pid
        self.output = {stream: reader for stream, (reader, _) in pipes.items()}

    @functools.cached_property
    def pid(self) -> int:
        """Waits for the command to start, and raises OSError if it cannot."""
        if (answer := self._next_answer()) is None:
            raise OSError("its keeper has died")
        if answer < 0:
            raise OSError(-answer, os.strerror(-answer))
        return answer

    def watch(self, on_exit: Callable[[int], None]) -> None:
        """Call `on_exit` from a thread, with a code that is negative for a signal."""
        threading.Thread(target=self._wait, args=[self.pid, on_exit], daemon=True).start()

    def kill(self) -> None:
        """Have the command and all its descendants killed."""
        with contextlib.suppress(OSError):
            self._line.shutdown(socket.SHUT_WR)
        self._keeper.send_signal(signal.SIGCONT)

    def reap(self) -> None:
        """Kill them, and wait until they are gone."""
        self.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._keeper.wait(SECONDS_TO_DIE)
            self._answers.close()
            self._line.close()

    def _wait(self, pid: int, on_exit: Callable[[int], None]) -> None:
        if (code := self._next_answer()) is None:  # The command has died with its keeper.
            send(signal.SIGKILL, led_by([pid]))
        on_exit(-signal.SIGKILL if code is None else code)

    def _next_answer(self) -> int | None:
        with contextlib.suppress(OSError, ValueError):
            return int(self._answers.readline())
        return None


class Process(NamedTuple):
    pid: int
    is_stopped: bool
    parent: int
    # Whether it waits for a disk or a file server.
    is_in_io: bool
    cpu_ticks: int


def look_up(pid: int) -> Process | None:
    """None if it has ended."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as stat:
            state, parent, *rest = stat.read().rpartition(b")")[2].split()
    except (OSError, ValueError):
        return None
    if state in b"ZX" and int(rest[15]) <= 1:  # Other threads may outlive the main one.
        return None
    return Process(pid, state == b"T", int(parent), state == b"D", sum(map(int, rest[9:13])))


def lineage(pid: int) -> Iterator[int]:
    """The process and its ancestors."""
    yield pid
    while process := look_up(pid):
        yield (pid := process.parent)


def descendants(ancestors: Collection[int]) -> list[Process]:
    """Parents come before their children, and the first ones in the order of `ancestors`."""
    children = collections.defaultdict(list)
    for process in filter(None, map(look_up, _all_pids() if ancestors else [])):
        children[process.parent].append(process)
    found = [child for pid in ancestors for child in children.pop(pid, [])]
    for process in found:
        found += children.pop(process.pid, [])
    return found


def led_by(leaders: Collection[int]) -> set[int]:
    """The processes in the sessions of those leaders."""
    members = set()
    for pid in _all_pids():
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if os.getsid(pid) in leaders:
                members.add(pid)
    return members


def _all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def send(number: int, pids: Iterable[int]) -> None:
    for pid in pids:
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
