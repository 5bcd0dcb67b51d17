"""Runs a host's share of a job on that host."""

import signal

from roundel_launcher import mpi_ranks
from roundel_launcher.job import LaunchError, Share
from roundel_launcher.output import Printer
from roundel_launcher.supervisor import Supervisor


def launch(share: Share, printer: Printer) -> int:
    """Run a job that has no other host, and return its exit status."""
    supervisor = Supervisor(printer.open)
    printer.on_closed_output = lambda: supervisor.interrupt(signal.SIGPIPE)
    return run(share, supervisor)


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
