"""The socket on which the ranks of a host and their supervisor tell each other of failures.

A packet is a header of words, a newline, and free text. Unknown headers are ignored both ways.

    from a rank   hello RANK PID | failed RANK | lost RANK CULPRIT CULPRITS_PID KIND | note RANK
    to all ranks  ended RANK PID | absent SIZE RANK

RANK is -1 from a process whose `init` has failed, and so is a CULPRIT that is not known. KIND says
what became of the culprit, as `Failure::Kind` does in C++.

An elastic job adds these, in which GEN numbers its generations.

    from a worker  seek WORKER GEN | synced WORKER COMMITS
    to a worker    wait | seat GEN | void GEN | change GEN added/removed/mixed | dismissed
"""

import contextlib
import os
import re
import secrets
import selectors
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

LONGEST_PACKET = 32 << 10
CREDENTIALS = struct.Struct("iII")
HEADER = re.compile(
    r"(hello|seek) \d{1,9} -?\d{1,9}|(failed|note) -?\d{1,9}|synced \d{1,9} \d{1,19}"
    r"|lost -?\d{1,9} -?\d{1,9} (?P<pid>\d{1,9}) (?P<kind>[a-z]{1,16})",
    re.ASCII,
)


class Packet(NamedTuple):
    sender: int  # Its pid, as this process sees it.
    kind: str
    numbers: list[int]
    text: str
    # For a loss: the culprit's "pid", and the "kind" of its failure.
    failure: dict[str, int | str] | None = None


def decode_packet(sender: int, data: bytes) -> Packet | None:
    header, _, text = data.decode(errors="replace").partition("\n")
    if not (fields := HEADER.fullmatch(header)):
        return None
    kind, *numbers = header.split()[:3]
    failure = {"pid": int(fields["pid"]), "kind": fields["kind"]} if kind == "lost" else None
    return Packet(sender, kind, list(map(int, numbers)), text, failure)


class RankLine:
    """It never blocks. A selector sees it as readable when `receive` has something to do."""

    def __init__(self) -> None:
        self.name = f"roundel-launcher-{secrets.token_hex(12)}"
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind("\0" + self.name)
        self._listener.listen(socket.SOMAXCONN)
        self._listener.setblocking(False)
        self._senders: dict[socket.socket, int] = {}
        self._yet_to_speak: set[socket.socket] = set()
        self._absence: tuple[str, str] | None = None
        self._selector = selectors.EpollSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)

    def fileno(self) -> int:
        return self._selector.fileno()

    def receive(self) -> Iterator[Packet]:
        """All that has been sent so far, also by processes that have ended since."""
        self._admit()
        ready = {key.fileobj for key, _ in self._selector.select(0)}
        for connection in [connection for connection in self._senders if connection in ready]:
            yield from self._read(connection)

    def waiting_in_init(self) -> set[int]:
        """The ids of the processes that have connected and said nothing yet."""
        return {self._senders[connection] for connection in self._yet_to_speak}

    def announce_end(self, rank: int, pid: int, text: str) -> None:
        self.send(f"ended {rank} {pid}", text)

    def send(self, header: str, text: str, receiver: int | None = None) -> None:
        """To the process of that id, or to all."""
        packet = f"{header}\n{text}".encode(errors="replace")[:LONGEST_PACKET]
        for connection, pid in self._senders.items():
            if receiver in (None, pid):
                with contextlib.suppress(OSError):  # A rank that does not read has no use for it.
                    connection.send(packet, socket.MSG_NOSIGNAL)

    def announce_absence(self, size: int, rank: int, text: str) -> None:
        """Tell those that are in `init`, and those that come later, that a rank never will."""
        self._absence = f"absent {size} {rank}", text
        self.send(*self._absence)

    def close(self) -> None:
        for connection in (*self._senders, self._listener):
            connection.close()
        self._selector.close()

    def _admit(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                peer = connection.getsockopt(
                    socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size
                )
                pid, user, _ = CREDENTIALS.unpack(peer)
                if user != os.geteuid():
                    connection.close()
                    continue
                connection.setblocking(False)
                self._senders[connection] = pid
                self._yet_to_speak.add(connection)
                self._selector.register(connection, selectors.EVENT_READ)
                if self._absence:
                    self.send(*self._absence, pid)

    def _read(self, connection: socket.socket) -> Iterator[Packet]:
        while True:
            try:
                data = connection.recv(LONGEST_PACKET)
            except BlockingIOError:
                return
            except ConnectionResetError:
                continue  # It left an announcement unread. Its own last packets are still here.
            self._yet_to_speak.discard(connection)
            if not data:
                self._selector.unregister(connection)
                del self._senders[connection]
                connection.close()
                return
            if packet := decode_packet(self._senders[connection], data):
                yield packet
