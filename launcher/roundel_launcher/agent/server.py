"""The socket between an agent and the ranks of its host. Their end is in control/agent/.

A packet is a header of words, a newline, and free text. Unknown headers are ignored both ways.

    from a rank   hello RANK PID | failed RANK | lost RANK CULPRIT CULPRITS_PID KIND | note RANK
    to all ranks  ended RANK PID     that rank's process has ended, and the text says how
                  absent SIZE RANK   that rank will never call `init`; late callers get this too

RANK is -1 from a process whose `init` has failed, and so is a CULPRIT that is not known. KIND says
what became of the culprit, as `Failure::Kind` does in C++.

An elastic job adds these, in which GEN numbers its generations.

    from a worker  join WORKER GEN                 it has left GEN, and asks to join the next
                   synced WORKER COMMITS           it holds the training state
    to a worker    wait                            a heartbeat, until the next generation starts
                   assign GEN                      GEN starts; the text has the worker's variables
                   abort GEN                       GEN is aborted
                   change GEN added/removed/mixed  leave GEN at the next commit
                   dismissed                       the worker is no longer part of the job
"""

import contextlib
import re
import secrets
import socket
from collections.abc import Iterator
from typing import NamedTuple

from roundel_launcher.agent import messages as m
from roundel_launcher.agent.local_socket import LocalServer

MAX_PACKET_BYTES = 32 << 10
HEADER = re.compile(
    r"(hello|join) \d{1,9} -?\d{1,9}|(failed|note) -?\d{1,9}|synced \d{1,9} \d{1,19}"
    r"|lost -?\d{1,9} -?\d{1,9} (?P<pid>\d{1,9}) (?P<kind>[a-z]{1,16})",
    re.ASCII,
)


class Packet(NamedTuple):
    sender: int  # Its pid, as this process sees it.
    kind: str
    numbers: list[int]
    text: str
    # Only for "lost": the culprit's pid, and the kind of its failure.
    failure: tuple[int, str] | None = None

    def to_event(self, worker: int) -> m.WorkerEvent | None:
        match self.kind:
            case "hello":
                return m.Initialized(worker, *self.numbers)
            case "note":
                return m.Note(worker, self.text)
            case "failed":
                return m.Failed(worker, self.text)
            case "lost" if self.failure:
                return m.PeerLost(worker, self.text, self.numbers[1], *self.failure)
            case "synced":
                return m.Synced(worker, self.numbers[1])
        return None


def decode_packet(sender: int, data: bytes) -> Packet | None:
    header, _, text = data.decode(errors="replace").partition("\n")
    if not (fields := HEADER.fullmatch(header)):
        return None
    kind, *numbers = header.split()[:3]
    failure = (int(fields["pid"]), fields["kind"]) if kind == "lost" else None
    return Packet(sender, kind, list(map(int, numbers)), text, failure)


class AgentServer(LocalServer):
    def __init__(self) -> None:
        super().__init__(f"roundel-launcher-{secrets.token_hex(12)}", socket.SOCK_SEQPACKET)
        self._silent: set[socket.socket] = set()
        self._absence: tuple[str, str] | None = None

    def receive(self) -> Iterator[Packet]:
        """All that has been sent so far, also by processes that have ended since."""
        for connection in self._readable():
            yield from self._read(connection)

    def waiting_in_init(self) -> set[int]:
        """The pids of the processes that have connected and sent nothing yet."""
        return {self._pids[connection] for connection in self._silent}

    def send(self, header: str, text: str, receiver: int | None = None) -> None:
        """To the process with that pid, or to all."""
        if header.startswith("absent"):
            self._absence = header, text
        packet = f"{header}\n{text}".encode(errors="replace")[:MAX_PACKET_BYTES]
        for connection, pid in self._pids.items():
            if receiver in (None, pid):
                with contextlib.suppress(OSError):  # A rank that does not read has no use for it.
                    connection.send(packet, socket.MSG_NOSIGNAL)

    def _add(self, connection: socket.socket, pid: int) -> None:
        super()._add(connection, pid)
        self._silent.add(connection)
        if self._absence:
            self.send(*self._absence, pid)

    def _read(self, connection: socket.socket) -> Iterator[Packet]:
        while True:
            try:
                data = connection.recv(MAX_PACKET_BYTES)
            except BlockingIOError:
                return
            except ConnectionResetError:
                continue  # It left a packet of ours unread. Its own can still be read.
            self._silent.discard(connection)
            if not data:
                self._drop(connection)
                return
            if packet := decode_packet(self._pids[connection], data):
                yield packet
