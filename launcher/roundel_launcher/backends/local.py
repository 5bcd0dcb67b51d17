"""Starts an agent on the launcher's own host."""

import functools
import queue
import socket
from collections.abc import Callable

from roundel_launcher.agent.agent import Agent
from roundel_launcher.agent.messages import Disconnected, Message
from roundel_launcher.backends.base import BackendOptions, Channel
from roundel_launcher.backends.shell import ShellChannel
from roundel_launcher.common.hosts import Host
from roundel_launcher.common.interfaces import own_addresses


@functools.cache
def accepts(host: Host) -> bool:
    if host.user or host.port:  # These may lead elsewhere, such as into a container.
        return False
    if host.name in ("localhost", socket.gethostname()):
        return True
    try:
        found = socket.getaddrinfo(host.name, None)
    except (OSError, UnicodeError):
        return False  # It may be an alias that only ssh knows.
    own = {address.ip for address in own_addresses()}
    return any(ip in own or ip.startswith("127.") for ip in (str(i[4][0]) for i in found))


def start(host: Host, options: BackendOptions) -> Channel:
    return ThreadChannel() if options.in_process else ShellChannel(["/bin/sh"])


class ThreadChannel:
    """Runs the agent inside the launcher. That starts faster, and gives rank 0 the real stdin."""

    def __init__(self) -> None:
        self._inbox: queue.SimpleQueue[Message | None] = queue.SimpleQueue()

    def serve(self, deliver: Callable[[Message], None]) -> None:
        text = "the agent has ended"
        try:
            Agent(self._inbox.get, deliver).serve()
        except Exception as error:
            text = f"the launcher failed: {error!r}"
        deliver(Disconnected(text, 1))

    def send(self, message: Message) -> None:
        self._inbox.put(message)

    def close(self) -> None:
        self._inbox.put(None)

    def kill(self, timeout: float) -> None:
        """The thread ends with the launcher, and the subreapers then kill the workers."""
