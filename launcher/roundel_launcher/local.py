"""Runs a host's share of a job on that host."""

from roundel_launcher import mpi_ranks
from roundel_launcher.job import LaunchError, Share
from roundel_launcher.supervisor import Supervisor


def run(share: Share, supervisor: Supervisor) -> int:
    try:
        if share.starter is None:
            for rank in share.ranks:
                variables = share.environment | {"ROUNDEL_RANK": str(rank)}
                supervisor.start(share.command, variables, rank)
            return supervisor.wait()
        with mpi_ranks.piped(share, supervisor) as variables:
            supervisor.start(share.starter, share.environment | variables, None)
            return supervisor.wait()
    except OSError as error:
        raise LaunchError(f"cannot start {share.command[0]!r}: {error}", 126) from None
