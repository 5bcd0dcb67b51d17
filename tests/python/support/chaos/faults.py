"""The faults. Each is given the job's members, and lasts until the job has regrouped."""

import contextlib
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import psutil

KINDS = """
    kill freeze cut kill_rank_zero freeze_host kill_twice kill_agent cut freeze
""".split()  # noqa: SIM905


def hosts():
    return sorted(path.stem for path in Path("/run").glob("node*.pid"))


class Faults:
    def __init__(self, folder, rng):
        self._list = folder / "hosts"
        self._rng = rng
        self._slots = dict.fromkeys(hosts()[-2:], 2)
        self._remote = [host for host in self._slots if host != "node1"]
        self._write_list()

    def size(self):
        return sum(self._slots.values())

    @contextlib.contextmanager
    def kill(self, members):
        yield _send(signal.SIGKILL, self._rng.choice(members).pid)

    @contextlib.contextmanager
    def kill_rank_zero(self, members):
        yield _send(signal.SIGKILL, members[0].pid)

    @contextlib.contextmanager
    def kill_twice(self, members):
        """The second dies while the rest regroup."""
        for victim in self._rng.sample(members, 2):
            _send(signal.SIGKILL, victim.pid)
            time.sleep(self._rng.uniform(0, 0.15))
        yield

    @contextlib.contextmanager
    def kill_agent(self, _):
        for pid in _processes_on(self._rng.choice(self._remote)):
            with contextlib.suppress(psutil.NoSuchProcess):
                if "roundel_launcher.agent" in psutil.Process(pid).cmdline():
                    _send(signal.SIGKILL, pid)
        yield

    @contextlib.contextmanager
    def freeze(self, members):
        yield _send(signal.SIGSTOP, self._rng.choice(members).pid)

    @contextlib.contextmanager
    def freeze_host(self, _):
        """With its agent. All wake up to find that the job has gone on."""
        pids = _processes_on(self._rng.choice(self._remote))
        yield _send(signal.SIGSTOP, *pids)
        _send(signal.SIGCONT, *pids)

    @contextlib.contextmanager
    def cut(self, _):
        host = self._rng.choice(self._remote)
        yield _ip("-n", host, "link", "set", "eth0", "down")
        _ip("-n", host, "link", "set", "eth0", "up")

    @contextlib.contextmanager
    def partition(self, _):
        """The two hosts lose each other's packets, but both reach the launcher."""
        one, other = self._remote
        ends = [(one, socket.gethostbyname(other)), (other, socket.gethostbyname(one))]
        for host, ip in ends:
            _ip("-n", host, "neigh", "replace", ip, "lladdr", "02:00:00:00:00:00", "dev", "eth0")
        yield
        for host, ip in ends:
            _ip("-n", host, "neigh", "del", ip, "dev", "eth0")

    @contextlib.contextmanager
    def resize(self, _):
        """A host gains a third slot, or loses it."""
        self._slots[self._remote[-1]] ^= 1
        yield self._write_list()

    def _write_list(self):
        draft = self._list.with_suffix(".new")
        draft.write_text("".join(f"{host}:{slots}\n" for host, slots in self._slots.items()))
        draft.replace(self._list)


def _processes_on(host):
    return list(map(int, _ip("netns", "pids", host).split()))


def _send(number, *pids):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def _ip(*words):
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout
