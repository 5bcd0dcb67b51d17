"""Conducts an elastic job, in which a failure goes to the membership logic and ends nothing."""

import contextlib
import functools
import random
import signal
from collections.abc import Callable, Mapping, Sequence

from roundel_launcher.common import clock
from roundel_launcher.common.channel import SECONDS_BETWEEN_PULSES, Message
from roundel_launcher.common.hosts import Host
from roundel_launcher.driver import summary
from roundel_launcher.driver.crew import Crew
from roundel_launcher.driver.driver import SECONDS_BEFORE_SIGKILL, Conductor, Phase
from roundel_launcher.driver.elastic.discovery import Discovery
from roundel_launcher.driver.elastic.last_commit import LastCommit
from roundel_launcher.driver.elastic.membership import Membership, Patience
from roundel_launcher.driver.elastic.pool import LAUNCHER, ElasticJob, Pool
from roundel_launcher.driver.output import Printer
from roundel_launcher.driver.result import Fate, Mishap

SECONDS_TO_LOG = 0.2
# These would end a worker before it could write its commit. Ctrl-C raises an exception in it.
SIGNALS_OF_LOSS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP, signal.SIGQUIT)


def launch(job: ElasticJob, printer: Printer) -> int:
    """Run the job to its end, and return its exit status."""
    with Crew("roundel_launcher.agent.elastic") as crew, contextlib.ExitStack() as cleanup:
        pool = Pool(job, crew, printer, clock.peer_timeout())
        if script := job.rules.discovery_script:
            slots = job.rules.slots_per_host or 1
            cleanup.enter_context(
                Discovery(script, slots, pool.list_hosts, lambda t: pool.post("warning", text=t))
            )
        else:
            pool.list_hosts(job.slots or {})
        return ElasticConductor(job, pool).run()


class ElasticConductor(Conductor):
    """It is the membership's `Effects`. Its fates are those of the latest generation."""

    def __init__(self, job: ElasticJob, pool: Pool) -> None:
        super().__init__(pool)
        self._pool = pool
        self.connect, self.disconnect, self.survey = pool.connect, pool.disconnect, pool.survey
        self._patience = clock.peer_timeout() + 2 * SECONDS_BETWEEN_PULSES
        patience = Patience(clock.peer_timeout(), clock.start_timeout())
        self._membership = Membership(
            job.rules, job.size, patience, self, self._clock.now, random.Random()
        )
        # Those that are no members yet. Only before the first generation do their fates count.
        self._newcomers: dict[int, Fate] = self._fates.of
        self._seekers: set[int] = set()
        self._verdict: str | None = None
        self._last_commit = LastCommit()
        # While workers write the last commit: their hosts, and how the job is to end after that.
        self._rescuing: set[str] = set()
        self._after_rescue: Callable[[], None] | None = None
        self._plan(self._advance, 0)

    def start(self, worker: int, host: Host, slot: int) -> None:
        self._newcomers[worker] = Fate(worker, str(host))
        self._pool.start_worker(worker, host, slot)

    def seat(self, generation: int, places: Mapping[Host, Sequence[int]]) -> None:
        known = self._fates.of | self._newcomers
        workers = [worker for own in places.values() for worker in own]
        self._fates.of = {
            worker: Fate(rank, known[worker].host, known[worker].pid, own_rank=rank)
            for rank, worker in enumerate(workers)
        }
        self._fates.mishaps.clear()
        self._fates.notes.clear()
        self._newcomers = {
            worker: fate
            for worker, fate in self._newcomers.items()
            if worker not in self._fates.of and not fate.has_ended
        }
        self._seekers.difference_update(workers)
        self._pool.seat(generation, places)

    def say(self, worker: int, header: str, text: str = "") -> None:
        if header == "dismissed":
            self._fates.of.pop(worker, None)
        self._pool.order_worker(
            worker, "say", header=header, text=text, job_goes_on=header == "dismissed"
        )

    def kill(self, worker: int) -> None:
        if fate := self._fates.of.get(worker):
            fate.was_signalled = True
        self._pool.order_worker(worker, "kill")

    def log(self, text: str) -> None:
        self._stage.say(summary.of_lines([text]), SECONDS_TO_LOG)

    def end(self, reason: str | None) -> None:
        self._verdict = reason
        if reason is None:
            self._finish()
        else:
            self._rescue(self._give_up)

    def _give_up(self) -> None:
        self._enter(Phase.FAILING)
        self._terminate()
        self._review()

    def _rescue(self, then: Callable[[], None], coming_signal: int | None = None) -> None:
        """Each agent answers within the grace period."""
        if self._after_rescue is None:
            self._resume()
            self._rescuing = self._pool.running - {LAUNCHER}
            self._pool.order("rescue", signal=coming_signal)
        self._after_rescue = then

    def _advance(self) -> None:
        """Nobody is judged while there is unread news of them."""
        if self._after_rescue is not None:
            if self._rescuing.isdisjoint(self._pool.running):
                self._after_rescue()
        elif self._unsuspended is None and not self._pool.has_events():
            self._membership.advance()
        if self._phase is Phase.RUNNING:
            self._plan(self._advance, 0)

    def _handle(self, event: Message) -> None:
        kind, is_running = event["kind"], self._phase is Phase.RUNNING
        if kind == "commit written":
            self._last_commit.note_report(event)
        elif kind == "rescued":
            self._rescuing.discard(event["host"])
        elif "rank" in event and is_running:
            self._on_worker(event["rank"], event)
        elif "site" in event and is_running and kind != "suspended":
            self._on_host(event["site"], event)
        elif kind == "seek":
            self._turn_away(event["rank"])
        elif kind == "listed":
            self._membership.hosts_listed(event["slots"])
        elif kind == "surveyed" and is_running:
            self._membership.surveyed(event["cuts"])
        elif kind == "warning":
            self.log(event["text"])
        elif "rank" not in event or event["rank"] in self._fates.of:
            super()._handle(event)

    def _on_worker(self, worker: int, event: Message) -> None:
        if event["kind"] == "stopped" and event["is_stopped"] and self._unsuspended is not None:
            return
        membership, fate = self._membership, self._fates.of.get(worker)
        if fate:
            self._fates.record(event, self._clock.now())
        elif (fate := self._newcomers.get(worker)) and event["kind"] == "started":
            fate.pid = event["pid"]
        match event["kind"]:
            case "seek":
                self._seekers.add(worker)
                membership.seeks(worker)
            case "hello":
                membership.met(worker)
            case "synced":
                membership.synced(worker, event["numbers"][1])
                self._last_commit.note_progress(event["numbers"][1])
            case "failed" | "lost":
                membership.reported(worker, event["text"], *event["numbers"][1:])
            case "stopped":
                membership.stopped(worker, event["is_stopped"])
            case "exited":
                self._on_worker_exit(worker, event["code"], event["is_oom"])

    def _on_worker_exit(self, worker: int, code: int, is_oom: bool) -> None:
        text = Fate(worker, "", code=code, is_oom=is_oom).exit_text()
        if (fate := self._fates.of.get(worker)) is None:
            self._newcomers.pop(worker, None)
        elif code and fate.own_rank is not None:
            self._stage.order("announce", rank=fate.own_rank, pid=fate.pid, text=text)
        self._seekers.discard(worker)
        self._membership.exited(worker, code, is_oom, text)

    def _on_host(self, host: Host, event: Message) -> None:
        match event["kind"]:
            case "checked":
                self._membership.host_checked(host)
            case "signal":
                self._membership.host_preempted(host)
            case "gone" | "problem" | "done":
                text, status = event.get("text", "its agent has given up"), event.get("status", 1)
                here = [fate for fate in self._fates.of.values() if fate.host == str(host)]
                if self._newcomers is self._fates.of or not all(fate.has_ended for fate in here):
                    if here and self._newcomers is not self._fates.of:
                        self._last_commit.note_lost_host(str(host))
                    now = self._clock.now()
                    self._fates.mishaps.append(Mishap(str(host), text, status, now, True))
                self._membership.host_lost(host, text)

    def _turn_away(self, worker: int) -> None:
        self._pool.order_worker(worker, "say", header="dismissed", text="the job is ending")

    def _stop(self, number: int) -> None:
        if self._phase is Phase.RUNNING and number in SIGNALS_OF_LOSS:
            self._rescue(functools.partial(self._pass_signal_on, number), number)
        else:
            self._pass_signal_on(number)

    def _pass_signal_on(self, number: int) -> None:
        super()._stop(number)
        if number == signal.SIGINT and self._phase is Phase.STOPPING:
            del self._agenda[self._finish]  # A large commit takes longer to write.
            self._plan_when_idle(self._finish, SECONDS_BEFORE_SIGKILL)
        if number in (signal.SIGTERM, signal.SIGUSR1):  # They may be catching it, and wait on.
            for worker in self._seekers:
                self._turn_away(worker)

    def _close(self) -> int:
        status = self._summarize()
        if status and (lines := self._last_commit.lines()):
            self._stage.say(summary.of_lines(lines), 1 if self._is_interrupted else None)
        return status

    def _summarize(self) -> int:
        if self._verdict is None or self._stop_signal is not None:
            return super()._close()
        self._stage.say(summary.of_lines([f"the job cannot go on: {self._verdict}"]), None)
        if any(fate.has_failed for fate in self._fates.of.values()):
            return super()._close()
        return self._fates.status() or 1
