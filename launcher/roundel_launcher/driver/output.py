"""Passes the ranks' output on as whole lines, each tagged with where it came from."""

import functools
import itertools
import os
import re
import select
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from roundel_launcher.agent.relay import Sink
from roundel_launcher.common.errors import LaunchError
from roundel_launcher.common.lines import TerminalLines
from roundel_launcher.common.text import log
from roundel_launcher.driver import summary

STREAMS = {"stdout": 1, "stderr": 2}
# On a terminal, this much of an unfinished line is redrawn after each piece of output.
MAX_LIVE_BYTES = 1 << 10
ERASE_LINE = b"\r\x1b[K"


class RankFiles:
    """The files of --output-filename."""

    def __init__(self, folder: Path, size: int) -> None:
        self._folder = folder
        self._digits = len(str(size - 1))
        self._begun: set[Path] = set()
        self._ended: set[Path] = set()
        try:
            self._set_aside_earlier_job()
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
            log(f"{path} ends here: {error.strerror}")
            self._ended.add(path)

    def _set_aside_earlier_job(self) -> None:
        """A job that is requeued must not erase why it failed. Its files get one new number."""
        files = [path for name in STREAMS for path in self._folder.glob(f"rank.[0-9]*/{name}*")]
        latest = [p for p in files if p.name in STREAMS and p.is_file() and not p.is_symlink()]
        if any(path.stat().st_size for path in latest):
            numbers = [int(p.suffix[1:]) for p in files if re.fullmatch(r"\.[0-9]+", p.suffix)]
            for path in latest:
                path.rename(path.with_suffix(f".{max(numbers, default=0) + 1}"))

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
    lines: TerminalLines


class Printer:
    """Its sinks may be called from any thread."""

    def __init__(self, shows_time: bool = False) -> None:
        # Why output is being lost, and what to call when that begins.
        self.error: OSError | None = None
        self.on_error: Callable[[], None] = lambda: None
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
        lines = TerminalLines(keeps_states=STREAMS[stream] not in self._terminals)
        source = _Source(rank, stream, tag, STREAMS[stream], lines)
        return functools.partial(self._accept, source)

    def log(self, lines: Iterable[str], timeout: float | None) -> None:
        """Write the launcher's own lines to standard error, whose reader may be slow."""
        if text := summary.render(lines):
            show = self.open(None, "stderr")
            writer = threading.Thread(target=show, args=[text.encode()], daemon=True)
            writer.start()
            writer.join(timeout)

    def _accept(self, source: _Source, data: bytes) -> None:
        with self._lock:
            if data:
                if self._files and source.rank is not None:
                    self._files.append(source.rank, source.stream, data)
                self._take(source, data)
            elif source.lines.unfinished:
                self._take(source, b"\n")

    def _take(self, source: _Source, data: bytes) -> None:
        lines = source.lines.add(data)
        stamp = time.ctime().encode() if self._shows_time and source.tag else b""
        whole = b"".join(stamp + source.tag + line + b"\n" for line in lines)
        if source.target in self._terminals:
            whole = (ERASE_LINE if self._live else b"") + whole
            if source.lines.unfinished:
                self._live = source
            elif self._live is source:
                self._live = None
            if self._live:
                whole += self._live.tag + self._live.lines.unfinished[-MAX_LIVE_BYTES:]
        self._write(source.target, whole)

    def _write(self, target: int, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[os.write(target, rest) :]
            except BlockingIOError:
                select.select([], [target], [])
            except OSError as error:
                # As for `cat`, only a broken pipe matters on standard error.
                is_fatal = target == STREAMS["stdout"] or isinstance(error, BrokenPipeError)
                if is_fatal and self.error is None:
                    self.error = error
                    self.on_error()
                return
