"""Messages between the launcher and an agent: a line of JSON, and the bytes that it announces."""

import contextlib
import json
import queue
import threading
from collections.abc import Callable
from typing import IO, Any

Message = dict[str, Any]
# An agent's first line starts with this, so that what a login prints before it can be skipped.
GREETING = b"roundel-agent "
# While a job runs, neither end is silent for longer.
SECONDS_BETWEEN_PULSES = 0.5


class Channel:
    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        self._incoming = incoming
        self._outgoing = outgoing
        self._sending = threading.Lock()

    def send(self, kind: str, data: bytes = b"", **fields: Any) -> None:
        head = json.dumps({"kind": kind, "bytes": len(data), **fields})
        self.write(head.encode() + b"\n" + data)

    def write(self, data: bytes) -> None:
        """If the other end is gone, it is `receive` that says so."""
        with self._sending, contextlib.suppress(OSError, ValueError):
            self._outgoing.write(data)
            self._outgoing.flush()

    def receive(self) -> Message | None:
        try:
            message: Message = json.loads(self._incoming.readline())
        except (OSError, ValueError):
            return None
        return message | {"data": self._incoming.read(message["bytes"])}

    def close(self) -> None:
        with self._sending, contextlib.suppress(OSError):
            self._outgoing.close()


class Outbox:
    """Sends in order from a thread of its own, so that a clogged connection holds nobody up."""

    def __init__(self, send: Callable[..., None]) -> None:
        self._send = send
        self._messages: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def post(self, kind: str, **fields: Any) -> None:
        """Safe in a signal handler, and on any thread."""
        self._messages.put({"kind": kind, **fields})

    def close(self, patience: float | None) -> None:
        self._messages.put(None)
        self._thread.join(patience)

    def _run(self) -> None:
        while True:
            try:
                message = self._messages.get(timeout=SECONDS_BETWEEN_PULSES)
            except queue.Empty:
                message = {"kind": "pulse"}
            if message is None:
                return
            self._send(**message)
