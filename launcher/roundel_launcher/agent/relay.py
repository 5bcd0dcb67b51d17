"""Reads pipes on a thread of its own, so that a slow reader never delays a signal."""

import os
import selectors
import threading
import time
from collections.abc import Callable

READ_BYTES = 1 << 20
# Takes the pieces of one stream, and then b"" at its end.
Sink = Callable[[bytes], None]


class Relay:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._stop_reader, self._stop_writer = os.pipe()
        self._selector.register(self._stop_reader, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def add(self, pipe: int, sink: Sink) -> None:
        """The pipe is closed at its end."""
        self._selector.register(pipe, selectors.EVENT_READ, sink)

    def finish(self) -> None:
        """Pass on what the pipes still hold."""
        os.close(self._stop_writer)
        self._thread.join()

    def _run(self) -> None:
        while self._read_ready(None):
            pass
        self._selector.unregister(self._stop_reader)
        # A process that has escaped the job may hold a pipe open, and even go on writing.
        deadline = time.monotonic() + 1
        while self._read_ready(0) and time.monotonic() < deadline:
            pass
        for key in self._selector.get_map().values():
            key.data(b"")
            os.close(key.fd)
        os.close(self._stop_reader)
        self._selector.close()

    def _read_ready(self, timeout: float | None) -> bool:
        ready = [key for key, _ in self._selector.select(timeout)]
        for key in ready:
            if key.data is not None:
                key.data(data := os.read(key.fd, READ_BYTES))
                if not data:
                    self._selector.unregister(key.fd)
                    os.close(key.fd)
        return bool(ready) and all(key.data is not None for key in ready)
