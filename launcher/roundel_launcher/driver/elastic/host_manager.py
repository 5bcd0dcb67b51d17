"""The hosts and workers of an elastic job: where workers start, and which hosts are blacklisted."""

import enum
import itertools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field

from roundel_launcher.common.hosts import Host, Slots
from roundel_launcher.driver.elastic.actions import Actions
from roundel_launcher.driver.spec import ElasticSpec

# Without --blacklist-cooldown-range, a host's cooldown doubles with each failure in a row, up to
# this many seconds. The longer limit is for a host on which the program fails, as on a bad GPU.
MAX_COOLDOWN = 60.0
MAX_COOLDOWN_AFTER_CRASH = 300.0


@dataclass(eq=False)
class Worker:
    number: int
    host: Host
    slot: int
    started_at: float
    # Its rank in the latest generation, if it is a member.
    rank: int | None = None
    is_initialized: bool = False
    has_state: bool = False
    # Each of these is infinite while it does not apply.
    waiting_since: float = math.inf  # It has asked for the next generation.
    stopped_since: float = math.inf  # A signal has stopped it.
    suspected_since: float = math.inf  # Another worker has lost it.
    dismissed_at: float = math.inf

    @property
    def is_active(self) -> bool:
        """It is neither dismissed nor gone."""
        return self.dismissed_at == math.inf

    @property
    def is_waiting(self) -> bool:
        return self.waiting_since < math.inf

    @property
    def is_ready(self) -> bool:
        return self.is_waiting and self.stopped_since == math.inf

    def __str__(self) -> str:
        rank = "" if self.rank is None else f"rank {self.rank}, "
        return f"worker {self.number} ({rank}{self.host})"


class Connection(enum.Enum):
    NONE = enum.auto()
    CONNECTING = enum.auto()
    CHECKED = enum.auto()
    READY = enum.auto()  # Its links to the others work, so it may get workers.


@dataclass
class HostState:
    slots: int = 0
    connection: Connection = Connection.NONE
    # Includes those that were dismissed but have not exited, since they still hold their GPUs.
    workers: list[Worker] = field(default_factory=list)
    failures: int = 0
    # Until then it gets no new workers. Those that it has stay, since they hold the state.
    blacklisted_until: float = -math.inf
    # Whether it has ever failed, other than by losing a worker while it was the job's only host.
    was_blacklisted: bool = False
    # Whether a scheduler has said that it is about to go.
    is_preempted: bool = False

    def takes_workers(self, now: float) -> bool:
        return self.slots > 0 and now >= self.blacklisted_until and not self.is_preempted


class HostManager:
    def __init__(
        self, spec: ElasticSpec, peer_timeout: float, actions: Actions, rng: random.Random
    ) -> None:
        # Retrying a host that freezes again costs only one peer timeout, so the wait can be short.
        self._max_cooldown = min(MAX_COOLDOWN, 2 * peer_timeout)
        self.states: dict[Host, HostState] = {}
        self.is_listed = False
        self._workers: dict[int, Worker] = {}
        self._spec = spec
        self._actions = actions
        self._rng = rng
        self._numbers = itertools.count()

    def list_hosts(self, slots: Slots) -> None:
        self.is_listed = True
        for host in {**self.states, **slots}:
            self.states.setdefault(host, HostState()).slots = slots.get(host, 0)

    def listed(self) -> list[Host]:
        return [host for host, state in self.states.items() if state.slots]

    def all_workers(self) -> list[Worker]:
        """All workers that have a process, the oldest first."""
        return list(self._workers.values())

    def ready_to_join(self) -> list[Worker]:
        return [w for w in self._workers.values() if w.is_active and w.rank is None and w.is_ready]

    def find(self, number: int) -> Worker | None:
        """None for one that was dismissed, whose events no longer count."""
        worker = self._workers.get(number)
        return worker if worker and worker.is_active else None

    def hosts(self, *connections: Connection) -> list[Host]:
        return [host for host, state in self.states.items() if state.connection in connections]

    def is_leaving(self, worker: Worker) -> bool:
        state = self.states[worker.host]
        return worker.slot >= state.slots or state.is_preempted

    def capacity(self, when: float = math.inf) -> int:
        """How many workers there can be by then, or ever."""
        return self._capacity(lambda state: state.blacklisted_until <= when)

    def capacity_without_retries(self) -> int:
        return self._capacity(lambda state: not state.was_blacklisted)

    def _capacity(self, is_open: Callable[[HostState], bool]) -> int:
        states = self.states.values()
        return sum(state.slots if is_open(state) else len(self._staying(state)) for state in states)

    def fill_slots(self, now: float, may_refill: bool = True) -> None:
        """Fill the free slots. Without `may_refill`, only those of hosts that never failed."""
        room = self._spec.max_ranks - sum(len(self._staying(s)) for s in self.states.values())
        for host, state in self.states.items():
            has_failed = state.failures and state.connection is Connection.READY
            if not state.takes_workers(now) or (has_failed and not may_refill):
                continue
            taken = {worker.slot for worker in state.workers}
            free = [slot for slot in range(state.slots) if slot not in taken][: max(0, room)]
            room -= len(free)
            if free and state.connection is Connection.NONE:
                state.connection = Connection.CONNECTING
                self._actions.connect(host)
            elif state.connection is Connection.READY:
                for slot in free:
                    self._start(host, slot, now)

    def release_idle_hosts(self, now: float) -> None:
        for host, state in self.states.items():
            if not state.workers and not state.takes_workers(now):
                self.drop(host)

    def kill(self, worker: Worker, now: float) -> None:
        worker.dismissed_at = now
        self._actions.kill(worker.number)

    def remove(self, number: int) -> None:
        if worker := self._workers.pop(number, None):
            worker.dismissed_at = -math.inf
            self.states[worker.host].workers.remove(worker)

    def drop(self, host: Host) -> None:
        state = self.states[host]
        for worker in list(state.workers):
            self.remove(worker.number)
        if state.connection is not Connection.NONE:
            state.connection, state.is_preempted = Connection.NONE, False
            self._actions.disconnect(host)

    def blacklist(self, host: Host, now: float, is_crash: bool = False) -> str:
        """Returns a clause for the log. Failures during a cooldown do not count again."""
        state = self.states[host]
        if now < state.blacklisted_until:
            return ""
        has_recovered = now >= state.blacklisted_until + MAX_COOLDOWN_AFTER_CRASH
        state.failures = 1 if has_recovered and not self._spec.cooldown else state.failures + 1
        doubled = 2 ** min(state.failures - 1, 12)
        if self._spec.cooldown:
            shortest, longest = self._spec.cooldown
            seconds = min(longest, shortest * (doubled + self._rng.random()))
        elif state.is_preempted:
            seconds = MAX_COOLDOWN_AFTER_CRASH  # It may take minutes to shut down.
        else:
            limit = MAX_COOLDOWN_AFTER_CRASH if is_crash else self._max_cooldown
            seconds = min(limit, doubled)
        state.blacklisted_until, state.was_blacklisted = now + seconds, True
        return f"; {host} gets no new workers for {seconds:.0f} s"

    def blacklist_for_worker(self, host: Host, now: float, may_recur: bool) -> str:
        """As `blacklist`, after one worker is lost. A job's only host gets another at once."""
        if self.listed() != [host] or self._spec.cooldown:
            return self.blacklist(host, now, is_crash=may_recur)
        state = self.states[host]
        if now >= state.blacklisted_until:
            is_streak = may_recur and now < state.blacklisted_until + MAX_COOLDOWN
            state.failures = state.failures + 1 if is_streak else 1
            state.blacklisted_until = now + min(MAX_COOLDOWN, 2 ** min(state.failures - 1, 12) - 1)
        return ""

    def _staying(self, state: HostState) -> list[Worker]:
        return [w for w in state.workers if w.is_active and not self.is_leaving(w)]

    def _start(self, host: Host, slot: int, now: float) -> None:
        worker = Worker(next(self._numbers), host, slot, now)
        self._workers[worker.number] = worker
        self.states[host].workers.append(worker)
        self._actions.start(worker.number, host, slot)
