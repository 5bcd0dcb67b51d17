"""Has a host's workers write their last commit to a file, before the job's end takes them.

Each worker that is in its elastic function connects, and says its number. It then gets `write` or
`release`, and answers in JSON: a `path` and its `commits`, a `problem`, or neither. It also writes
without being asked, if it fails. Its end is roundel/elastic/_rescue.py.
"""

import contextlib
import json
import os
import socket
import struct
import threading
from collections.abc import Callable, Container
from typing import Any

LONGEST_PACKET = 1 << 14
CREDENTIALS = struct.Struct("iII")


class RescueServer:
    """Any thread may use it. `on_report` is called on one of its own."""

    def __init__(self, launcher_socket: str, on_report: Callable[[dict[str, Any]], None]) -> None:
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(f"\0{launcher_socket}-rescue")
        self._listener.listen(socket.SOMAXCONN)
        self._on_report = on_report
        # The workers that have yet to answer.
        self._waiting: dict[socket.socket, int] = {}
        self._change = threading.Condition()
        threading.Thread(target=self._accept, daemon=True).start()

    def rescue(self, workers: Container[int], seconds: float) -> None:
        """Returns when they have all answered or ended, or after that long."""
        with self._change:
            asked = self._send(b"write", workers)
            if not self._change.wait_for(lambda: asked.isdisjoint(self._waiting), seconds):
                self._on_report({"problem": f"it took more than {seconds:g} s (--grace-period)"})

    def release(self, worker: int) -> None:
        """The job goes on without it, so it need not write."""
        with self._change:
            self._send(b"release", [worker])

    def _send(self, request: bytes, workers: Container[int]) -> set[socket.socket]:
        chosen = {connection for connection, number in self._waiting.items() if number in workers}
        for connection in chosen:
            with contextlib.suppress(OSError):  # It may be writing already.
                connection.send(request, socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)
        return chosen

    def _accept(self) -> None:
        while True:
            connection, _ = self._listener.accept()
            threading.Thread(target=self._serve, args=[connection], daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError, ValueError):
            peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size)
            if CREDENTIALS.unpack(peer)[1] != os.geteuid():
                return
            number = int(connection.recv(LONGEST_PACKET))
            with self._change:
                self._waiting[connection] = number
            try:
                if report := _parse(connection.recv(LONGEST_PACKET)):
                    self._on_report(report)
            finally:
                with self._change:
                    del self._waiting[connection]
                    self._change.notify_all()
            connection.recv(1)  # The worker would take a closed connection for a lost agent.


def _parse(packet: bytes) -> dict[str, Any] | None:
    match json.loads(packet):
        case {"path": str(path), "commits": int(commits)}:
            return {"path": path, "commits": commits}
        case {"problem": str(problem)}:
            return {"problem": problem}
    return None
