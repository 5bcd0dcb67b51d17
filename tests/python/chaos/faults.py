"""What can befall the job. Each takes its members, and lasts until the job has regrouped."""

import contextlib
import os
import signal
import subprocess
import time

# The launcher is on node1. The last host comes and goes.
SLOTS = {"node1": 1, "node2": 2, "node3": 1, "node4": 1}
KINDS = """
    kill freeze cut add_or_remove kill_twice partition kill_rank_zero add_or_remove freeze_host
""".split()  # noqa: SIM905


class Faults:
    def __init__(self, folder, dice):
        self._list = folder / "hosts"
        self._dice = dice
        self._hosts = list(SLOTS)[:-1]
        self._write_list()

    def size(self):
        return sum(SLOTS[host] for host in self._hosts)

    @contextlib.contextmanager
    def kill(self, members):
        yield _send(signal.SIGKILL, self._dice.choice(members).pid)

    @contextlib.contextmanager
    def kill_rank_zero(self, members):
        yield _send(signal.SIGKILL, members[0].pid)

    @contextlib.contextmanager
    def kill_twice(self, members):
        """The second dies while the rest regroup."""
        for victim in self._dice.sample(members, 2):
            _send(signal.SIGKILL, victim.pid)
            time.sleep(self._dice.uniform(0, 0.15))
        yield

    @contextlib.contextmanager
    def freeze(self, members):
        yield _send(signal.SIGSTOP, self._dice.choice(members).pid)

    @contextlib.contextmanager
    def freeze_host(self, _):
        """With its agent. All wake up to find that the job has gone on."""
        pids = list(map(int, _ip("netns", "pids", self._dice.choice(["node2", "node3"])).split()))
        yield _send(signal.SIGSTOP, *pids)
        _send(signal.SIGCONT, *pids)

    @contextlib.contextmanager
    def cut(self, _):
        host = self._dice.choice(["node2", "node3"])
        yield _ip("-n", host, "link", "set", "eth0", "down")
        _ip("-n", host, "link", "set", "eth0", "up")

    @contextlib.contextmanager
    def partition(self, _):
        """Two hosts lose each other's packets, but both reach the launcher."""
        ends = [("node2", "10.77.0.3"), ("node3", "10.77.0.2")]
        for host, ip in ends:
            _ip("-n", host, "neigh", "replace", ip, "lladdr", "02:00:00:00:00:00", "dev", "eth0")
        yield
        for host, ip in ends:
            _ip("-n", host, "neigh", "del", ip, "dev", "eth0")

    @contextlib.contextmanager
    def add_or_remove(self, _):
        self._hosts = list(SLOTS)[: -1 if len(self._hosts) == len(SLOTS) else None]
        yield self._write_list()

    def _write_list(self):
        draft = self._list.with_suffix(".new")
        draft.write_text("".join(f"{host}:{SLOTS[host]}\n" for host in self._hosts))
        draft.replace(self._list)


def _send(number, *pids):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def _ip(*words):
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout
