"""Carries messages over a byte stream. Each is a line of JSON, followed by its `data` if any."""

import contextlib
import dataclasses
import json
import queue
import threading
import types
import typing
from collections.abc import Callable
from typing import IO, Any

from roundel_launcher.agent.messages import TYPES, Heartbeat, Message

# An agent's first line starts with this, so that what a login prints before it can be skipped.
GREETING = b"roundel-agent "
HEARTBEAT_SECONDS = 0.5
MAX_HEADER_BYTES = 1 << 26
READ_BYTES = 1 << 20


class MessageStream:
    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        self._incoming = incoming
        self._outgoing = outgoing
        self._send_lock = threading.Lock()

    def send(self, message: Message) -> None:
        header = {"type": type(message).__name__, **vars(message)}
        data = header.get("data", b"")
        if "data" in header:
            header["data"] = len(data)
        self.write(json.dumps(header, default=vars).encode() + b"\n" + data)

    def write(self, data: bytes) -> None:
        """Errors are ignored, since `receive` reports a closed connection."""
        with self._send_lock, contextlib.suppress(OSError, ValueError):
            self._outgoing.write(data)
            self._outgoing.flush()

    def receive(self) -> Message | None:
        """Returns None at the end of the stream, and at anything that is not a valid message."""
        with contextlib.suppress(
            OSError, EOFError, ValueError, TypeError, KeyError, RecursionError
        ):
            header = json.loads(self._incoming.readline(MAX_HEADER_BYTES))
            if "data" in header:
                header["data"] = self._read(_decode(int, header["data"]))
            return typing.cast(Message, _decode(TYPES[header["type"]], header))
        return None

    def close(self) -> None:
        with self._send_lock, contextlib.suppress(OSError):
            self._outgoing.close()

    def _read(self, count: int) -> bytes:
        """Reads in pieces, so that a corrupt count allocates no more than what arrives."""
        pieces = []
        while count:
            if count < 0 or not (piece := self._incoming.read(min(count, READ_BYTES))):
                raise EOFError
            pieces.append(piece)
            count -= len(piece)
        return b"".join(pieces)


def _decode(kind: Any, value: Any) -> Any:
    """Check a JSON value against a field's annotation, and rebuild the dataclasses in it."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:  # Always `X | None`.
        return None if value is None else _decode(arguments[0], value)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return kind(**{f.name: _decode(f.type, value[f.name]) for f in dataclasses.fields(kind)})
    expected = (int, float) if kind is float else origin or kind
    if not isinstance(value, typing.cast(Any, expected)):
        raise TypeError(f"expected {kind}")
    return [_decode(arguments[0], item) for item in value] if origin is list else value


class Outbox:
    """Sends in order from its own thread, so that a full connection never blocks the caller."""

    def __init__(self, send: Callable[[Message], None]) -> None:
        self._messages: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, args=[send], daemon=True)
        self._thread.start()

    def post(self, message: Message) -> None:
        """Safe in a signal handler, and on any thread."""
        self._messages.put(message)

    def close(self, timeout: float | None) -> None:
        self._messages.put(None)
        self._thread.join(timeout)

    def _run(self, send: Callable[[Message], None]) -> None:
        while True:
            try:
                message = self._messages.get(timeout=HEARTBEAT_SECONDS)
            except queue.Empty:
                message = Heartbeat()
            if message is None:
                return
            send(message)
