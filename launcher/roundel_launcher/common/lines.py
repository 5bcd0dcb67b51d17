"""Cuts output into lines."""

import queue
import threading
from collections.abc import Iterable

MAX_LINE_BYTES = 1 << 20


def read_in_background(*pipes: Iterable[bytes]) -> queue.SimpleQueue[tuple[int, bytes]]:
    """A queue that gets each line with the index of its pipe, and b"" at the end of each pipe."""
    lines: queue.SimpleQueue[tuple[int, bytes]] = queue.SimpleQueue()

    def read(index: int) -> None:
        for line in pipes[index]:
            lines.put((index, line))
        lines.put((index, b""))

    for index in range(len(pipes)):
        threading.Thread(target=read, args=[index], daemon=True).start()
    return lines


class TerminalLines:
    """Text that follows a carriage return begins the line anew, as a progress bar's states do.

    A state that is overwritten becomes a line of its own if `keeps_states`, and is dropped if not.
    The time taken is linear in the length of the stream, however it is cut into pieces.
    """

    def __init__(self, keeps_states: bool) -> None:
        self.unfinished = bytearray()
        self._keeps_states = keeps_states
        # Whether a carriage return has come since the last of that text.
        self._has_returned = False

    def add(self, data: bytes) -> list[bytes]:
        """Return the lines that it completes, or that have grown too long to hold."""
        *ended, rest = data.split(b"\n")
        lines: list[bytes] = []
        for piece in ended:
            if self.unfinished or self._has_returned or b"\r" in piece:
                self._extend(piece, lines)
                piece = self._take() + b"\r" * self._has_returned
                self._has_returned = False
            lines.append(piece)
        self._extend(rest, lines)
        if len(self.unfinished) > MAX_LINE_BYTES:
            lines.append(self._take())
        return lines

    def _extend(self, piece: bytes, lines: list[bytes]) -> None:
        for at, state in enumerate(piece.split(b"\r")):
            self._has_returned |= at > 0 and bool(self.unfinished)
            if state and self._has_returned:
                self._has_returned, overwritten = False, self._take()
                lines += [overwritten] * self._keeps_states
            self.unfinished += state

    def _take(self) -> bytes:
        line = bytes(self.unfinished)
        self.unfinished.clear()
        return line
