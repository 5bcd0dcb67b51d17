"""Decides who is in each generation of the job, with no thread, socket or clock of its own.

Events only take notes, and `advance` acts on them. A generation is seated when all members of the
last one that are still alive have asked for it, so no two can ever train at once.
"""

import math
import random
import signal
from collections.abc import Callable, Collection
from dataclasses import dataclass

from roundel_launcher.elastic import survey, wording
from roundel_launcher.elastic.effects import Effects
from roundel_launcher.elastic.flags import Elasticity
from roundel_launcher.elastic.progress import MOST_SETBACKS, Progress
from roundel_launcher.elastic.roster import Link, Roster, Worker
from roundel_launcher.hosts import Host, Slots

# How long those who are ready wait for others that started with them, to save a regrouping.
SECONDS_TO_GATHER = 5.0
SECONDS_TO_LEAVE = 10.0
# What ends a process through no fault of its program's.
OUTSIDE_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP)


@dataclass(frozen=True)
class Patience:
    """In seconds: for a frozen worker, and for a new worker's first `init`."""

    freeze: float
    start: float


@dataclass
class Generation:
    number: int
    began: float
    # In the order of their ranks, with those that have gone since.
    seated: list[Worker]
    # When a member was lost, or the first one sought a new seat.
    ended: float = math.inf
    is_void: bool = False
    is_change_announced: bool = False
    has_lost_member: bool = False
    # Whether a member was lost otherwise than by exiting.
    has_outcast: bool = False
    is_setback: bool = False
    # An error that members had. If they all live, the links are to be surveyed.
    trouble: str = ""
    is_surveyed: bool = False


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
        self._roster = Roster(rules, effects, chance)
        self._progress = Progress()
        self._current = Generation(-1, now(), [], ended=now())
        # What has happened since the last line about the membership.
        self._news: list[str] = []
        self._resets = 0
        self._has_anyone_exited = False
        self._has_anyone_sought = False
        self._surveyed: list[Host] = []
        self._short_since = math.inf
        self._is_shortage_told = False
        # A member has come to its program's end. Any that still regroup are about to as well.
        self._is_finishing = False
        self._is_over = False

    def hosts_listed(self, slots: Slots) -> None:
        self._roster.list_hosts(slots)

    def host_checked(self, host: Host) -> None:
        site = self._roster.sites[host]
        site.link, site.checked_at = Link.CHECKED, self._now()

    def host_lost(self, host: Host, reason: str) -> None:
        lost = [worker for worker in self._members() if worker.host == host]
        self._roster.drop(host)
        text = f"{host} {'was lost' if lost else 'cannot be used'}: {reason}"
        text += self._roster.bar(host, self._now())
        if lost:
            self._current.has_outcast = True
            self._lose(text)
        else:
            self._effects.log(text)

    def host_preempted(self, host: Host) -> None:
        self._roster.sites[host].is_preempted = True
        self._roster.bar(host, self._now())

    def surveyed(self, cuts: Collection[survey.Cut]) -> None:
        """Only a generation that has ended loses hosts here. One that works has the last word."""
        sites, members = self._roster.sites, self._members()
        present = [host for host in self._surveyed if sites[host].link is not Link.NONE]
        cuts = [cut for cut in cuts if cut.caller in present and cut.callee in present]
        self._surveyed = []

        def worth(host: Host) -> tuple[int, int, int]:
            own = [worker for worker in members if worker.host == host]
            return sum(worker.has_state for worker in own), sites[host].slots, -present.index(host)

        is_working = self._current.ended == math.inf
        for host, reason in survey.outcasts(cuts, worth).items():
            if not is_working or all(worker.host != host for worker in members):
                self.host_lost(host, reason)
        if not any(cut.caller == cut.callee for cut in cuts):  # Otherwise no call was made.
            for host in set(present) & set(self._roster.hosts(Link.CHECKED)):
                sites[host].link = Link.SURVEYED

    def seeks(self, number: int) -> None:
        self._has_anyone_sought = True
        if not (worker := self._heeded(number)):
            return
        worker.seeking, worker.blamed = min(worker.seeking, self._now()), math.inf
        if worker.rank is not None:
            self._current.ended = min(self._current.ended, self._now())
            if not worker.has_met:
                self._current.trouble = self._current.trouble or "the ranks could not meet"
                self._void(f"{worker} could not meet the others")

    def met(self, number: int) -> None:
        if (worker := self._heeded(number)) and worker.rank is not None:
            worker.has_met, worker.blamed = True, math.inf
            worker.has_state |= self._progress.commits is None

    def synced(self, number: int, commits: int) -> None:
        if (worker := self._heeded(number)) and worker.rank is not None:
            worker.has_state = True
            self._progress.note_commits(commits)

    def reported(self, number: int, text: str, culprit: int = -1) -> None:
        """A member had an error, which it may blame on the rank `culprit`."""
        if (worker := self._heeded(number)) and worker.rank is not None:
            self._current.trouble = self._current.trouble or wording.gist(text)
            if 0 <= culprit < len(self._current.seated):
                suspect = self._current.seated[culprit]
                suspect.blamed = min(suspect.blamed, self._now())

    def stopped(self, number: int, is_stopped: bool) -> None:
        if worker := self._heeded(number):
            worker.stopped = self._now() if is_stopped else math.inf

    def exited(self, number: int, code: int, is_oom: bool, text: str) -> None:
        if not (worker := self._roster.by_number.get(number)):
            return
        self._roster.remove(worker)
        self._has_anyone_exited = True
        if worker.dismissed < math.inf:
            return
        is_own_fault = is_oom or (-code not in OUTSIDE_SIGNALS and code != 128 + signal.SIGKILL)
        text = f"{worker} {text}"
        if code or worker.rank is None:
            text += self._roster.bar_for_worker(worker.host, self._now(), is_own_fault)
        if worker.rank is not None:
            self._current.is_setback |= is_own_fault
            self._is_finishing |= code == 0 and not self._roster.is_leaving(worker)
            self._lose(text, is_finished=code == 0)
        elif self._has_anyone_sought:
            self._effects.log(f"before it had joined, {text}")

    def advance(self) -> None:
        if self._is_over:
            return
        self._vote_out_the_silent()
        for step in (
            self._end_if_none_can_go_on,
            self._staff,
            self._survey_new_hosts,
            self._regroup,
        ):
            if not self._is_over:
                step()

    def _heeded(self, number: int) -> Worker | None:
        worker = self._roster.by_number.get(number)
        return worker if worker and worker.dismissed == math.inf else None

    def _members(self) -> list[Worker]:
        return [worker for worker in self._current.seated if self._heeded(worker.number)]

    def _lose(self, text: str, is_finished: bool = False) -> None:
        self._news.append(text)
        self._current.has_lost_member = True
        if not is_finished:
            self._current.ended = min(self._current.ended, self._now())
            self._void(text)

    def _void(self, reason: str) -> None:
        if not self._current.is_void:
            self._current.is_void = True
            self._tell_members(f"void {self._current.number}", reason)

    def _tell_members(self, header: str, text: str = "") -> None:
        for worker in self._members():
            if not worker.is_seeking:
                self._effects.say(worker.number, header, text)

    def _vote_out_the_silent(self) -> None:
        now, current, patience = self._now(), self._current, self._patience
        for worker in list(self._roster.by_number.values()):
            is_awaited = worker.rank is not None and not worker.is_seeking
            if worker.dismissed < math.inf:
                if now - worker.dismissed >= SECONDS_TO_LEAVE:
                    self._kill(worker)
            elif now - worker.stopped >= patience.freeze:
                self._vote_out(worker, f"was frozen for {patience.freeze:g} s")
            elif is_awaited and now - max(worker.blamed, current.ended) >= patience.freeze:
                self._vote_out(worker, "was lost by the others, and stayed silent")
            elif is_awaited and now - current.ended >= max(self._rules.timeout, patience.freeze):
                self._vote_out(worker, "did not come to regroup (--elastic-timeout)")
            elif worker.rank is None and (self._is_finishing or self._roster.is_leaving(worker)):
                self._kill(worker)

    def _vote_out(self, worker: Worker, reason: str) -> None:
        self._kill(worker)
        text = f"{worker} {reason}" + self._roster.bar_for_worker(worker.host, self._now(), False)
        if worker.rank is None:
            self._effects.log(f"before it had joined, {text}")
        else:
            self._current.has_outcast = True
            self._lose(text)

    def _kill(self, worker: Worker) -> None:
        worker.dismissed = self._now()
        self._effects.kill(worker.number)

    def _end_if_none_can_go_on(self) -> None:
        current, members = self._current, self._members()
        if current.number < 0:
            is_idle = not self._roster.by_number and not self._is_a_host_coming()
            if self._has_anyone_exited and not self._has_anyone_sought and is_idle:
                self._end(None)
        elif not members and not current.has_outcast:
            self._end(None)
        elif all(worker.is_seeking and not worker.has_state for worker in members):
            self._end("no worker that holds its state is left")

    def _end(self, reason: str | None) -> None:
        self._is_over = True
        self._effects.end(reason and wording.with_news(reason, self._news))

    def _is_a_host_coming(self) -> bool:
        return bool(self._roster.hosts(Link.CONNECTING, Link.CHECKED))

    def _is_dwindling(self) -> bool:
        """Until one of the rest asks for a seat, they may all be finishing, or all failing."""
        return self._current.has_lost_member and not any(w.is_seeking for w in self._members())

    def _may_reset(self) -> bool:
        return self._rules.reset_limit is None or self._resets < self._rules.reset_limit

    def _staff(self) -> None:
        is_open = self._current.number < 0 or (self._may_reset() and not self._is_finishing)
        if is_open and not self._is_dwindling():
            self._roster.staff(self._now(), may_refill=self._has_anyone_sought)

    def _survey_new_hosts(self) -> None:
        if new := self._roster.hosts(Link.CHECKED):
            waited = self._now() - min(self._roster.sites[host].checked_at for host in new)
            if waited >= SECONDS_TO_GATHER or not self._roster.hosts(Link.CONNECTING):
                self._survey()

    def _survey(self) -> bool:
        if self._surveyed:
            return False
        self._surveyed = self._roster.hosts(Link.CHECKED, Link.SURVEYED)
        self._effects.survey(self._surveyed)
        return True

    def _regroup(self) -> None:
        current, members = self._current, self._members()
        if self._is_dwindling():
            return
        staying = [worker for worker in members if not self._roster.is_leaving(worker)]
        waiting = [w for w in self._roster.workers() if w.rank is None and w.is_ready]
        newcomers = waiting[: max(0, self._rules.most_ranks - len(staying))]
        # If all that hold the state are to leave, one stays until it has handed it over.
        needs_courier = bool(members) and not any(worker.has_state for worker in staying)
        needed = self._first_size if current.number < 0 else self._rules.fewest_ranks
        if self._is_finishing:
            staying, needs_courier, needed = members, False, 1
        count = len(staying) + len(newcomers)
        if current.ended == math.inf:
            if needs_courier and count < needed:
                self._wait(count, needed)
            else:
                self._short_since, self._is_shortage_told = math.inf, False
                is_shrinking = staying != members and (bool(newcomers) or not needs_courier)
                self._announce(newcomers, is_shrinking)
        elif all(worker.is_ready for worker in members) and self._is_explained():
            if reason := self._reason_to_give_up(is_reset=staying + newcomers != current.seated):
                self._end(reason)
            elif count < needed:
                self._dismiss_all_but(members if needs_courier else staying)
                self._wait(count, needed)
            elif current.number >= 0 or self._have_gathered(newcomers):
                courier = [worker for worker in members if worker.has_state][:needs_courier]
                self._dismiss_all_but(courier + staying)
                self._seat(courier + staying + newcomers)

    def _announce(self, newcomers: list[Worker], is_shrinking: bool) -> None:
        current = self._current
        is_growing = bool(newcomers) and self._may_reset()
        is_due = is_shrinking or (is_growing and self._have_gathered(newcomers))
        if is_due and not current.is_change_announced:
            current.is_change_announced = True
            kind = "removed" if not is_growing else "mixed" if is_shrinking else "added"
            self._tell_members(f"change {current.number} {kind}")

    def _have_gathered(self, newcomers: list[Worker]) -> bool:
        is_starting = any(w.rank is None and not w.is_seeking for w in self._roster.workers())
        waited = self._now() - min(worker.seeking for worker in newcomers)
        return waited >= SECONDS_TO_GATHER or not (is_starting or self._is_a_host_coming())

    def _is_mysterious(self) -> bool:
        current = self._current
        was_planned = current.is_change_announced and not current.is_void
        return bool(current.trouble) and not current.has_lost_member and not was_planned

    def _is_explained(self) -> bool:
        """Ranks that all live and yet lost each other would do so again, if a link is cut."""
        if not self._is_mysterious() or len({w.host for w in self._current.seated}) == 1:
            return True
        self._current.is_surveyed = self._current.is_surveyed or self._survey()
        return self._current.is_surveyed and not self._surveyed

    def _reason_to_give_up(self, is_reset: bool) -> str:
        current = self._current
        if current.number < 0:
            return ""
        if is_reset and not self._may_reset():
            return f"its ranks have changed as often as --reset-limit {self._resets} allows"
        is_setback = current.is_setback or self._is_mysterious()
        if is_setback and self._progress.is_stuck(current.ended - current.began):
            self._news += [current.trouble] * self._is_mysterious()
            return f"it has failed {MOST_SETBACKS} times without getting any further"
        return ""

    def _dismiss_all_but(self, kept: list[Worker]) -> None:
        leavers = [worker for worker in self._members() if worker not in kept]
        for worker in leavers:
            worker.dismissed = self._now()
            self._effects.say(worker.number, "dismissed", self._why_leaving(worker))
        self._news += dict.fromkeys(map(self._why_leaving, leavers))

    def _why_leaving(self, worker: Worker) -> str:
        site = self._roster.sites[worker.host]
        if site.is_preempted:
            return f"{worker.host} was told to stop"
        if site.slots:
            return f"{worker.host} is down to {wording.counted(site.slots, 'slot')}"
        return f"{worker.host} is no longer listed"

    def _wait(self, count: int, needed: int) -> None:
        now, roster, timeout = self._now(), self._roster, self._rules.timeout
        self._short_since = min(self._short_since, now)
        waited = now - self._short_since
        are_coming = roster.capacity(math.nextafter(now, math.inf)) >= needed
        possible, is_listed = roster.capacity(math.inf), any(s.slots for s in roster.sites.values())
        # If no host of a script's can even start the program, the next ones will be no better.
        has_all_failed = is_listed and not possible and not self._has_anyone_sought
        lack = f"it needs {wording.counted(needed, 'rank')}"
        if has_all_failed or (self._rules.discovery_script is None and possible < needed):
            advice = "; with --blacklist-cooldown-range, hosts that failed are tried again"
            self._end(f"{lack}, but the hosts have room for {possible}{advice * bool(count)}")
        elif (are_coming or self._has_anyone_exited) and not self._has_anyone_sought:
            self._short_since = math.inf  # The program may have much to do before its `init`.
        elif waited >= timeout + are_coming * self._patience.start:
            self._end(f"{lack}, but has had {count} for {timeout:g} s (--elastic-timeout)")
        elif not are_coming and not self._is_shortage_told and roster.is_listed:
            self._is_shortage_told = True
            text = f"waiting up to {timeout:g} s, since the job has {count} and {lack}"
            self._effects.log(wording.with_news(text, self._news))

    def _seat(self, lineup: list[Worker]) -> None:
        last = self._current
        self._progress.note_generation(
            last.ended - last.began, last.is_setback or self._is_mysterious()
        )
        places: dict[Host, list[Worker]] = {}
        for worker in lineup:
            places.setdefault(worker.host, []).append(worker)
        seated = [worker for own in places.values() for worker in own]
        newcomers = [worker for worker in seated if worker.rank is None]
        if last.number >= 0 and seated != last.seated:
            self._resets += 1
            self._news += wording.arrivals(newcomers)
        self._news += [last.trouble] * self._is_mysterious()
        self._current = Generation(last.number + 1, self._now(), seated)
        for rank, worker in enumerate(seated):
            worker.rank, worker.has_met = rank, False
            worker.has_state |= last.number < 0
            # Until it has met the others, it cannot be busy with anything else.
            worker.seeking, worker.blamed = math.inf, self._now()
        numbers = {host: [worker.number for worker in own] for host, own in places.items()}
        self._effects.seat(self._current.number, numbers)
        if self._news or last.number < 0:
            text = wording.generation(self._current.number, numbers)
            self._effects.log(wording.with_news(text, self._news))
        self._news, self._short_since, self._is_shortage_told = [], math.inf, False
