"""Starts a command so that none of its descendants can outlive it, and walks process trees."""

import collections
import contextlib
import functools
import marshal
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import psutil

from roundel_launcher.common import signals

# The kernel takes a while to free a large process, and one in a dead file system never ends.
REAP_TIMEOUT = 30.0


def helper_command(script: str) -> list[str]:
    """Runs a file of this folder without `site`, for speed, and ignoring the PYTHON variables."""
    flags = "-Ss" if "PYTHONHOME" in os.environ else "-IS"
    return [sys.executable, flags, os.path.join(os.path.dirname(__file__), script)]


class Child:
    """A command in a session of its own, whose parent is `subreaper.py`.

    It gets `descriptors`' values under their keys. `folders` exist until it is reaped.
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
        pipes = {stream: os.pipe() for stream in ("stdout", "stderr")}
        self._socket, far_end = socket.socketpair()
        with far_end, signals.blocked(signal.valid_signals()):
            self._subreaper = subprocess.Popen(
                [*helper_command("subreaper.py"), str(far_end.fileno())],
                stdin=stdin,
                stdout=pipes["stdout"][1],
                stderr=pipes["stderr"][1],
                pass_fds=[far_end.fileno(), *descriptors.values()],
                start_new_session=True,
            )
        for _, writer in pipes.values():
            os.close(writer)
        self._socket.sendall(marshal.dumps(request))
        self._answers = self._socket.makefile("rb")
        self.subreaper_pid = self._subreaper.pid
        self.output = {stream: reader for stream, (reader, _) in pipes.items()}

    @functools.cached_property
    def pid(self) -> int:
        """Waits for the command to start, and raises OSError if it cannot."""
        if (answer := self._next_answer()) is None:
            raise OSError("its parent process has died")
        if answer < 0:
            raise OSError(-answer, os.strerror(-answer))
        return answer

    def watch(self, on_exit: Callable[[int], None]) -> None:
        """Call `on_exit` from a thread, with a code that is negative for a signal."""
        threading.Thread(target=self._wait, args=[self.pid, on_exit], daemon=True).start()

    def kill(self) -> None:
        """Have the command and all its descendants killed."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
        self._subreaper.send_signal(signal.SIGCONT)

    def reap(self) -> None:
        """Kill them, and wait until they are gone."""
        self.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._subreaper.wait(REAP_TIMEOUT)
            self._answers.close()
            self._socket.close()

    def _wait(self, pid: int, on_exit: Callable[[int], None]) -> None:
        if (code := self._next_answer()) is None:  # The subreaper was killed, and cannot clean up.
            for member in psutil.pids():
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    if os.getsid(member) == pid:
                        os.kill(member, signal.SIGKILL)
        on_exit(-signal.SIGKILL if code is None else code)

    def _next_answer(self) -> int | None:
        with contextlib.suppress(OSError, ValueError):
            return int(self._answers.readline())
        return None


def ancestors(pid: int) -> Iterator[int]:
    """The process itself, its parent, and so on."""
    with contextlib.suppress(psutil.Error):
        while pid:
            yield pid
            pid = psutil.Process(pid).ppid()


def descendants(roots: Collection[int]) -> list[psutil.Process]:
    """`roots` are children of this process. The result is breadth-first, in their order."""
    children = collections.defaultdict(list)
    # One call for all roots, since each call reads the host's whole process table.
    for process in psutil.Process().children(recursive=True) if roots else []:
        with contextlib.suppress(psutil.Error):
            children[process.ppid()].append(process)
    found = [child for pid in roots for child in children.pop(pid, [])]
    for process in found:
        found += children.pop(process.pid, [])
    return found
