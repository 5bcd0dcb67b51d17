"""What a launch is given."""

from dataclasses import dataclass, field

MOST_RANKS = 1024


class LaunchError(Exception):
    """The job cannot start."""

    def __init__(self, message: str, status: int = 2) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Share:
    """One host's part of a job."""

    ranks: list[int]
    command: list[str]
    environment: dict[str, str]
    # mpirun, or its daemon for this host, if one of them is to start the ranks.
    starter: list[str] | None = None
    # The name of the MPI that the starter belongs to.
    mpi: str = ""
    # For each of the ranks, variables that it alone gets. It may be empty.
    seats: list[dict[str, str]] = field(default_factory=list)
    # Variables that the starter gets, and the ranks do not.
    starter_variables: dict[str, str] = field(default_factory=dict)

    def seat_of(self, rank: int) -> dict[str, str]:
        return self.seats[self.ranks.index(rank)] if self.seats else {}
