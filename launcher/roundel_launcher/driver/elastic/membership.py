"""Decides who is in each generation of the job, with no thread, socket or clock of its own.

The event methods only record, and `advance` acts. A generation starts only when every remaining
member of the last one has asked for it, so two can never train at once.

A *member* is a worker with a rank in the current generation. To *regroup* is to form the next
generation. A *reset* is a regrouping that changes the set of workers, as in --reset-limit.
"""

import math
import random
import signal
from collections.abc import Callable, Collection
from dataclasses import dataclass

from roundel_launcher.common.hosts import Host, Slots
from roundel_launcher.common.signals import shell_status
from roundel_launcher.common.text import counted
from roundel_launcher.driver.elastic import log_lines
from roundel_launcher.driver.elastic.actions import Actions
from roundel_launcher.driver.elastic.generation import MAX_FAILURES, Generation, Progress
from roundel_launcher.driver.elastic.host_manager import HostManager, Worker
from roundel_launcher.driver.elastic.link_checker import GATHER_SECONDS, LinkChecker
from roundel_launcher.driver.spec import ElasticSpec
from roundel_launcher.network.links import BrokenLink

EXIT_TIMEOUT = 10.0
# The statuses of a process that was killed from outside, through no fault of the program.
OUTSIDE_STATUSES = {128 + number for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP)}


@dataclass(frozen=True)
class Timeouts:
    """In seconds: for a frozen worker, and for a new worker's first `init`."""

    freeze: float
    start: float


class Membership:
    def __init__(
        self,
        spec: ElasticSpec,
        first_size: int,
        timeouts: Timeouts,
        actions: Actions,
        now: Callable[[], float],
        rng: random.Random,
    ) -> None:
        self._spec = spec
        self._first_size = first_size
        self._timeouts = timeouts
        self._actions = actions
        self._now = now
        self._hosts = HostManager(spec, timeouts.freeze, actions, rng)
        self._link_checker = LinkChecker(self._hosts, actions)
        self._progress = Progress()
        self._current = Generation(-1, [], now(), actions)
        self._resets = 0
        self._has_anyone_exited = self._has_anyone_called_init = False
        self._short_since = math.inf
        self._is_shortage_logged = False
        # A member has exited with 0, so any that still regroup are about to finish too.
        self._is_finishing = False
        self._is_over = False

    def hosts_listed(self, slots: Slots) -> None:
        self._hosts.list_hosts(slots)

    def host_checked(self, host: Host) -> None:
        self._link_checker.add(host, self._now())

    def host_lost(self, host: Host, reason: str) -> None:
        has_members = any(worker.host == host for worker in self._current.members())
        self._hosts.drop(host)
        reason += self._hosts.blacklist(host, self._now())
        if has_members:
            self._evict(f"{host} was lost: {reason}")
        else:
            self._actions.log(f"{host} cannot be used: {reason}")

    def host_preempted(self, host: Host) -> None:
        self._hosts.states[host].is_preempted = True
        self._hosts.blacklist(host, self._now())

    def links_checked(self, links: Collection[BrokenLink]) -> None:
        for host, reason in self._link_checker.conclude(links, self._current).items():
            self.host_lost(host, reason)

    def join_requested(self, number: int) -> None:
        self._has_anyone_called_init = True
        if worker := self._hosts.find(number):
            worker.waiting_since = min(worker.waiting_since, self._now())
            worker.suspected_since = math.inf
        if member := self._member(number):
            self._current.end(self._now())
            if not member.is_initialized:
                self.failed(number, text := f"{member} could not meet the others")
                self._current.abort(text, self._now())

    def initialized(self, number: int) -> None:
        if member := self._member(number):
            member.is_initialized, member.suspected_since = True, math.inf
            member.has_state |= self._progress.commits is None

    def synced(self, number: int, commits: int) -> None:
        if member := self._member(number):
            member.has_state = True
            self._progress.note_commits(commits)

    def failed(self, number: int, text: str, culprit: int = -1) -> None:
        """A worker had an error, which it may blame on the rank `culprit`."""
        if self._member(number):
            self._current.first_error = self._current.first_error or log_lines.headline(text)
            if 0 <= culprit < len(self._current.workers):
                suspect = self._current.workers[culprit]
                suspect.suspected_since = min(suspect.suspected_since, self._now())

    def stopped(self, number: int, is_stopped: bool) -> None:
        if worker := self._hosts.find(number):
            worker.stopped_since = self._now() if is_stopped else math.inf

    def exited(self, number: int, code: int, is_oom: bool, text: str) -> None:
        self._has_anyone_exited = True
        worker = self._hosts.find(number)
        self._hosts.remove(number)
        if worker is None:
            return
        is_own_fault = is_oom or shell_status(code) not in OUTSIDE_STATUSES
        text = f"{worker} {text}"
        if code or worker.rank is None:
            text += self._hosts.blacklist_for_worker(worker.host, self._now(), is_own_fault)
        if worker.rank is None:
            if self._has_anyone_called_init:
                self._actions.log(f"before it had joined, {text}")
            return
        self._current.lose_member(text)
        self._current.has_crashed |= is_own_fault
        if code:
            self._current.abort(text, self._now())
        elif not self._hosts.is_leaving(worker):
            self._is_finishing = True

    def advance(self) -> None:
        for step in (self._kill_unwanted, self._end_if_over, self._fill_slots, self._regroup):
            if not self._is_over:
                step()

    def _member(self, number: int) -> Worker | None:
        worker = self._hosts.find(number)
        return worker if worker and worker.rank is not None else None

    def _evict(self, text: str) -> None:
        self._current.has_evicted = True
        self._current.lose_member(text)
        self._current.abort(text, self._now())

    def _kill_unwanted(self) -> None:
        now = self._now()
        for worker in self._hosts.all_workers():
            if not worker.is_active:
                if now - worker.dismissed_at >= EXIT_TIMEOUT:
                    self._hosts.kill(worker, now)
            elif worker.rank is None and (self._hosts.is_leaving(worker) or not self._is_open()):
                self._hosts.kill(worker, now)
            elif reason := self._eviction_reason(worker, now):
                self._hosts.kill(worker, now)
                text = f"{worker} {reason}"
                text += self._hosts.blacklist_for_worker(worker.host, now, may_recur=False)
                if worker.rank is None:
                    self._actions.log(f"before it had joined, {text}")
                else:
                    self._evict(text)

    def _eviction_reason(self, worker: Worker, now: float) -> str:
        freeze, ended = self._timeouts.freeze, self._current.ended
        if now - worker.stopped_since >= freeze:
            return f"was frozen for {freeze:g} s"
        if worker.is_waiting or self._current.number < 0:
            return ""
        if worker.rank is None:
            is_late = now - worker.started_at > self._timeouts.start
            return "was too slow (--start-timeout)" * is_late
        if now - max(worker.suspected_since, ended) >= freeze:
            return "was lost by the others, and stayed silent"
        # A worker that no peer has reported lost may be busy, with validation or a checkpoint.
        is_overdue = now - ended >= max(self._spec.timeout, min(freeze, self._timeouts.start))
        return "did not come to regroup (--elastic-timeout)" * is_overdue

    def _end_if_over(self) -> None:
        current, members = self._current, self._current.members()
        if current.number < 0:
            is_idle = not self._hosts.all_workers() and not self._link_checker.is_a_host_coming()
            if self._has_anyone_exited and not self._has_anyone_called_init and is_idle:
                self._end(None)
        elif not members and not current.has_evicted:
            self._end(None)
        elif not members and self._is_finishing:
            self._end("a rank was lost as the others finished")
        elif all(worker.is_waiting and not worker.has_state for worker in members):
            self._end("no worker that holds its state is left")

    def _end(self, reason: str | None) -> None:
        self._is_over = True
        self._actions.end(reason and log_lines.with_reasons(reason, self._current.reasons()))

    def _may_reset(self) -> bool:
        return self._spec.reset_limit is None or self._resets < self._spec.reset_limit

    def _is_open(self) -> bool:
        """Whether the job takes new workers."""
        return self._current.number < 0 or (self._may_reset() and not self._is_finishing)

    def _fill_slots(self) -> None:
        self._hosts.release_idle_hosts(self._now())
        if self._is_open() and not self._current.may_be_exiting():
            self._hosts.fill_slots(self._now(), may_refill=self._has_anyone_called_init)
            self._link_checker.check_new_hosts(self._now())

    def _regroup(self) -> None:
        current, members = self._current, self._current.members()
        if current.may_be_exiting():
            return
        staying = [w for w in members if self._is_finishing or not self._hosts.is_leaving(w)]
        new_workers = self._hosts.ready_to_join()[: max(0, self._spec.max_ranks - len(staying))]
        # If all that hold the state are to leave, one stays as a donor for the next generation.
        needs_donor = bool(members) and not any(worker.has_state for worker in staying)
        count = len(staying) + len(new_workers)
        if current.is_running() and needs_donor and count < self._needed():
            self._wait(count)
        elif current.is_running():
            self._short_since, self._is_shortage_logged = math.inf, False
            if new_workers and self._have_gathered(new_workers):
                current.announce_change("added" if staying == members else "mixed")
            elif staying != members and not needs_donor:
                current.announce_change("mixed" if new_workers else "removed")
        elif not all(w.is_ready for w in members) or self._link_checker.check_after_error(current):
            return
        elif reason := self._reason_to_give_up({*staying, *new_workers} != {*current.workers}):
            self._end(reason)
        elif count < self._needed():
            self._dismiss_all_but(members if needs_donor else staying)
            self._wait(count)
        elif current.number >= 0 or self._have_gathered(new_workers):
            donor = [worker for worker in members if worker.has_state][:needs_donor]
            self._dismiss_all_but(donor + staying)
            self._start_generation(donor + staying + new_workers)

    def _needed(self) -> int:
        if self._current.number < 0:
            return self._first_size
        return 1 if self._is_finishing else self._spec.min_ranks

    def _have_gathered(self, new_workers: list[Worker]) -> bool:
        is_starting = any(w.rank is None and not w.is_waiting for w in self._hosts.all_workers())
        is_anyone_coming = is_starting or self._link_checker.is_a_host_coming()
        waited = self._now() - max(worker.waiting_since for worker in new_workers)
        return waited >= GATHER_SECONDS or not is_anyone_coming

    def _reason_to_give_up(self, is_reset: bool) -> str:
        current = self._current
        if current.number >= 0 and is_reset and not self._may_reset():
            return f"its ranks have changed as often as --reset-limit {self._resets} allows"
        if current.is_programs_failure() and self._progress.is_stuck(current.ended - current.began):
            return f"it has failed {MAX_FAILURES} times without getting any further"
        return ""

    def _dismiss_all_but(self, kept: list[Worker]) -> None:
        for worker in self._current.members():
            if worker not in kept:
                reason = log_lines.departure(worker.host, self._hosts.states[worker.host])
                worker.dismissed_at = self._now()
                self._actions.notify(worker.number, "dismissed", reason)
                self._current.changes += [reason] * (reason not in self._current.changes)

    def _wait(self, count: int) -> None:
        now, hosts, timeout = self._now(), self._hosts, self._spec.timeout
        self._short_since = min(self._short_since, now)
        lack = f"it needs {counted(self._needed(), 'rank')}"
        are_coming, possible = hosts.capacity(now) >= self._needed(), hosts.capacity()
        if self._current.number < 0 and self._spec.cooldown is None:
            # Nothing is lost yet, and a misspelt host should not take minutes to be reported.
            possible = hosts.capacity_without_retries()
        # If no discovered host can even start the program, later ones will be no better.
        has_all_failed = bool(hosts.listed()) and not possible and not self._has_anyone_called_init
        if has_all_failed or (self._spec.discovery_script is None and possible < self._needed()):
            self._end(f"{lack}, but its hosts have room for {possible}")
        elif (are_coming or self._has_anyone_exited) and not self._has_anyone_called_init:
            self._short_since = math.inf  # The program may have much to do before its `init`.
        elif now - self._short_since >= timeout + are_coming * self._timeouts.start:
            self._end(f"{lack}, but has had {count} for {timeout:g} s (--elastic-timeout)")
        elif not are_coming and not self._is_shortage_logged and hosts.is_listed:
            self._is_shortage_logged = True
            text = log_lines.shortage(count, self._needed(), timeout)
            self._actions.log(log_lines.with_reasons(text, self._current.reasons()))

    def _start_generation(self, members: list[Worker]) -> None:
        last, reasons = self._current, self._current.reasons()
        self._progress.note_generation(last.ended - last.began, last.is_programs_failure())
        by_host: dict[Host, list[Worker]] = {}
        # Programs spread their state from rank 0.
        for worker in sorted(members, key=lambda worker: not worker.has_state):
            by_host.setdefault(worker.host, []).append(worker)
        ordered = [worker for own in by_host.values() for worker in own]
        if last.number >= 0 and set(ordered) != set(last.workers):
            self._resets += 1
            reasons += log_lines.arrivals([worker for worker in ordered if worker.rank is None])
        self._current = Generation(last.number + 1, ordered, self._now(), self._actions)
        self._short_since, self._is_shortage_logged = math.inf, False
        numbers = {host: [worker.number for worker in own] for host, own in by_host.items()}
        self._actions.start_generation(last.number + 1, numbers)
        if reasons or last.number < 0:
            line = log_lines.generation(last.number + 1, numbers)
            self._actions.log(log_lines.with_reasons(line, reasons))
