"""Connection tests between hosts: each answers with a word of its own, and calls the others.

The word only tells hosts apart. It is no secret, and gives no access to anything.
"""

import contextlib
import errno
import os
import re
import secrets
import selectors
import socket
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

from roundel_launcher.common.errors import LaunchError
from roundel_launcher.common.interfaces import LOOPBACK, own_addresses, preference

SECONDS_TO_ANSWER = 8.0
NO_ANSWER_YET = "slower to answer than another address"


class Call(NamedTuple):
    ip: str
    port: int
    # What the right host answers. Another may have the same address, on a network of its own.
    word: str


class Responder:
    """Tells its word to whoever connects, and reads nothing from them."""

    def __init__(self, ports: range) -> None:
        self.word = secrets.token_hex(8)
        # Bytes that follow the word, so that it travels in a packet of full size.
        self.padding = 0
        # Rank 0 may take the port later, on any address.
        self._reservation, on_loopback = _claim(ports)
        self.port: int = self._reservation.getsockname()[1]
        self._listeners: dict[socket.socket, threading.Thread] = {}
        self._answer_at(on_loopback)

    def open_to_other_hosts(self) -> None:
        """On the addresses that ROUNDEL_IFACE allows. Until now it listens on the loopback."""
        wish = os.environ.get("ROUNDEL_IFACE", "")
        for ip in {a.ip for a in own_addresses() if preference(a, wish) is not None} - {LOOPBACK}:
            with contextlib.suppress(OSError):  # The callers find out, and take another address.
                self._answer_at(_listener(ip, self.port))

    def stop(self) -> None:
        """Stop listening, but keep the kernel from handing out the port."""
        while self._listeners:
            listener, thread = self._listeners.popitem()
            listener.shutdown(socket.SHUT_RDWR)
            thread.join()
            listener.close()

    def _answer_at(self, listener: socket.socket) -> None:
        thread = threading.Thread(target=self._serve, args=[listener], daemon=True)
        self._listeners[listener] = thread
        thread.start()

    def _serve(self, listener: socket.socket) -> None:
        while True:
            try:
                with listener.accept()[0] as caller:
                    caller.sendall(self.word.encode() + bytes(self.padding))
            except ConnectionError:
                continue
            except OSError:
                return


def reserve(ports: range) -> socket.socket:
    """Hold a free port, which the kernel then hands to nobody, but on which a rank may listen."""
    reservation, trial = _claim(ports)
    trial.close()
    return reservation


def spare_port(preferred: range = range(0)) -> int:
    """For torch.distributed's store. From the end of the range, since ranks take from its start."""
    for port in (*reversed(preferred), 0):
        with contextlib.suppress(OSError), _bound(port) as trial:
            return int(trial.getsockname()[1])
    raise LaunchError("no port is free")


def allowed_ports() -> tuple[int, int]:
    """The first port in a valid ROUNDEL_PORTS, and the one after the last."""
    ends = re.split("[-:]", os.environ.get("ROUNDEL_PORTS", "").strip() or "0")
    return int(float(ends[0])), int(float(ends[-1])) + 1


def make_calls(
    calls: Sequence[Call], grace: float, patience: float = SECONDS_TO_ANSWER
) -> list[str]:
    """Each call's problem, or "". Once every host has answered, the rest get `grace` seconds."""
    problems = [NO_ANSWER_YET] * len(calls)
    unheard = {call.word for call in calls}
    deadline = limit = time.monotonic() + patience
    with selectors.DefaultSelector() as selector, contextlib.ExitStack() as sockets:
        for index, call in enumerate(calls):
            try:
                line = socket.socket(socket.AF_INET6 if ":" in call.ip else socket.AF_INET)
                sockets.enter_context(line).setblocking(False)
                with contextlib.suppress(BlockingIOError):
                    line.connect((call.ip, call.port))
                selector.register(line, selectors.EVENT_READ, index)
            except OSError as error:
                problems[index] = str(error.strerror)
        while selector.get_map() and (ready := selector.select(deadline - time.monotonic())):
            for key, _ in ready:
                selector.unregister(key.fd)
                problems[key.data] = _problem(key.fd, calls[key.data].word)
                if not problems[key.data]:
                    unheard.discard(calls[key.data].word)
            if not unheard:
                deadline = min(deadline, time.monotonic() + grace)
    is_final = deadline == limit
    return ["no answer" if is_final and text == NO_ANSWER_YET else text for text in problems]


def _problem(line: int, word: str) -> str:
    try:
        return "" if os.read(line, len(word)) == word.encode() else "something else answers"
    except OSError as error:
        return str(error.strerror)


def _claim(ports: range) -> tuple[socket.socket, socket.socket]:
    """A port that is free on all addresses: bound there, and listening only on the loopback."""
    for port in reversed(ports):  # Ranks take theirs from the other end.
        try:
            reservation = _bound(port)
            return reservation, _listener(LOOPBACK, reservation.getsockname()[1])
        except OSError as error:
            if error.errno not in (errno.EADDRINUSE, errno.EACCES):
                raise LaunchError(f"cannot listen on the loopback: {error.strerror}") from None
    raise LaunchError(f"no port from {ports[0]} to {ports[-1]} is free; widen ROUNDEL_PORTS")


def _listener(ip: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in ip else socket.AF_INET
    return socket.create_server((ip, port), family=family, backlog=socket.SOMAXCONN)


def _bound(port: int) -> socket.socket:
    has_ipv6 = socket.has_dualstack_ipv6()
    bound = socket.socket(socket.AF_INET6 if has_ipv6 else socket.AF_INET)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if has_ipv6:
        bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    bound.bind(("", port))
    return bound
