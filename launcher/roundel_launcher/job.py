"""What a launch is given."""

from dataclasses import dataclass


class LaunchError(Exception):
    """The job cannot start."""

    def __init__(self, message: str, status: int = 2) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Job:
    ranks: int
    command: list[str]
    environment: dict[str, str]
