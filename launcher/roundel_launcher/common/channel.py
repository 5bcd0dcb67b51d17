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
LONGEST_HEAD = 1 << 26
LARGEST_READ = 1 << 20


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
        """None at the end of the stream, and at anything that is not a whole message."""
        try:
            match json.loads(self._incoming.readline(LONGEST_HEAD)):
                case {"kind": str(), "bytes": int(count)} as head if count >= 0:
                    return {**head, "data": self._read(count)}
        except (OSError, ValueError, EOFError, RecursionError):
            pass
        return None

    def _read(self, count: int) -> bytes:
        """In pieces, so that a wrong count takes no more memory than the bytes that come."""
        pieces = []
        while count:
            if not (piece := self._incoming.read(min(count, LARGEST_READ))):
                raise EOFError
            pieces.append(piece)
            count -= len(piece)
        return b"".join(pieces)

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
