"""Passes the ranks' output on as whole lines, each tagged with where it came from."""

import os
import re
import select
import selectors
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

STREAMS = {"stdout": 1, "stderr": 2}
LONGEST_LINE = 1 << 20
ERASE_LINE = b"\r\x1b[K"


@dataclass
class _Source:
    tag: bytes
    target: int
    unfinished: bytes = b""


class Relay:
    """Reads pipes on a thread of its own, so that a slow reader never delays a signal."""

    def __init__(self, on_closed_output: Callable[[], None]) -> None:
        self._on_closed_output = on_closed_output
        self._selector = selectors.DefaultSelector()
        self._sources: list[_Source] = []
        self._terminals = {target for target in STREAMS.values() if os.isatty(target)}
        # The source whose unfinished line, a prompt or a progress bar, is on the terminal.
        self._live: _Source | None = None
        self._stop_signal, self._stopper = os.pipe()
        self._selector.register(self._stop_signal, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._run, daemon=True)

    def add(self, pipe: int, stream: str, rank: int | None) -> None:
        """Read a pipe once started. Lines that belong to no rank get no tag."""
        source = _Source(b"" if rank is None else f"[{rank}]<{stream}>:".encode(), STREAMS[stream])
        self._sources.append(source)
        self._selector.register(pipe, selectors.EVENT_READ, source)

    def start(self) -> None:
        self._thread.start()

    def finish(self, patience: float | None) -> None:
        """Pass on what the pipes still hold."""
        os.close(self._stopper)
        self._thread.join(patience)

    def _run(self) -> None:
        while self._read_ready(None):
            pass
        self._selector.unregister(self._stop_signal)
        # A process that has escaped the job may hold a pipe open, and even go on writing.
        deadline = time.monotonic() + 1
        while self._read_ready(0) and time.monotonic() < deadline:
            pass
        for source in self._sources:
            self._end_line(source)

    def _read_ready(self, timeout: float | None) -> bool:
        ready = [key for key, _ in self._selector.select(timeout)]
        for key in ready:
            if key.data is None:
                continue
            if data := os.read(key.fd, LONGEST_LINE):
                self._take(key.data, data)
            else:
                self._selector.unregister(key.fd)
                self._end_line(key.data)
        return bool(ready) and all(key.data is not None for key in ready)

    def _end_line(self, source: _Source) -> None:
        if source.unfinished:
            self._take(source, b"\n")

    def _take(self, source: _Source, data: bytes) -> None:
        text = source.unfinished + data
        if source.target in self._terminals:
            text = re.sub(rb"(?m)^[^\n]*\r(?=[^\r\n])", b"", text)  # Drop what is overwritten.
        else:
            # In a file, each state of a progress bar is a line.
            text = re.sub(rb"\r+(?=[^\r\n])", b"\n", re.sub(rb"(?m)^\r+", b"", text))
        *lines, source.unfinished = text.split(b"\n")
        if len(source.unfinished) > LONGEST_LINE:
            lines.append(source.unfinished)
            source.unfinished = b""
        whole = b"".join(source.tag + line + b"\n" for line in lines)
        if source.target in self._terminals:
            whole = (ERASE_LINE if self._live else b"") + whole
            if source.unfinished:
                self._live = source
            elif self._live is source:
                self._live = None
            whole += self._live.tag + self._live.unfinished if self._live else b""
        self._write(source.target, whole)

    def _write(self, target: int, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(target, data) :]
            except BlockingIOError:
                select.select([], [target], [])
            except BrokenPipeError:
                self._on_closed_output()
                return
            except OSError:
                return  # A full disk is no reason to lose a training run.
