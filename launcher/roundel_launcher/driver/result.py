"""What has become of each rank of a job, and which of them the failure goes back to."""

import collections
import math
from collections.abc import Mapping
from dataclasses import dataclass

from roundel_launcher.common.channel import Message
from roundel_launcher.common.signals import describe_exit, shell_status

# A rank that has lived this long with an error has got over it.
SECONDS_TO_GET_OVER = 10.0
# MPI's launcher ends a job this soon after it has learned of a rank that never called `init`.
SECONDS_FOR_MPI_TO_QUIT = 5.0
OOM_REMARK = ", probably by the kernel because memory ran out"


@dataclass(eq=False)
class Report:
    """What a rank says of its own error."""

    text: str
    time: float
    # Whether the error is another rank's doing, and whose if the rank knows.
    is_loss: bool = False
    culprit: "Fate | None" = None
    # What became of the culprit, such as "exited" or "frozen".
    kind: str = ""


@dataclass(eq=False)
class Fate:
    rank: int
    host: str
    pid: int | None = None
    # Its rank for the runtime, which on a sub-communicator is another.
    own_rank: int | None = None
    report: Report | None = None
    is_stopped: bool = False
    # Whether it still ran when the launcher began to end the job.
    was_signalled: bool = False
    ended_at: float = math.inf
    # Negative for a signal.
    code: int = 0
    is_oom: bool = False
    # Whether it went down with a job that MPI or a scheduler ended.
    is_swept: bool = False
    # When MPI's launcher was let know that it had exited with 0.
    released_at: float = -math.inf

    @property
    def has_ended(self) -> bool:
        return self.ended_at < math.inf

    @property
    def has_failed(self) -> bool:
        """By itself, without the launcher's help."""
        return self.code != 0 and not self.was_signalled

    @property
    def is_victim(self) -> bool:
        return self.report is not None and self.report.is_loss

    def __str__(self) -> str:
        return f"rank {self.rank} ({self.host}, pid {self.pid or 'unknown'})"

    def exit_text(self) -> str:
        return describe_exit(self.code) + OOM_REMARK * self.is_oom


@dataclass(frozen=True)
class Mishap:
    """A failure that is no rank's: of a host, of the way to it, or of MPI's launcher."""

    host: str
    text: str
    status: int
    time: float
    is_host_lost: bool = False


class Fates:
    def __init__(self, places: Mapping[str, list[int]]) -> None:
        self.of = {rank: Fate(rank, host) for host, ranks in places.items() for rank in ranks}
        self.mishaps: list[Mishap] = []
        self.notes: dict[str, None] = {}
        # The rank for whose lack of an `init` MPI has ended the job.
        self.absentee: Fate | None = None

    def record(self, event: Message, now: float) -> None:
        """Take a supervisor's event about one rank."""
        fate = self.of[event["rank"]]
        match event["kind"]:
            case "started":
                fate.pid = event["pid"]
            case "hello":
                fate.own_rank, fate.pid = event["numbers"]
                fate.report = None
            case "note":
                self.notes[event["text"].strip()] = None
            case "failed" | "lost" if not fate.was_signalled:
                self._take_report(fate, event, now)
            case "stopped" if not fate.was_signalled:
                fate.is_stopped = event["is_stopped"]
            case "exited":
                fate.ended_at, fate.code, fate.is_oom = now, event["code"], event["is_oom"]
                fate.is_swept = event["is_swept"]
                fate.is_stopped &= fate.was_signalled
                if fate.code < 0 and fate.has_failed and _is_over_it(fate, now):
                    fate.report = None

    def record_mpi_quit(self, now: float) -> None:
        """MPI is ending a job in which nothing has failed, and does not tell a program why."""
        just_released = (
            fate for fate in self.of.values() if now - fate.released_at < SECONDS_FOR_MPI_TO_QUIT
        )
        self.absentee = next((fate for fate in just_released if fate.own_rank is None), None)

    def running(self) -> list[Fate]:
        """Also those that are yet to start, but not those on a lost host."""
        lost = self.lost_hosts()
        return [fate for fate in self.of.values() if not fate.has_ended and fate.host not in lost]

    def lost_hosts(self) -> dict[str, Mishap]:
        return {mishap.host: mishap for mishap in self.mishaps if mishap.is_host_lost}

    def witnesses(self) -> dict[Fate | None, list[Fate]]:
        """Who blames whom."""
        blamed = collections.defaultdict(list)
        for fate in self.of.values():
            if fate.report and fate.report.is_loss:
                blamed[fate.report.culprit].append(fate)
        return blamed

    def with_the_error_of(self, fate: Fate) -> list[Fate]:
        """The ranks that had the same error of their own, that one included."""
        own = {f: f.report.text for f in self.of.values() if f.report and not f.is_victim}
        return [other for other, text in own.items() if text == own.get(fate)]

    def first_cause(self) -> Fate | Mishap | None:
        """Blame is followed to its end, since the cause may exit last, with 0, or never."""
        if self.absentee:
            return self.absentee
        witnesses, lost = self.witnesses(), self.lost_hosts()
        roots = {root for fate in self.of.values() if fate.has_failed for root in _roots(fate)}
        roots |= {fate for fate in witnesses if fate and fate.is_stopped}

        def weakness(suspect: Fate | Mishap) -> tuple[int, int, float]:
            if isinstance(suspect, Mishap):
                return 0, 0, suspect.time
            blame = -len(witnesses.get(suspect, ()))
            if suspect.is_victim:  # The two sides of a cut blame each other. The larger one wins.
                return 1, blame, -_first_sign(suspect)
            return 2 * (suspect.is_swept and not blame), blame, _first_sign(suspect)

        suspects: list[Fate | Mishap] = [fate for fate in self.of.values() if fate in roots]
        suspects += self.mishaps
        cause = min(suspects, key=weakness, default=None)
        if isinstance(cause, Fate) and not cause.has_ended:
            return lost.get(cause.host, cause)
        return cause

    def status(self) -> int:
        """That of the cause, if it failed by itself, or else of the first failure."""
        cause = self.first_cause()
        if isinstance(cause, Fate) and cause.has_failed and not cause.is_swept:
            return shell_status(cause.code)
        failures = [(False, mishap.time, mishap.status) for mishap in self.mishaps]
        failures += [(f.is_swept, f.ended_at, f.code) for f in self.of.values() if f.has_failed]
        return shell_status(min(failures)[-1]) if failures else int(cause is not None)

    def _take_report(self, fate: Fate, event: Message, now: float) -> None:
        """A rank's first report stands, since what it raises next follows from that."""
        if fate.report is None or _is_over_it(fate, now):
            fate.report = Report(event["text"].strip(), now, event["kind"] == "lost")
            if fate.report.is_loss:
                failure = event["failure"]
                fate.report.kind = failure["kind"]
                fate.report.culprit = self._known_as(event["numbers"][1], failure["pid"])

    def _known_as(self, own_rank: int, pid: int) -> Fate | None:
        """Each sub-communicator has a rank of that number, so the pid decides."""
        namesakes = [fate for fate in self.of.values() if fate.own_rank == own_rank]
        named = [fate for fate in namesakes if fate.pid == pid]
        return next(iter(named or namesakes), self.of.get(own_rank))


def _is_over_it(fate: Fate, now: float) -> bool:
    return fate.report is not None and now - fate.report.time > SECONDS_TO_GET_OVER


def _first_sign(fate: Fate) -> float:
    return fate.report.time if fate.report else fate.ended_at


def _roots(fate: Fate) -> list[Fate]:
    """The rank at the end of a chain of blame, or the ranks of the circle that it runs into."""
    chain = {fate: 0}
    while fate.report and (culprit := fate.report.culprit):
        if culprit in chain:
            return list(chain)[chain[culprit] :]
        chain[fate := culprit] = len(chain)
    return [fate]
