"""Abstract Unix sockets on which an agent serves processes of its own user, and no others."""

import contextlib
import errno
import os
import selectors
import socket
import struct

CREDENTIALS = struct.Struct("iII")


def listen(name: str, kind: socket.SocketKind) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX, kind)
    listener.bind("\0" + name)
    listener.listen(socket.SOMAXCONN)
    return listener


def accept(listener: socket.socket) -> tuple[socket.socket, int]:
    """The next connection from this user, and the pid of its other end."""
    while True:
        connection, _ = listener.accept()
        pid, user, _ = _peer_of(connection)
        if user == os.geteuid():
            return connection, pid
        connection.close()


def connect(name: str) -> socket.socket:
    """A stream to a listener of this user. Anyone can bind a name that has become free."""
    with contextlib.ExitStack() as on_error:
        connection = on_error.enter_context(socket.socket(socket.AF_UNIX))
        connection.connect("\0" + name)
        if _peer_of(connection)[1] != os.geteuid():
            raise PermissionError(errno.EACCES, f"the socket {name} is another user's")
        on_error.pop_all()
    return connection


def _peer_of(connection: socket.socket) -> tuple[int, ...]:
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size)
    return CREDENTIALS.unpack(peer)


class LocalServer:
    """It never blocks. A selector sees it as readable when any of its sockets is."""

    def __init__(self, name: str, kind: socket.SocketKind) -> None:
        self.name = name
        self._listener = listen(name, kind)
        self._listener.setblocking(False)
        self._pids: dict[socket.socket, int] = {}
        self._selector = selectors.EpollSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)

    def fileno(self) -> int:
        return self._selector.fileno()

    def close(self) -> None:
        for connection in (*self._pids, self._listener):
            connection.close()
        self._selector.close()

    def _readable(self) -> list[socket.socket]:
        """Accepts new connections first. The oldest connection comes first."""
        with contextlib.suppress(OSError):
            while True:
                self._add(*accept(self._listener))
        ready = {key.fileobj for key, _ in self._selector.select(0)}
        return [connection for connection in self._pids if connection in ready]

    def _add(self, connection: socket.socket, pid: int) -> None:
        connection.setblocking(False)
        self._pids[connection] = pid
        self._selector.register(connection, selectors.EVENT_READ)

    def _drop(self, connection: socket.socket) -> None:
        self._selector.unregister(connection)
        del self._pids[connection]
        connection.close()
