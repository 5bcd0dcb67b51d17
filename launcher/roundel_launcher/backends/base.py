"""What a backend provides: it starts an agent on a host, and returns a channel to it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from roundel_launcher.agent.messages import Message
from roundel_launcher.common.hosts import Host


@dataclass(frozen=True)
class BackendOptions:
    ssh_port: int | None = None
    ssh_identity_file: str | None = None
    # Whether an agent on the launcher's host may be a thread of the launcher.
    in_process: bool = False


class Channel(Protocol):
    """The driver's end of the connection to one agent. Each method is called on its own thread."""

    def serve(self, deliver: Callable[[Message], None]) -> None:
        """Deliver the agent's messages until the connection ends. The last is `Disconnected`."""

    def send(self, message: Message) -> None:
        """Send a message, or drop it if the connection has ended. It may block."""

    def close(self) -> None:
        """Close the agent's input, so that it ends its workers and exits. It may block."""

    def kill(self, timeout: float) -> None:
        """Wait `timeout` seconds for the connection to end, and then end it by force."""


@dataclass(frozen=True)
class Backend:
    name: str
    accepts: Callable[[Host], bool]
    # Starts the agent, but must not wait for it to come up. It may raise OSError.
    start: Callable[[Host, BackendOptions], Channel]
