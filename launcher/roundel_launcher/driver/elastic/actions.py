"""All that `Membership` can do. No action blocks, or calls back before it returns."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from roundel_launcher.common.hosts import Host


class Actions(Protocol):
    def connect(self, host: Host) -> None:
        """Leads to `host_checked` or `host_lost`."""

    def disconnect(self, host: Host) -> None:
        """The host ends its workers, and no more of its events arrive."""

    def check_links(self, hosts: Sequence[Host]) -> None:
        """Leads to `links_checked`."""

    def start(self, worker: int, host: Host, slot: int) -> None: ...

    def start_generation(self, generation: int, workers: Mapping[Host, Sequence[int]]) -> None:
        """The hosts and their workers are in the order of their ranks."""

    def notify(self, worker: int, header: str, text: str = "") -> None:
        """Send one of the packets that `agent/server.py` lists."""

    def kill(self, worker: int) -> None:
        """Leads to `exited`."""

    def log(self, text: str) -> None: ...

    def end(self, reason: str | None) -> None:
        """With no reason, all workers have exited, and their statuses decide the job's."""
