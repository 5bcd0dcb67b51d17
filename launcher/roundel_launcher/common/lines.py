"""Cuts a stream into lines, in time that is linear in its length however it arrives."""

LONGEST_LINE = 1 << 20


class Lines:
    """Keeps every byte but the newlines."""

    def __init__(self) -> None:
        self.unfinished = bytearray()

    def add(self, data: bytes) -> list[bytes]:
        """Return the lines that it completes."""
        *lines, rest = data.split(b"\n")
        if lines:
            lines[0] = self.take() + lines[0]
        self.unfinished += rest
        return lines

    def take(self) -> bytes:
        line = bytes(self.unfinished)
        self.unfinished.clear()
        return line


class ShownLines:
    """Text that follows a carriage return begins the line anew, as a progress bar's states do.

    A state that is overwritten becomes a line of its own if `keeps_states`, and is dropped if not.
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
        if len(self.unfinished) > LONGEST_LINE:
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
