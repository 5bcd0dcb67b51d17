"""Decides who is in each generation of the job, with no thread, socket or clock of its own.

Events only take notes, and `advance` acts on them. A generation is seated when all members of the
last one that are still in the job have asked for it, so no two can ever train at once.
"""

import math
import random
import signal
from collections.abc import Callable, Collection
from dataclasses import dataclass

from roundel_launcher.cli.elastic_flags import Elasticity
from roundel_launcher.common.hosts import Host, Slots
from roundel_launcher.common.signals import shell_status
from roundel_launcher.common.text import counted
from roundel_launcher.driver.elastic import log_lines as wording
from roundel_launcher.driver.elastic.effects import Effects
from roundel_launcher.driver.elastic.generation import Generation
from roundel_launcher.driver.elastic.host_manager import Roster, Worker
from roundel_launcher.driver.elastic.link_checker import SECONDS_TO_GATHER, Admission
from roundel_launcher.driver.elastic.progress import MOST_SETBACKS, Progress
from roundel_launcher.network.links import Cut

SECONDS_TO_LEAVE = 10.0
# What ends a process through no fault of its program's.
OUTSIDE_STATUSES = {128 + number for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP)}


@dataclass(frozen=True)
class Patience:
    """In seconds: for a frozen worker, and for a new worker's first `init`."""

    freeze: float
    start: float


class Membership:
    def __init__(
        self,
        rules: Elasticity,
        first_size: int,
        patience: Patience,
        effects: Effects,
        now: Callable[[], float],
        chance: random.Random,
    ) -> None:
        self._rules = rules
        self._first_size = first_size
        self._patience = patience
        self._effects = effects
        self._now = now
        self._roster = Roster(rules, patience.freeze, effects, chance)
        self._admission = Admission(self._roster, effects)
        self._progress = Progress()
        self._current = Generation(-1, [], now(), effects)
        self._resets = 0
        self._has_anyone_exited = self._has_anyone_sought = False
        self._short_since = math.inf
        self._is_shortage_told = False
        # A member has come to its program's end. Any that still regroup are about to as well.
        self._is_finishing = False
        self._is_over = False

    def hosts_listed(self, slots: Slots) -> None:
        self._roster.list_hosts(slots)

    def host_checked(self, host: Host) -> None:
        self._admission.apply(host, self._now())

    def host_lost(self, host: Host, reason: str) -> None:
        has_members = any(worker.host == host for worker in self._current.members())
        self._roster.drop(host)
        reason += self._roster.bar(host, self._now())
        if has_members:
            self._cast_out(f"{host} was lost: {reason}")
        else:
            self._effects.log(f"{host} cannot be used: {reason}")

    def host_preempted(self, host: Host) -> None:
        self._roster.sites[host].is_preempted = True
        self._roster.bar(host, self._now())

    def surveyed(self, cuts: Collection[Cut]) -> None:
        for host, reason in self._admission.conclude(cuts, self._current).items():
            self.host_lost(host, reason)

    def seeks(self, number: int) -> None:
        self._has_anyone_sought = True
        if worker := self._roster.find(number):
            worker.seeking, worker.blamed = min(worker.seeking, self._now()), math.inf
        if member := self._member(number):
            self._current.end(self._now())
            if not member.has_met:
                self.reported(number, text := f"{member} could not meet the others")
                self._current.void(text, self._now())

    def met(self, number: int) -> None:
        if member := self._member(number):
            member.has_met, member.blamed = True, math.inf
            member.has_state |= self._progress.commits is None

    def synced(self, number: int, commits: int) -> None:
        if member := self._member(number):
            member.has_state = True
            self._progress.note_commits(commits)

    def reported(self, number: int, text: str, culprit: int = -1) -> None:
        """A worker had an error, which it may blame on the rank `culprit`."""
        if self._member(number):
            self._current.trouble = self._current.trouble or wording.gist(text)
            if 0 <= culprit < len(self._current.seated):
                suspect = self._current.seated[culprit]
                suspect.blamed = min(suspect.blamed, self._now())

    def stopped(self, number: int, is_stopped: bool) -> None:
        if worker := self._roster.find(number):
            worker.stopped = self._now() if is_stopped else math.inf

    def exited(self, number: int, code: int, is_oom: bool, text: str) -> None:
        self._has_anyone_exited = True
        worker = self._roster.find(number)
        self._roster.remove(number)
        if worker is None:
            return
        is_own_fault = is_oom or shell_status(code) not in OUTSIDE_STATUSES
        text = f"{worker} {text}"
        if code or worker.rank is None:
            text += self._roster.bar_for_worker(worker.host, self._now(), is_own_fault)
        if worker.rank is None:
            if self._has_anyone_sought:
                self._effects.log(f"before it had joined, {text}")
            return
        self._current.lose_member(text)
        self._current.has_crashed |= is_own_fault
        if code:
            self._current.void(text, self._now())
        elif not self._roster.is_leaving(worker):
            self._is_finishing = True

    def advance(self) -> None:
        for step in (self._weed_out, self._end_if_none_can_go_on, self._staff, self._regroup):
            if not self._is_over:
                step()

    def _member(self, number: int) -> Worker | None:
        worker = self._roster.find(number)
        return worker if worker and worker.rank is not None else None

    def _cast_out(self, text: str) -> None:
        self._current.has_outcast = True
        self._current.lose_member(text)
        self._current.void(text, self._now())

    def _weed_out(self) -> None:
        now = self._now()
        for worker in self._roster.everyone():
            if not worker.is_in:
                if now - worker.dismissed >= SECONDS_TO_LEAVE:
                    self._roster.kill(worker, now)
            elif worker.rank is None and (self._roster.is_leaving(worker) or not self._is_open()):
                self._roster.kill(worker, now)
            elif offence := self._offence_of(worker, now):
                self._roster.kill(worker, now)
                text = f"{worker} {offence}" + self._roster.bar_for_worker(worker.host, now, False)
                if worker.rank is None:
                    self._effects.log(f"before it had joined, {text}")
                else:
                    self._cast_out(text)

    def _offence_of(self, worker: Worker, now: float) -> str:
        freeze, ended = self._patience.freeze, self._current.ended
        if now - worker.stopped >= freeze:
            return f"was frozen for {freeze:g} s"
        if worker.is_seeking or self._current.number < 0:
            return ""
        if worker.rank is None:
            return "was too slow (--start-timeout)" * (now - worker.started > self._patience.start)
        if now - max(worker.blamed, ended) >= freeze:
            return "was lost by the others, and stayed silent"
        # One that nobody misses may be busy, with validation or a checkpoint.
        is_overdue = now - ended >= max(self._rules.timeout, min(freeze, self._patience.start))
        return "did not come to regroup (--elastic-timeout)" * is_overdue

    def _end_if_none_can_go_on(self) -> None:
        current, members = self._current, self._current.members()
        if current.number < 0:
            is_idle = not self._roster.everyone() and not self._admission.is_a_host_coming()
            if self._has_anyone_exited and not self._has_anyone_sought and is_idle:
                self._end(None)
        elif not members and not current.has_outcast:
            self._end(None)
        elif not members and self._is_finishing:
            self._end("a rank was lost as the others finished")
        elif all(worker.is_seeking and not worker.has_state for worker in members):
            self._end("no worker that holds its state is left")

    def _end(self, reason: str | None) -> None:
        self._is_over = True
        self._effects.end(reason and wording.with_news(reason, self._current.story()))

    def _may_reset(self) -> bool:
        return self._rules.reset_limit is None or self._resets < self._rules.reset_limit

    def _is_open(self) -> bool:
        """To new workers."""
        return self._current.number < 0 or (self._may_reset() and not self._is_finishing)

    def _staff(self) -> None:
        self._roster.release_idle_hosts(self._now())
        if self._is_open() and not self._current.is_dwindling():
            self._roster.staff(self._now(), may_refill=self._has_anyone_sought)
            self._admission.survey_new_hosts(self._now())

    def _regroup(self) -> None:
        current, members = self._current, self._current.members()
        if current.is_dwindling():
            return
        staying = [w for w in members if self._is_finishing or not self._roster.is_leaving(w)]
        newcomers = self._roster.applicants()[: max(0, self._rules.most_ranks - len(staying))]
        # If all that hold the state are to leave, one stays until it has handed it over.
        needs_courier = bool(members) and not any(worker.has_state for worker in staying)
        count = len(staying) + len(newcomers)
        if current.is_working() and needs_courier and count < self._needed():
            self._wait(count)
        elif current.is_working():
            self._short_since, self._is_shortage_told = math.inf, False
            if newcomers and self._have_gathered(newcomers):
                current.announce_change("added" if staying == members else "mixed")
            elif staying != members and not needs_courier:
                current.announce_change("mixed" if newcomers else "removed")
        elif not all(worker.is_ready for worker in members) or self._admission.doubts(current):
            return
        elif reason := self._reason_to_give_up({*staying, *newcomers} != {*current.seated}):
            self._end(reason)
        elif count < self._needed():
            self._dismiss_all_but(members if needs_courier else staying)
            self._wait(count)
        elif current.number >= 0 or self._have_gathered(newcomers):
            courier = [worker for worker in members if worker.has_state][:needs_courier]
            self._dismiss_all_but(courier + staying)
            self._seat(courier + staying + newcomers)

    def _needed(self) -> int:
        if self._current.number < 0:
            return self._first_size
        return 1 if self._is_finishing else self._rules.fewest_ranks

    def _have_gathered(self, newcomers: list[Worker]) -> bool:
        is_starting = any(w.rank is None and not w.is_seeking for w in self._roster.everyone())
        is_anyone_coming = is_starting or self._admission.is_a_host_coming()
        waited = self._now() - max(worker.seeking for worker in newcomers)
        return waited >= SECONDS_TO_GATHER or not is_anyone_coming

    def _reason_to_give_up(self, is_reset: bool) -> str:
        current = self._current
        if current.number >= 0 and is_reset and not self._may_reset():
            return f"its ranks have changed as often as --reset-limit {self._resets} allows"
        if current.is_setback() and self._progress.is_stuck(current.ended - current.began):
            return f"it has failed {MOST_SETBACKS} times without getting any further"
        return ""

    def _dismiss_all_but(self, kept: list[Worker]) -> None:
        for worker in self._current.members():
            if worker not in kept:
                reason = wording.departure(worker.host, self._roster.sites[worker.host])
                worker.dismissed = self._now()
                self._effects.say(worker.number, "dismissed", reason)
                self._current.news += [reason] * (reason not in self._current.news)

    def _wait(self, count: int) -> None:
        now, roster, timeout = self._now(), self._roster, self._rules.timeout
        self._short_since = min(self._short_since, now)
        lack = f"it needs {counted(self._needed(), 'rank')}"
        are_coming, possible = roster.capacity(now) >= self._needed(), roster.capacity()
        if self._current.number < 0 and self._rules.cooldown is None:
            # Nothing is lost yet, and a misspelt host should not take minutes to be reported.
            possible = roster.capacity_without_retries()
        # If no host of a script's can even start the program, the next ones will be no better.
        has_all_failed = bool(roster.listed()) and not possible and not self._has_anyone_sought
        if has_all_failed or (self._rules.discovery_script is None and possible < self._needed()):
            self._end(f"{lack}, but its hosts have room for {possible}")
        elif (are_coming or self._has_anyone_exited) and not self._has_anyone_sought:
            self._short_since = math.inf  # The program may have much to do before its `init`.
        elif now - self._short_since >= timeout + are_coming * self._patience.start:
            self._end(f"{lack}, but has had {count} for {timeout:g} s (--elastic-timeout)")
        elif not are_coming and not self._is_shortage_told and roster.is_listed:
            self._is_shortage_told = True
            text = wording.shortage(count, self._needed(), timeout)
            self._effects.log(wording.with_news(text, self._current.story()))

    def _seat(self, lineup: list[Worker]) -> None:
        last, news = self._current, self._current.story()
        self._progress.note_generation(last.ended - last.began, last.is_setback())
        places: dict[Host, list[Worker]] = {}
        # Programs spread their state from rank 0.
        for worker in sorted(lineup, key=lambda worker: not worker.has_state):
            places.setdefault(worker.host, []).append(worker)
        seated = [worker for own in places.values() for worker in own]
        if last.number >= 0 and set(seated) != set(last.seated):
            self._resets += 1
            news += wording.arrivals([worker for worker in seated if worker.rank is None])
        self._current = Generation(last.number + 1, seated, self._now(), self._effects)
        self._short_since, self._is_shortage_told = math.inf, False
        numbers = {host: [worker.number for worker in own] for host, own in places.items()}
        self._effects.seat(last.number + 1, numbers)
        if news or last.number < 0:
            self._effects.log(wording.with_news(wording.generation(last.number + 1, numbers), news))
