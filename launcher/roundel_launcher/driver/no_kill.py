"""Runs a job with --no-kill, in which the other ranks go on when one fails.

A rank is lost if it was killed, froze, or was on a host that was lost. It does not count towards
the job's status if a survivor noticed: a rank that reported a lost peer at that time or later, and
then exited by itself. Otherwise nobody took over its work, and its loss fails the job.
"""

import math
import signal

from roundel_launcher.agent import messages as m
from roundel_launcher.backends.shell import CONNECTION_LOST
from roundel_launcher.common.hosts import Host
from roundel_launcher.driver.driver import SIGTERM_DELAY, Driver, Phase
from roundel_launcher.driver.output import Printer
from roundel_launcher.driver.result import NodeFailure, RankResult
from roundel_launcher.driver.spec import JobSpec

LOG_TIMEOUT = 0.2
# A rank names only the first peer that it loses. Its report also covers those that go this soon.
SAME_LOSS_SECONDS = 2.0
# The kinds of `PeerLost` in which the peer sent no exit notice.
SILENT_KINDS = ("died", "frozen", "unreachable")


class NoKillDriver(Driver):
    def __init__(self, job: JobSpec, printer: Printer) -> None:
        super().__init__(job, printer)
        # Since when each of these ranks has shown no life.
        self._gone_since: dict[RankResult, float] = {}
        # Up to when each of these ranks knows of losses.
        self._aware_until: dict[RankResult, float] = {}
        self._reported: set[RankResult] = set()

    def _handle(self, host: Host, event: m.Message) -> None:
        if self._phase is not Phase.RUNNING:
            super()._handle(host, event)
            return
        if isinstance(event, m.Done):  # It had not heard from the driver for too long.
            event = m.Disconnected("its agent has given up", CONNECTION_LOST, "timeout")
        if isinstance(event, m.Disconnected):
            self._on_host_lost(host, event)
        else:
            super()._handle(host, event)
        if isinstance(event, m.WorkerEvent):
            self._track(self._result.ranks[event.worker], event)
        if isinstance(event, m.Exited | m.Stopped | m.PeerLost | m.Initialized | m.Disconnected):
            self._finish_if_over()

    def _track(self, rank: RankResult, event: m.WorkerEvent) -> None:
        now = self._clock.now()
        match event:
            case m.PeerLost():
                self._gone_since.pop(rank, None)
                self._aware_until[rank] = now + SAME_LOSS_SECONDS
                culprit = self._result.find(event.culprit, event.culprit_pid)
                # Both sides of a partition blame each other, and both are alive.
                if culprit and event.kind in SILENT_KINDS and not culprit.has_lost_peer:
                    self._gone_since.setdefault(culprit, now)
                    if culprit.is_stopped:
                        self._report([culprit], f"{culprit} froze")
            case m.Initialized():
                self._gone_since.pop(rank, None)
                if rank in self._aware_until:  # It has joined a smaller job, whose ranks all live.
                    self._aware_until[rank] = now
            case m.Stopped(is_stopped=True) if self._suspending is None:
                self._gone_since.setdefault(rank, now)
            case m.Exited() if _was_killed(rank):
                self._gone_since.setdefault(rank, now)
            case m.Stopped() | m.Exited():
                self._gone_since.pop(rank, None)

    def _on_rank_failure(self, rank: RankResult) -> None:
        # If the survivors all raise the error that they were given, the summary says so.
        if self._phase is Phase.RUNNING and (_was_killed(rank) or not rank.has_lost_peer):
            self._report([rank], f"{rank} {rank.exit_text()}")

    def _on_host_lost(self, host: Host, event: m.Disconnected) -> None:
        name, now = self._name(host), self._clock.now()
        ranks = [rank for rank in self._result.running() if rank.host == name]
        self._result.node_failures.append(NodeFailure(name, event.text, event.status, now, True))
        silence = self._heartbeat_timeout if event.cause == "timeout" else 0
        for rank in ranks:
            self._gone_since.setdefault(rank, now - silence)
        if ranks:
            self._announce_absence(ranks[0], "was lost with its host")
            self._report(ranks, f"{name} is lost: {event.text}")

    def _report(self, ranks: list[RankResult], text: str) -> None:
        others = set(self._result.running()) - {*ranks}
        if others and not self._reported.issuperset(ranks):
            self._reported.update(ranks)
            self._printer.log([f"{text}; the other ranks go on (--no-kill)"], LOG_TIMEOUT)

    def _noticed_losses(self) -> set[RankResult]:
        survivors = (r for r in self._aware_until if r.has_ended and not _was_killed(r))
        latest = max((self._aware_until[rank] for rank in survivors), default=-math.inf)
        return {rank for rank, time in self._gone_since.items() if time <= latest}

    def _finish_if_over(self) -> None:
        """Once the survivors have ended, nothing else would end a frozen rank."""
        super()._finish_if_over()
        if self._phase is Phase.RUNNING and self._noticed_losses() >= {*self._result.running()}:
            self._schedule(self._finish, SIGTERM_DELAY)

    def _has_succeeded(self) -> bool:
        left = set(self._result.ranks.values()) - self._noticed_losses()
        return self._phase is Phase.RUNNING and all(r.has_ended and not r.code for r in left)

    def _summarize(self) -> tuple[int, list[str]]:
        if self._stop_signal is not None:
            return super()._summarize()
        lost = self._noticed_losses()
        unreported = [r for r in self._result.ranks.values() if r in lost - self._reported]
        self._result.leave_out(lost)
        status, lines = super()._summarize()
        return status, [f"{rank} was lost" for rank in unreported] + lines


def _was_killed(rank: RankResult) -> bool:
    """A shell around the program exits with 128 + the signal."""
    return rank.code < 0 or 128 < rank.code <= 128 + signal.SIGSYS
