"""Has a host's workers write their last commit to a file before the job ends.

Each worker that is in its elastic function connects, and sends its number. It then gets `write` or
`release`, and answers in JSON: a `path` and its `commits`, a `problem`, or neither. A worker that
fails writes without being asked. The workers' end is roundel/elastic/_checkpoint.py.
"""

import contextlib
import json
import socket
import threading
from collections.abc import Callable, Container

from roundel_launcher.agent import local_socket
from roundel_launcher.agent.messages import CommitReport

MAX_PACKET_BYTES = 1 << 14


class CommitServer:
    """Any thread may use it, and `on_report` may be called on any thread."""

    def __init__(self, agent_socket: str, on_report: Callable[[CommitReport], None]) -> None:
        self._listener = local_socket.listen(f"{agent_socket}-rescue", socket.SOCK_SEQPACKET)
        self._on_report = on_report
        # The workers that have yet to answer.
        self._waiting: dict[socket.socket, int] = {}
        self._change = threading.Condition()
        threading.Thread(target=self._accept, daemon=True).start()

    def write(self, workers: Container[int], timeout: float) -> None:
        """Returns when those workers have all answered or exited, or after the timeout."""
        with self._change:
            asked = self._send(b"write", workers)
            if not self._change.wait_for(lambda: asked.isdisjoint(self._waiting), timeout):
                problem = f"it took more than {timeout:g} s (--grace-period)"
                self._on_report(CommitReport(problem=problem))

    def release(self, worker: int) -> None:
        """Tell a worker that it need not write."""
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
            connection, _ = local_socket.accept(self._listener)
            threading.Thread(target=self._serve, args=[connection], daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError, ValueError):
            number = int(connection.recv(MAX_PACKET_BYTES))
            with self._change:
                self._waiting[connection] = number
            try:
                if report := _parse(connection.recv(MAX_PACKET_BYTES)):
                    self._on_report(report)
            finally:
                with self._change:
                    del self._waiting[connection]
                    self._change.notify_all()
            connection.recv(1)  # The worker would take a closed connection for a lost agent.


def _parse(packet: bytes) -> CommitReport | None:
    match json.loads(packet):
        case {"path": str(path), "commits": int(commits)}:
            return CommitReport(path, commits)
        case {"problem": str(problem)}:
            return CommitReport(problem=problem)
    return None
