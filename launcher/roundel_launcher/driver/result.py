"""What has become of each rank of a job, and which of them caused its failure."""

import collections
import math
from collections.abc import Container, Mapping
from dataclasses import dataclass

from roundel_launcher.agent import messages as m
from roundel_launcher.common.signals import describe_exit, shell_status

# A rank that has lived this long after an error counts as recovered.
RECOVERY_SECONDS = 10.0
# mpirun ends a job within this time after it has learned of a rank that never called `init`.
MPI_QUIT_SECONDS = 5.0


@dataclass(eq=False)
class RankError:
    """An error that a rank has reported."""

    text: str
    time: float
    # For the loss of a peer: that peer if it is known, and the kind of its failure.
    is_peer_loss: bool = False
    culprit: "RankResult | None" = None
    kind: str = ""


@dataclass(eq=False)
class RankResult:
    rank: int
    host: str
    pid: int | None = None
    # Its rank in the runtime once it has called `init`, which differs on a sub-communicator.
    runtime_rank: int | None = None
    error: RankError | None = None
    is_stopped: bool = False
    # Whether it still ran when the launcher began to end the job.
    was_signalled: bool = False
    ended_at: float = math.inf
    # These three are as in `Exited`.
    code: int = 0
    is_oom: bool = False
    is_aborted: bool = False
    # When mpirun was allowed to see that it had exited with 0.
    released_at: float = -math.inf

    @property
    def has_ended(self) -> bool:
        return self.ended_at < math.inf

    @property
    def has_failed(self) -> bool:
        """Whether it failed by itself, and not because the launcher signalled it."""
        return self.code != 0 and not self.was_signalled

    @property
    def has_lost_peer(self) -> bool:
        return self.error is not None and self.error.is_peer_loss

    def __str__(self) -> str:
        return f"rank {self.rank} ({self.host}, pid {self.pid or 'unknown'})"

    def exit_text(self) -> str:
        return exit_text(self.code, self.is_oom)


def exit_text(code: int, is_oom: bool) -> str:
    return describe_exit(code) + ", probably by the kernel because memory ran out" * is_oom


@dataclass(frozen=True)
class NodeFailure:
    """A failure of a host, of the connection to it, or of mpirun."""

    host: str
    text: str
    status: int
    time: float
    is_host_lost: bool = False


class RunResult:
    def __init__(self, host_of_rank: Mapping[int, str]) -> None:
        # By the worker's number.
        self.ranks = {rank: RankResult(rank, host) for rank, host in host_of_rank.items()}
        self.node_failures: list[NodeFailure] = []
        self.notes: dict[str, None] = {}
        # The rank that made MPI end the job, by exiting without `init`.
        self.missing_init: RankResult | None = None

    def record(self, event: m.WorkerEvent, now: float) -> None:
        rank = self.ranks[event.worker]
        match event:
            case m.Started():
                rank.pid = event.pid
            case m.Initialized():
                rank.runtime_rank, rank.pid, rank.error = event.rank, event.pid, None
            case m.Note():
                self.notes[event.text.strip()] = None
            # A rank's first error is kept, since its later ones follow from that.
            case m.Failed() if not rank.was_signalled and (not rank.error or _recovered(rank, now)):
                rank.error = RankError(event.text.strip(), now)
                if isinstance(event, m.PeerLost):
                    rank.error.is_peer_loss, rank.error.kind = True, event.kind
                    rank.error.culprit = self.find(event.culprit, event.culprit_pid)
            case m.Stopped() if not rank.was_signalled:
                rank.is_stopped = event.is_stopped
            case m.Exited():
                rank.ended_at, rank.code = now, event.code
                rank.is_oom, rank.is_aborted = event.is_oom, event.is_aborted
                rank.is_stopped &= rank.was_signalled
                if rank.code < 0 and rank.has_failed and _recovered(rank, now):
                    rank.error = None

    def record_mpi_quit(self, now: float) -> None:
        """MPI is ending a job in which nothing has failed. It gives no reason, so infer one."""
        recent = (rank for rank in self.ranks.values() if now - rank.released_at < MPI_QUIT_SECONDS)
        self.missing_init = next((rank for rank in recent if rank.runtime_rank is None), None)

    def leave_out(self, lost: Container[RankResult]) -> None:
        """Forget ranks that the job has done without, and the failures that concern only them."""
        self.ranks = {worker: rank for worker, rank in self.ranks.items() if rank not in lost}
        for rank in self.ranks.values():
            if rank.error and rank.error.culprit in lost:
                rank.error = None
        needed = {rank.host for rank in self.ranks.values() if not rank.has_ended}
        self.node_failures = [
            each for each in self.node_failures if each.host in needed or not each.is_host_lost
        ]

    def running(self) -> list[RankResult]:
        """Includes those that have yet to start, but not those on a lost host."""
        lost = self.lost_hosts()
        return [r for r in self.ranks.values() if not r.has_ended and r.host not in lost]

    def lost_hosts(self) -> dict[str, NodeFailure]:
        return {failure.host: failure for failure in self.node_failures if failure.is_host_lost}

    def accusers(self) -> dict[RankResult | None, list[RankResult]]:
        """Maps each lost rank, or None if it is unknown, to the ranks that reported the loss."""
        accusers = collections.defaultdict(list)
        for rank in self.ranks.values():
            if rank.error and rank.error.is_peer_loss:
                accusers[rank.error.culprit].append(rank)
        return accusers

    def with_same_error(self, rank: RankResult) -> list[RankResult]:
        """The ranks that had the same error of their own, that one included."""
        own = {r: r.error.text for r in self.ranks.values() if r.error and not r.has_lost_peer}
        return [other for other, text in own.items() if text == own.get(rank)]

    def first_cause(self) -> RankResult | NodeFailure | None:
        """The rank or host that made the job fail.

        It follows the ranks' reports of lost peers and not the order of their exits, since the
        cause may exit last, with 0, or never.
        """
        if self.missing_init:
            return self.missing_init
        accusers = self.accusers()
        roots = {root for rank in self.ranks.values() if rank.has_failed for root in _roots(rank)}
        roots |= {rank for rank in accusers if rank and rank.is_stopped}

        def likeliest_first(suspect: RankResult | NodeFailure) -> tuple[int, int, float]:
            """Direct failures first, then ranks that lost a peer, then those that MPI ended."""
            if isinstance(suspect, NodeFailure):
                return 0, 0, suspect.time
            votes = len(accusers.get(suspect, ()))
            time = suspect.error.time if suspect.error else suspect.ended_at
            if suspect.has_lost_peer:  # Both sides of a partition blame each other.
                return 1, -votes, -time
            return 2 * (suspect.is_aborted and not votes), -votes, time

        suspects: list[RankResult | NodeFailure] = [r for r in self.ranks.values() if r in roots]
        suspects += self.node_failures
        cause = min(suspects, key=likeliest_first, default=None)
        if isinstance(cause, RankResult) and not cause.has_ended:
            return self.lost_hosts().get(cause.host, cause)
        return cause

    def status(self) -> int:
        """The job's exit status: the cause's if it failed by itself, else the first failure's."""
        cause = self.first_cause()
        if isinstance(cause, RankResult) and cause.has_failed and not cause.is_aborted:
            return shell_status(cause.code)
        failures = [(False, failure.time, failure.status) for failure in self.node_failures]
        failures += [
            (r.is_aborted, r.ended_at, r.code) for r in self.ranks.values() if r.has_failed
        ]
        return shell_status(min(failures)[-1]) if failures else int(cause is not None)

    def find(self, runtime_rank: int, pid: int) -> RankResult | None:
        """Each sub-communicator has a rank of that number, so the pid decides."""
        candidates = [rank for rank in self.ranks.values() if rank.runtime_rank == runtime_rank]
        exact = [rank for rank in candidates if rank.pid == pid]
        return next(iter(exact or candidates), self.ranks.get(runtime_rank))


def _recovered(rank: RankResult, now: float) -> bool:
    return rank.error is not None and now - rank.error.time > RECOVERY_SECONDS


def _roots(rank: RankResult) -> list[RankResult]:
    """The rank at the end of a chain of culprits, or the ranks of the cycle that it runs into."""
    chain = {rank: 0}
    while rank.error and (culprit := rank.error.culprit):
        if culprit in chain:
            return list(chain)[chain[culprit] :]
        chain[rank := culprit] = len(chain)
    return [rank]
