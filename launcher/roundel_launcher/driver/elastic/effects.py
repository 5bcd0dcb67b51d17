"""All that the membership logic can do to the world. None of it blocks or calls back."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from roundel_launcher.common.hosts import Host


class Effects(Protocol):
    def connect(self, host: Host) -> None:
        """Leads to `host_checked` or `host_lost`."""

    def disconnect(self, host: Host) -> None:
        """Nothing more is heard of the host, which ends whatever it still runs."""

    def survey(self, hosts: Sequence[Host]) -> None:
        """Leads to `surveyed`."""

    def start(self, worker: int, host: Host, slot: int) -> None: ...

    def seat(self, generation: int, places: Mapping[Host, Sequence[int]]) -> None:
        """`places` has each host's workers, all in the order of their ranks."""

    def say(self, worker: int, header: str, text: str = "") -> None: ...

    def kill(self, worker: int) -> None:
        """Leads to `exited`."""

    def log(self, text: str) -> None: ...

    def end(self, reason: str | None) -> None:
        """Without a reason, the last generation's workers have all exited, and decide how."""
