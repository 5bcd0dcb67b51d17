"""A launch without MPI: the ranks are this process's children, and meet at a local socket."""

import secrets

from roundel_launcher.job import Job
from roundel_launcher.supervisor import Supervisor


def launch(job: Job) -> int:
    environment = job.environment | {
        "ROUNDEL_SIZE": str(job.ranks),
        "ROUNDEL_RENDEZVOUS": secrets.token_hex(16),
        "ROUNDEL_SECRET": secrets.token_hex(16),
    }
    supervisor = Supervisor()
    for rank in range(job.ranks):
        supervisor.start(job.command, environment | {"ROUNDEL_RANK": str(rank)}, rank)
    return supervisor.wait()
