"""Messages between the launcher and an agent: a line of JSON, and the bytes that it announces."""

import contextlib
import json
import threading
from typing import IO, Any

Message = dict[str, Any]
# An agent's first line starts with this, so that what a login prints before it can be skipped.
GREETING = b"roundel-agent "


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
