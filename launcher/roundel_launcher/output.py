"""Passes the ranks' output on as whole lines, each tagged with where it came from."""

import contextlib
import functools
import itertools
import os
import re
import select
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from roundel_launcher.job import LaunchError

STREAMS = {"stdout": 1, "stderr": 2}
LONGEST_LINE = 1 << 20
ERASE_LINE = b"\r\x1b[K"

# Takes the pieces of one stream, and no bytes at its end.
Sink = Callable[[bytes], None]
# Takes a rank, or None for what belongs to no rank, and a stream's name.
SinkOpener = Callable[[int | None, str], Sink]


def tell(text: str) -> None:
    """Say something in the launcher's own name."""
    with contextlib.suppress(OSError):
        print(f"roundel: {text}", file=sys.stderr, flush=True)


class RankFiles:
    """The files of --output-filename."""

    def __init__(self, folder: Path, size: int) -> None:
        self._folder = folder
        self._digits = len(str(size - 1))
        self._begun: set[Path] = set()
        self._ended: set[Path] = set()
        try:
            for rank, stream in itertools.product(range(size), STREAMS):
                self._write(self._path(rank, stream), b"")
        except OSError as error:
            raise LaunchError(f"cannot write {error.filename}: {error.strerror}") from None

    def append(self, rank: int, stream: str, data: bytes) -> None:
        """In an elastic job, `rank` may be one that came later."""
        if (path := self._path(rank, stream)) in self._ended:
            return
        try:
            self._write(path, data)
        except OSError as error:
            tell(f"{path} ends here: {error.strerror}")
            self._ended.add(path)

    def _path(self, rank: int, stream: str) -> Path:
        return self._folder / f"rank.{rank:0{self._digits}}" / stream

    def _write(self, path: Path, data: bytes) -> None:
        if is_new := path not in self._begun:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._begun.add(path)
        # Opened for each piece, since a large job has more streams than a process has files.
        with path.open("wb" if is_new else "ab") as file:
            file.write(data)


@dataclass
class _Source:
    rank: int | None
    stream: str
    tag: bytes
    target: int
    unfinished: bytes = b""


class Printer:
    """Its sinks may be called from any thread."""

    def __init__(self, shows_time: bool = False) -> None:
        self.on_closed_output: Callable[[], None] = lambda: None
        self._is_closed = False
        self._lock = threading.Lock()
        self._files: RankFiles | None = None
        self._shows_time = shows_time
        self._terminals = {target for target in STREAMS.values() if os.isatty(target)}
        # The source whose unfinished line, a prompt or a progress bar, is on the terminal.
        self._live: _Source | None = None

    def copy_into(self, folder: Path, size: int) -> None:
        """Also keep each stream of each rank in a file, byte for byte."""
        self._files = RankFiles(folder, size)

    def open(self, rank: int | None, stream: str) -> Sink:
        tag = b"" if rank is None else f"[{rank}]<{stream}>:".encode()
        source = _Source(rank, stream, tag, STREAMS[stream])
        return functools.partial(self._accept, source)

    def _accept(self, source: _Source, data: bytes) -> None:
        with self._lock:
            if data:
                if self._files and source.rank is not None:
                    self._files.append(source.rank, source.stream, data)
                self._take(source, data)
            elif source.unfinished:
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
        stamp = time.ctime().encode() if self._shows_time and source.tag else b""
        whole = b"".join(stamp + source.tag + line + b"\n" for line in lines)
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
                if not self._is_closed:
                    self._is_closed = True
                    self.on_closed_output()
                return
            except OSError:
                return  # A full disk is no reason to lose a training run.
