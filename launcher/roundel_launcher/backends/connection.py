"""Relays an agent's channel between two processes, from `forward` to a `ConnectionChannel`.

On Ray and Spark a message passes through two such connections. One joins the launcher to the
program that called it, which alone can talk to the cluster. The other joins that program to the
actor or task whose child the agent is.
"""

import contextlib
import io
import socket
import threading
from collections.abc import Callable
from typing import IO, Any, Protocol, cast

from roundel_launcher.agent.messages import Disconnected, Message
from roundel_launcher.agent.stream import READ_BYTES, MessageStream
from roundel_launcher.backends.base import Channel
from roundel_launcher.backends.shell import CONNECTION_LOST

# A disconnected agent exits by itself once its workers have saved. This is for one that is frozen.
AGENT_EXIT_TIMEOUT = 300.0


class Transport(Protocol):
    """A socket, or anything else that has these of its methods."""

    def recv(self, size: int, /) -> bytes: ...
    def sendall(self, data: bytes, /) -> None: ...
    def shutdown(self, how: int, /) -> None: ...
    def close(self) -> None: ...


class Connection(io.RawIOBase):
    """Any thread may call `close`, which wakes the threads that send and receive."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self.messages = MessageStream(io.BufferedReader(self, 1 << 16), cast(IO[bytes], self))

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._transport.recv(min(len(buffer), READ_BYTES))
        buffer[: len(data)] = data
        return len(data)

    def write(self, data: Any) -> int:
        self._transport.sendall(data)
        return len(data)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._transport.shutdown(socket.SHUT_RDWR)
        self._transport.close()
        super().close()


class ConnectionChannel:
    """`reason` is reported if the connection ends with no `Disconnected` from the other side."""

    def __init__(self, connection: Connection, reason: str) -> None:
        self._connection = connection
        self._reason = reason

    def serve(self, deliver: Callable[[Message], None]) -> None:
        while message := self._connection.messages.receive():
            if isinstance(message, Disconnected):
                break
            deliver(message)
        self.close()
        deliver(message or Disconnected(self._reason, CONNECTION_LOST))

    def send(self, message: Message) -> None:
        self._connection.messages.send(message)

    def close(self) -> None:
        self._connection.close()

    def kill(self, timeout: float) -> None:
        self.close()

    def abort(self, reason: str) -> None:
        self._reason = reason
        self.close()


def forward(connection: Connection, channel: Channel, adapt: Callable[[Message], None]) -> None:
    """Pass messages both ways, until the driver's side closes the connection.

    `adapt` may change each message for the agent.
    """

    def serve() -> None:
        channel.serve(connection.messages.send)
        channel.close()  # This wakes a `send` to an agent that never started.

    threading.Thread(target=serve, daemon=True).start()
    try:
        while message := connection.messages.receive():
            adapt(message)
            channel.send(message)
    finally:
        connection.close()
        channel.close()
    channel.kill(AGENT_EXIT_TIMEOUT)
