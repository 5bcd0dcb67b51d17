"""An elastic job with no process or clock, in which the launcher's membership logic is real.

It plays the hosts and the workers, and asserts at each step what must never happen.
"""

import dataclasses
import heapq
import itertools
import math
import random
import signal

from roundel_launcher.common.hosts import Host, parse_list
from roundel_launcher.common.signals import describe_exit
from roundel_launcher.driver.elastic.membership import Membership, Timeouts
from roundel_launcher.driver.spec import ElasticSpec
from roundel_launcher.network.links import BrokenLink

FREEZE, TIMEOUT, START_UP = 30, 600, 3
SPEC = ElasticSpec(1, 1024, "script", None, TIMEOUT, None, None)


@dataclasses.dataclass
class Process:
    host: str
    slot: int
    generation: int = -1
    is_waiting: bool = False
    is_frozen: bool = False
    # None until the state has reached it.
    commits: int | None = None


class Job:
    def __init__(self, hosts, size=None, seed=0, **spec):
        self.time = 0.0
        self.processes, self.starts, self.connected = {}, [], set()
        self.lines, self.notices, self.generations = [], [], []
        self.end_reason, self.is_over = None, False
        # What the world is like: pairs that cannot talk, hosts that are down, and the program.
        self.cuts, self.down = set(), set()
        self.status_at_start, self.commits_per_generation, self.busy = None, 10, set()
        self._rng = random.Random(seed)
        self._timers, self._serial = [], itertools.count()
        self.spec = dataclasses.replace(SPEC, **spec)
        size = size or min(sum(parse_list(hosts).values()), self.spec.max_ranks)
        self.membership = Membership(
            self.spec, size, Timeouts(FREEZE, 300), self, lambda: self.time, self._rng
        )
        self.list(hosts)

    @property
    def members(self):
        return self.generations[-1]

    def layout(self):
        return "".join(self.processes[worker].host for worker in self.members)

    def is_training(self):
        return self._active(self.members) == self.members

    def run(self, seconds=20):
        end = self.time + seconds
        while self.time < end and not self.is_over:
            self.membership.advance()
            self.time = min(self.time + 1, self._timers[0][0] if self._timers else math.inf)
            while self._timers and self._timers[0][0] <= self.time:
                heapq.heappop(self._timers)[-1]()
        return self

    def list(self, hosts):
        self.membership.hosts_listed(parse_list(hosts) if hosts else {})
        return self

    def exit(self, worker, code=-signal.SIGKILL):
        if self.processes.pop(worker, None):
            self.membership.exited(worker, code, False, describe_exit(code))
        return self

    def freeze(self, worker, is_visible=True):
        self.processes[worker].is_frozen = True
        if is_visible:
            self.membership.stopped(worker, True)
        if worker in self.members:
            self._later(FREEZE, self._lose, self.members, self.members.index(worker))
        return self

    def unplug(self, host):
        self.down.add(host)
        if host in self.connected:
            self.membership.host_lost(Host(host), "it is down")
        return self

    def cut(self, one, other):
        self.cuts.add(frozenset([one, other]))
        self._later(FREEZE, self._lose_if_cut, self.members)
        return self

    def fail_together(self):
        self._lose(self.members, -1)
        return self

    # The membership's `Actions`.

    def connect(self, host):
        assert host.name not in self.connected
        self.connected.add(host.name)
        self._later(1, self._connected, host)

    def disconnect(self, host):
        self.connected.remove(host.name)
        self._timers = [entry for entry in self._timers if entry[2] != host]
        heapq.heapify(self._timers)
        self.processes = {n: p for n, p in self.processes.items() if p.host != host.name}

    def check_links(self, hosts):
        assert {host.name for host in hosts} <= self.connected
        pairs = itertools.permutations(hosts, 2)
        cuts = [BrokenLink(a, b, "no answer") for a, b in pairs if {a.name, b.name} in self.cuts]
        self._later(8 if cuts else 0.1, self.membership.links_checked, cuts)

    def start(self, worker, host, slot):
        assert host.name in self.connected
        assert (host.name, slot) not in [(p.host, p.slot) for p in self.processes.values()]
        self.processes[worker] = Process(host.name, slot)
        self.starts.append((self.time, host.name))
        if self.status_at_start is None:
            self._later(START_UP, self._request_join, worker, -1)
        else:
            self._later(START_UP, self.exit, worker, self.status_at_start)

    def start_generation(self, generation, workers):
        assert generation == len(self.generations)
        members = [worker for own in workers.values() for worker in own]
        processes = [self.processes[worker] for worker in members]
        assert all(process.is_waiting for process in processes)
        training = [p for p in self.processes.values() if p.generation >= 0 and not p.is_waiting]
        assert all(process.is_frozen for process in training), "two groups would go on"
        assert generation == 0 or processes[0].commits is not None, "rank 0 lacks the state"
        assert len(members) <= self.spec.max_ranks + 1  # One may be handing the state over.
        for process in processes:
            process.generation, process.is_waiting = generation, False
            process.commits = 0 if generation == 0 else process.commits
        self.generations.append(members)
        self._later(0.1, self._rendezvous, members)

    def notify(self, worker, header, text=""):
        self.notices.append(header)
        if header == "dismissed":
            self.processes[worker].commits = None
            self._later(0.5, self.exit, worker, 1)
        else:
            self._later(0.2, self._request_join, worker, int(header.split()[1]))

    def kill(self, worker):
        self.processes[worker].is_frozen = True
        self._later(0.1, self.exit, worker)

    def log(self, text):
        self.lines.append(text)

    def end(self, reason):
        assert not self.is_over
        self.end_reason, self.is_over = reason, True

    def _later(self, seconds, action, *arguments):
        when = self.time + seconds * self._rng.uniform(1, 1.2)
        entry = when, next(self._serial), arguments[0], lambda: action(*arguments)
        heapq.heappush(self._timers, entry)

    def _connected(self, host):
        if host.name in self.down:
            self.membership.host_lost(host, "ssh failed")
        else:
            self.membership.host_checked(host)

    def _active(self, members):
        """Those that are at work in that generation, if it is the latest."""
        present = {w: self.processes[w] for w in members if w in self.processes}
        is_latest = members is self.members
        return [w for w, p in present.items() if is_latest and not (p.is_frozen or p.is_waiting)]

    def _request_join(self, worker, generation):
        process = self.processes.get(worker)
        if worker in self.busy:
            self._later(1, self._request_join, worker, generation)
        elif process and process.generation == generation and not process.is_frozen:
            process.is_waiting = True
            self.membership.join_requested(worker)

    def _is_cut(self, members):
        hosts = {self.processes[worker].host for worker in members if worker in self.processes}
        return any(pair <= hosts for pair in self.cuts)

    def _rendezvous(self, members):
        if self._active(members) != members or self._is_cut(members):
            self._later(FREEZE, self._lose, members, -1)
            return
        for worker in members:
            self.membership.initialized(worker)
        self._later(0.3, self._sync, members)

    def _sync(self, members):
        if self._active(members) == members:
            commits = self.processes[members[0]].commits
            for worker in members:
                self.processes[worker].commits = commits + self.commits_per_generation
                self.membership.synced(worker, commits)

    def _lose_if_cut(self, members):
        if self._is_cut(members):
            self._lose(members, -1)

    def _lose(self, members, culprit):
        for worker in self._active(members):
            self.membership.failed(worker, f"rank {culprit} is gone", culprit)
            self._request_join(worker, len(self.generations) - 1)
