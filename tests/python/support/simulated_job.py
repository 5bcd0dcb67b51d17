"""An elastic job with no process or clock, in which the launcher's membership logic is real.

It plays the hosts and the workers, and asserts at each step what must never happen.
"""

import dataclasses
import heapq
import itertools
import math
import random
import signal

from roundel_launcher.cli.elastic_flags import Elasticity
from roundel_launcher.common.hosts import Host, parse_list
from roundel_launcher.common.signals import describe_exit
from roundel_launcher.driver.elastic.membership import Membership, Patience
from roundel_launcher.network.links import Cut

FREEZE, TIMEOUT, START_UP = 30, 600, 3
RULES = Elasticity(1, 1024, "script", None, TIMEOUT, None, None)


@dataclasses.dataclass
class Process:
    host: str
    slot: int
    generation: int = -1
    is_seeking: bool = False
    is_frozen: bool = False
    # None until the state has reached it.
    commits: int | None = None


class Job:
    def __init__(self, hosts, size=None, seed=0, **rules):
        self.time = 0.0
        self.processes, self.starts, self.connected = {}, [], set()
        self.lines, self.said, self.generations = [], [], []
        self.verdict, self.is_over = None, False
        # What the world is like: pairs that cannot talk, hosts that are down, and the program.
        self.cuts, self.down = set(), set()
        self.status_at_start, self.commits_per_generation, self.busy = None, 10, set()
        self._chance = random.Random(seed)
        self._agenda, self._serial = [], itertools.count()
        self.rules = dataclasses.replace(RULES, **rules)
        size = size or min(sum(parse_list(hosts).values()), self.rules.most_ranks)
        self.logic = Membership(
            self.rules, size, Patience(FREEZE, 300), self, lambda: self.time, self._chance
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
            self.logic.advance()
            self.time = min(self.time + 1, self._agenda[0][0] if self._agenda else math.inf)
            while self._agenda and self._agenda[0][0] <= self.time:
                heapq.heappop(self._agenda)[-1]()
        return self

    def list(self, hosts):
        self.logic.hosts_listed(parse_list(hosts) if hosts else {})
        return self

    def exit(self, worker, code=-signal.SIGKILL):
        if self.processes.pop(worker, None):
            self.logic.exited(worker, code, False, describe_exit(code))
        return self

    def freeze(self, worker, is_visible=True):
        self.processes[worker].is_frozen = True
        if is_visible:
            self.logic.stopped(worker, True)
        if worker in self.members:
            self._later(FREEZE, self._lose, self.members, self.members.index(worker))
        return self

    def unplug(self, host):
        self.down.add(host)
        if host in self.connected:
            self.logic.host_lost(Host(host), "it is down")
        return self

    def cut(self, one, other):
        self.cuts.add(frozenset([one, other]))
        self._later(FREEZE, self._lose_if_cut, self.members)
        return self

    def fail_together(self):
        self._lose(self.members, -1)
        return self

    # The membership's effects.

    def connect(self, host):
        assert host.name not in self.connected
        self.connected.add(host.name)
        self._later(1, self._connected, host)

    def disconnect(self, host):
        self.connected.remove(host.name)
        self._agenda = [entry for entry in self._agenda if entry[2] != host]
        heapq.heapify(self._agenda)
        self.processes = {n: p for n, p in self.processes.items() if p.host != host.name}

    def survey(self, hosts):
        assert {host.name for host in hosts} <= self.connected
        pairs = itertools.permutations(hosts, 2)
        cuts = [Cut(a, b, "no answer") for a, b in pairs if {a.name, b.name} in self.cuts]
        self._later(8 if cuts else 0.1, self.logic.surveyed, cuts)

    def start(self, worker, host, slot):
        assert host.name in self.connected
        assert (host.name, slot) not in [(p.host, p.slot) for p in self.processes.values()]
        self.processes[worker] = Process(host.name, slot)
        self.starts.append((self.time, host.name))
        if self.status_at_start is None:
            self._later(START_UP, self._seek, worker, -1)
        else:
            self._later(START_UP, self.exit, worker, self.status_at_start)

    def seat(self, generation, places):
        assert generation == len(self.generations)
        members = [worker for own in places.values() for worker in own]
        seated = [self.processes[worker] for worker in members]
        assert all(process.is_seeking for process in seated)
        training = [p for p in self.processes.values() if p.generation >= 0 and not p.is_seeking]
        assert all(process.is_frozen for process in training), "two groups would go on"
        assert generation == 0 or seated[0].commits is not None, "rank 0 lacks the state"
        assert len(members) <= self.rules.most_ranks + 1  # One may be handing the state over.
        for process in seated:
            process.generation, process.is_seeking = generation, False
            process.commits = 0 if generation == 0 else process.commits
        self.generations.append(members)
        self._later(0.1, self._meet, members)

    def say(self, worker, header, text=""):
        self.said.append(header)
        if header == "dismissed":
            self.processes[worker].commits = None
            self._later(0.5, self.exit, worker, 1)
        else:
            self._later(0.2, self._seek, worker, int(header.split()[1]))

    def kill(self, worker):
        self.processes[worker].is_frozen = True
        self._later(0.1, self.exit, worker)

    def log(self, text):
        self.lines.append(text)

    def end(self, reason):
        assert not self.is_over
        self.verdict, self.is_over = reason, True

    def _later(self, seconds, action, *arguments):
        when = self.time + seconds * self._chance.uniform(1, 1.2)
        entry = when, next(self._serial), arguments[0], lambda: action(*arguments)
        heapq.heappush(self._agenda, entry)

    def _connected(self, host):
        if host.name in self.down:
            self.logic.host_lost(host, "ssh failed")
        else:
            self.logic.host_checked(host)

    def _active(self, members):
        """Those that are at work in that generation, if it is the latest."""
        present = {w: self.processes[w] for w in members if w in self.processes}
        is_latest = members is self.members
        return [w for w, p in present.items() if is_latest and not (p.is_frozen or p.is_seeking)]

    def _seek(self, worker, generation):
        process = self.processes.get(worker)
        if worker in self.busy:
            self._later(1, self._seek, worker, generation)
        elif process and process.generation == generation and not process.is_frozen:
            process.is_seeking = True
            self.logic.seeks(worker)

    def _is_cut(self, members):
        hosts = {self.processes[worker].host for worker in members if worker in self.processes}
        return any(pair <= hosts for pair in self.cuts)

    def _meet(self, members):
        if self._active(members) != members or self._is_cut(members):
            self._later(FREEZE, self._lose, members, -1)
            return
        for worker in members:
            self.logic.met(worker)
        self._later(0.3, self._sync, members)

    def _sync(self, members):
        if self._active(members) == members:
            commits = self.processes[members[0]].commits
            for worker in members:
                self.processes[worker].commits = commits + self.commits_per_generation
                self.logic.synced(worker, commits)

    def _lose_if_cut(self, members):
        if self._is_cut(members):
            self._lose(members, -1)

    def _lose(self, members, culprit):
        for worker in self._active(members):
            self.logic.reported(worker, f"rank {culprit} is gone", culprit)
            self._seek(worker, len(self.generations) - 1)
