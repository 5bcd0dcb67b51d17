"""Finds the processes, files, sockets and segments that a job has left on the test hosts."""

import contextlib
from pathlib import Path

import psutil

# Python's multiprocessing and PyTorch make these for themselves, and a killed loader leaves them.
FOREIGN_FILES = ("pymp-", "torch")
LISTENING = "0A"


class Leftovers:
    def __init__(self, hosts, folders):
        # Each host's sshd shows that host's own /dev/shm and sockets.
        self._views = [
            Path("/proc", Path(f"/run/{host}.pid").read_text().strip()) for host in hosts
        ]
        self._folders = [*folders, *(view / "root/dev/shm" for view in self._views)]
        self._before = set()
        self._before = self.find()

    def find(self):
        return {*_processes(), *self._files(), *self._sockets()} - self._before

    def _files(self):
        for folder in self._folders:
            yield from (str(p) for p in folder.iterdir() if not p.name.startswith(FOREIGN_FILES))

    def _sockets(self):
        for view in self._views:
            for row in _table(view / "net/unix"):
                yield from (f"socket {name}" for name in row[7:])
            for row in _table(view / "net/tcp") + _table(view / "net/tcp6"):
                if row[3] == LISTENING:
                    yield f"port {row[1]} in {view}"


def _table(path):
    return [line.split() for line in path.read_text().splitlines()[1:]] if path.exists() else []


def _processes():
    """The hosts have a process table of their own. A segment ends with its last process."""
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.NoSuchProcess):
            # The server's end of a connection that was cut stays until TCP gives up.
            if process.status() != psutil.STATUS_ZOMBIE and not process.name().startswith("sshd"):
                yield f"process {process.pid}: {' '.join(process.cmdline())}"
