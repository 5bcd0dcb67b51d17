"""The hosts and workers of an elastic job: where workers are started, and where not for now."""

import enum
import itertools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field

from roundel_launcher.cli.elastic_flags import Elasticity
from roundel_launcher.common.hosts import Host, Slots
from roundel_launcher.driver.elastic.effects import Effects

# Without --blacklist-cooldown-range, a host's pause doubles with each failure in a row, up to these
# many seconds. The longer one is for a host on which the program itself fails, as on a bad GPU.
LONGEST_BACK_OFF = 60.0
LONGEST_BACK_OFF_AFTER_CRASHES = 300.0


@dataclass(eq=False)
class Worker:
    number: int
    host: Host
    slot: int
    started: float
    # Its rank in the latest generation, if it is a member.
    rank: int | None = None
    has_met: bool = False
    has_state: bool = False
    # Since when. They are infinite for a worker to which they do not apply.
    seeking: float = math.inf
    stopped: float = math.inf
    blamed: float = math.inf
    dismissed: float = math.inf

    @property
    def is_in(self) -> bool:
        """It is neither dismissed nor gone."""
        return self.dismissed == math.inf

    @property
    def is_seeking(self) -> bool:
        return self.seeking < math.inf

    @property
    def is_ready(self) -> bool:
        return self.is_seeking and self.stopped == math.inf

    def __str__(self) -> str:
        rank = "" if self.rank is None else f"rank {self.rank}, "
        return f"worker {self.number} ({rank}{self.host})"


class Link(enum.Enum):
    NONE = enum.auto()
    CONNECTING = enum.auto()
    CHECKED = enum.auto()
    SURVEYED = enum.auto()  # It reaches the others, and may get workers.


@dataclass
class Site:
    slots: int = 0
    link: Link = Link.NONE
    # With those that were dismissed but have not ended, since they still hold their slots' devices.
    workers: list[Worker] = field(default_factory=list)
    failures: int = 0
    # Until then it gets no new workers. Those that it has stay, since they hold the state.
    barred_until: float = -math.inf
    # Whether it has ever failed, other than by losing a worker while it was the job's only host.
    was_barred: bool = False
    # Whether a scheduler has said that it is about to go.
    is_preempted: bool = False

    def takes_workers(self, now: float) -> bool:
        return self.slots > 0 and now >= self.barred_until and not self.is_preempted


class Roster:
    def __init__(
        self, rules: Elasticity, peer_timeout: float, effects: Effects, chance: random.Random
    ) -> None:
        # A host that freezes or is cut off again costs the job one peer timeout, and no more.
        self._longest_back_off = min(LONGEST_BACK_OFF, 2 * peer_timeout)
        self.sites: dict[Host, Site] = {}
        self.is_listed = False
        self._workers: dict[int, Worker] = {}
        self._rules = rules
        self._effects = effects
        self._chance = chance
        self._numbers = itertools.count()

    def list_hosts(self, slots: Slots) -> None:
        self.is_listed = True
        for host in {**self.sites, **slots}:
            self.sites.setdefault(host, Site()).slots = slots.get(host, 0)

    def listed(self) -> list[Host]:
        return [host for host, site in self.sites.items() if site.slots]

    def everyone(self) -> list[Worker]:
        """All that have a process, the oldest first."""
        return list(self._workers.values())

    def applicants(self) -> list[Worker]:
        return [w for w in self._workers.values() if w.is_in and w.rank is None and w.is_ready]

    def find(self, number: int) -> Worker | None:
        """None for one that was dismissed, whose word counts no more."""
        worker = self._workers.get(number)
        return worker if worker and worker.is_in else None

    def hosts(self, *links: Link) -> list[Host]:
        return [host for host, site in self.sites.items() if site.link in links]

    def is_leaving(self, worker: Worker) -> bool:
        site = self.sites[worker.host]
        return worker.slot >= site.slots or site.is_preempted

    def capacity(self, when: float = math.inf) -> int:
        """How many workers there can be by then, or ever."""
        return self._capacity(lambda site: site.barred_until <= when)

    def capacity_without_retries(self) -> int:
        return self._capacity(lambda site: not site.was_barred)

    def _capacity(self, is_open: Callable[[Site], bool]) -> int:
        sites = self.sites.values()
        return sum(site.slots if is_open(site) else len(self._staying(site)) for site in sites)

    def staff(self, now: float, may_refill: bool = True) -> None:
        """Fill the free slots. Without `may_refill`, only those of hosts that never failed."""
        room = self._rules.most_ranks - sum(len(self._staying(s)) for s in self.sites.values())
        for host, site in self.sites.items():
            has_failed = site.failures and site.link is Link.SURVEYED
            if not site.takes_workers(now) or (has_failed and not may_refill):
                continue
            taken = {worker.slot for worker in site.workers}
            free = [slot for slot in range(site.slots) if slot not in taken][: max(0, room)]
            room -= len(free)
            if free and site.link is Link.NONE:
                site.link = Link.CONNECTING
                self._effects.connect(host)
            elif site.link is Link.SURVEYED:
                for slot in free:
                    self._start(host, slot, now)

    def release_idle_hosts(self, now: float) -> None:
        for host, site in self.sites.items():
            if not site.workers and not site.takes_workers(now):
                self.drop(host)

    def kill(self, worker: Worker, now: float) -> None:
        worker.dismissed = now
        self._effects.kill(worker.number)

    def remove(self, number: int) -> None:
        if worker := self._workers.pop(number, None):
            worker.dismissed = -math.inf
            self.sites[worker.host].workers.remove(worker)

    def drop(self, host: Host) -> None:
        site = self.sites[host]
        for worker in list(site.workers):
            self.remove(worker.number)
        if site.link is not Link.NONE:
            site.link, site.is_preempted = Link.NONE, False
            self._effects.disconnect(host)

    def bar(self, host: Host, now: float, is_crash: bool = False) -> str:
        """Returns the end of a sentence. Failures that come together count as one."""
        site = self.sites[host]
        if now < site.barred_until:
            return ""
        has_recovered = now >= site.barred_until + LONGEST_BACK_OFF_AFTER_CRASHES
        site.failures = 1 if has_recovered and not self._rules.cooldown else site.failures + 1
        doubled = 2 ** min(site.failures - 1, 12)
        if self._rules.cooldown:
            shortest, longest = self._rules.cooldown
            seconds = min(longest, shortest * (doubled + self._chance.random()))
        elif site.is_preempted:
            seconds = LONGEST_BACK_OFF_AFTER_CRASHES  # It may take minutes to shut down.
        else:
            longest_pause = LONGEST_BACK_OFF_AFTER_CRASHES if is_crash else self._longest_back_off
            seconds = min(longest_pause, doubled)
        site.barred_until, site.was_barred = now + seconds, True
        return f"; {host} gets no new workers for {seconds:.0f} s"

    def bar_for_worker(self, host: Host, now: float, may_recur: bool) -> str:
        """As `bar`, for the loss of one worker. A job's only host gets the next one at once."""
        if self.listed() != [host] or self._rules.cooldown:
            return self.bar(host, now, is_crash=may_recur)
        site = self.sites[host]
        if now >= site.barred_until:
            is_streak = may_recur and now < site.barred_until + LONGEST_BACK_OFF
            site.failures = site.failures + 1 if is_streak else 1
            site.barred_until = now + min(LONGEST_BACK_OFF, 2 ** min(site.failures - 1, 12) - 1)
        return ""

    def _staying(self, site: Site) -> list[Worker]:
        return [w for w in site.workers if w.is_in and not self.is_leaving(w)]

    def _start(self, host: Host, slot: int, now: float) -> None:
        worker = Worker(next(self._numbers), host, slot, now)
        self._workers[worker.number] = worker
        self.sites[host].workers.append(worker)
        self._effects.start(worker.number, host, slot)
