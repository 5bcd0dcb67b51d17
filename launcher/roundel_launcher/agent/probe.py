"""Connection tests between hosts. Each host listens on a port, and connects to the others' ports.

A host sends a random token to whoever connects. It only tells hosts apart, and is no secret.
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

from roundel_launcher.agent.messages import Endpoint, Target
from roundel_launcher.common.errors import LaunchError
from roundel_launcher.common.interfaces import LOOPBACK, iface, own_addresses, preference

PROBE_TIMEOUT = 8.0
NO_ANSWER_YET = "slower to answer than another address"


class ProbeServer:
    """Sends its token to whoever connects, and reads nothing from them."""

    def __init__(self, ports: range) -> None:
        self._token = secrets.token_hex(8)
        self._padding = 0
        self._is_public = False
        # Rank 0 may take the port for the rendezvous later, on any address.
        self._reservation, on_loopback = _claim(ports)
        self._port: int = self._reservation.getsockname()[1]
        self._listeners: dict[socket.socket, threading.Thread] = {}
        self._answer_at(on_loopback)

    def listen(self, is_public: bool, padding: int) -> Endpoint:
        """Public means on all addresses that ROUNDEL_IFACE allows, and not only the loopback."""
        self._padding, addresses = padding, own_addresses()
        if is_public and not self._is_public:
            self._is_public = True
            for ip in {a.ip for a in addresses if preference(a, iface()) is not None} - {LOOPBACK}:
                with contextlib.suppress(OSError):  # The other hosts will choose another address.
                    self._answer_at(_listener(ip, self._port))
        return Endpoint(socket.gethostname(), addresses, self._port, self._token)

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
                with listener.accept()[0] as client:
                    client.sendall(self._token.encode() + bytes(self._padding))
            except ConnectionError:
                continue
            except OSError:
                return


def reserve(ports: range) -> socket.socket:
    """Hold a free port, which the kernel then hands to nobody, but on which a rank may listen."""
    reservation, trial = _claim(ports)
    trial.close()
    return reservation


def free_port(preferred: range = range(0)) -> int:
    """For torch.distributed's store. From the end of the range, since ranks take from its start."""
    for port in (*reversed(preferred), 0):
        with contextlib.suppress(OSError), _bound(port) as trial:
            return int(trial.getsockname()[1])
    raise LaunchError("no port is free")


def allowed_ports(setting: str | None = None) -> list[int]:
    """The first port in a valid ROUNDEL_PORTS, and the one after the last."""
    ends = re.split("[-:]", (setting or os.environ.get("ROUNDEL_PORTS", "")).strip() or "0")
    return [int(float(ends[0])), int(float(ends[-1])) + 1]


def probe(targets: Sequence[Target], grace: float, timeout: float) -> list[str]:
    """Each target's problem, or "".

    Once every host has answered at one of its addresses, the other addresses get `grace` seconds.
    """
    problems = [NO_ANSWER_YET] * len(targets)
    unanswered = {target.token for target in targets}
    deadline = limit = time.monotonic() + timeout
    with selectors.DefaultSelector() as selector, contextlib.ExitStack() as sockets:
        for index, target in enumerate(targets):
            try:
                connection = socket.socket(socket.AF_INET6 if ":" in target.ip else socket.AF_INET)
                sockets.enter_context(connection).setblocking(False)
                with contextlib.suppress(BlockingIOError):
                    connection.connect((target.ip, target.port))
                selector.register(connection, selectors.EVENT_READ, index)
            except OSError as error:
                problems[index] = str(error.strerror)
        while selector.get_map() and (ready := selector.select(deadline - time.monotonic())):
            for key, _ in ready:
                selector.unregister(key.fd)
                problems[key.data] = _problem(key.fd, targets[key.data].token)
                if not problems[key.data]:
                    unanswered.discard(targets[key.data].token)
            if not unanswered:
                deadline = min(deadline, time.monotonic() + grace)
    is_final = deadline == limit
    return ["no answer" if is_final and text == NO_ANSWER_YET else text for text in problems]


def _problem(connection: int, token: str) -> str:
    try:
        return "" if os.read(connection, len(token)) == token.encode() else "something else answers"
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
