"""Reads keys and signals while `roundel top` has the screen."""

import contextlib
import enum
import os
import select
import signal
import socket
import termios
import tty
from collections.abc import Iterator

# With their default actions, the first three would leave the terminal without echo or a cursor.
_SIGNALS = signal.SIGTERM, signal.SIGQUIT, signal.SIGTSTP, signal.SIGWINCH


class Event(enum.Enum):
    REFRESH = enum.auto()
    QUIT = enum.auto()
    SUSPEND = enum.auto()


class Terminal:
    def __init__(self, signals: socket.socket) -> None:
        self._signals = signals

    def wait(self, seconds: float) -> Event:
        """A key or a new size of the window ends the wait early."""
        keyboard = [0] if os.isatty(0) else []
        ready = select.select([self._signals.fileno(), *keyboard], [], [], seconds)[0]
        if self._signals.fileno() in ready:
            numbers = set(self._signals.recv(64)) - {signal.SIGWINCH}
            if numbers:
                return Event.SUSPEND if numbers == {signal.SIGTSTP} else Event.QUIT
        if 0 in ready:
            keys = os.read(0, 64)
            if not keys or b"q" in keys.lower():
                return Event.QUIT
        return Event.REFRESH


@contextlib.contextmanager
def take_over() -> Iterator[Terminal]:
    with contextlib.ExitStack() as stack:
        reader, writer = map(stack.enter_context, socket.socketpair())
        writer.setblocking(False)
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
        for number in _SIGNALS:
            stack.callback(signal.signal, number, signal.signal(number, lambda *_: None))
        if os.isatty(0):
            stack.callback(termios.tcsetattr, 0, termios.TCSAFLUSH, termios.tcgetattr(0))
            tty.setcbreak(0)
        yield Terminal(reader)
