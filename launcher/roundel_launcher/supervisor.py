"""Watches a job's processes, and ends them all when one fails or the user says so."""

import contextlib
import ctypes
import os
import queue
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from roundel_launcher.output import STREAMS, SinkOpener
from roundel_launcher.relay import Relay

# After a failure, the other ranks first get a moment to report it themselves.
SECONDS_BEFORE_SIGTERM = 3.0
SECONDS_BEFORE_SIGKILL = 3.0
PR_SET_PDEATHSIG = 1


def catch_signals(handler: Callable[[int], None]) -> None:
    """Have those that ask a job to end reported, in place of their usual effect."""
    numbers = [signal.SIGINT, signal.SIGQUIT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it.
        numbers.append(signal.SIGHUP)
    for number in numbers:
        signal.signal(number, lambda received, _: handler(received))


@dataclass
class _Child:
    process: subprocess.Popen[bytes]
    rank: int | None

    def exit_code(self) -> int | None:
        """Negative for a signal. It stays a zombie, so that no stranger can get its session id."""
        ended = os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if ended is None:
            return None
        return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status


class Supervisor:
    """Each child leads a session, by which its descendants can be found and ended with it."""

    def __init__(
        self,
        open_sink: SinkOpener,
        on_failure: Callable[[int], None] = lambda _: None,
        where: str = "",
    ) -> None:
        self._open_sink = open_sink
        self._on_failure = on_failure
        self._where = where
        self._children: list[_Child] = []
        self._signal_pipes: list[int] = []
        self._signals: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._interruption: int | None = None
        self._told_failures: list[tuple[int, int | None]] = []
        self.relay = Relay()
        notices, self._notices = os.pipe()
        self.relay_output(notices, None, "stderr")
        catch_signals(self.interrupt)
        signal.signal(signal.SIGCHLD, lambda number, _: self._signals.put(number))

    def relay_output(self, pipe: int, rank: int | None, stream: str) -> None:
        self.relay.add(pipe, self._open_sink(rank, stream))

    def signal_through(self, pipe: int) -> None:
        """For a rank that is no child: write its signals' numbers to a pipe."""
        self._signal_pipes.append(pipe)

    def interrupt(self, number: int) -> None:
        """Act as if this process had got the signal. Any thread may call this."""
        self._signals.put(number)

    def fail(self, status: int, rank: int | None = None) -> None:
        """Tell of a failure that is no child's: of that rank, or of another host."""
        self._told_failures.append((status, rank))
        self._signals.put(signal.SIGCHLD)

    def start(self, command: Sequence[str], environment: dict[str, str], rank: int | None) -> None:
        """Start a rank, or with `rank` None a program that starts the ranks and ends after them."""
        prctl = ctypes.CDLL(None).prctl
        if_orphaned = signal.SIGTERM if rank is None else signal.SIGKILL
        pipes = {stream: os.pipe() for stream in STREAMS}
        process = subprocess.Popen(
            command,
            env=environment,
            stdin=None if rank == 0 else subprocess.DEVNULL,
            stdout=pipes["stdout"][1],
            stderr=pipes["stderr"][1],
            start_new_session=True,
            preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, if_orphaned),
        )
        self._children.append(_Child(process, rank))
        for stream, (reader, writer) in pipes.items():
            os.close(writer)
            self.relay_output(reader, rank, stream)

    def wait(self) -> int:
        """Return the status of the first child that fails, or 0, once the whole job is gone."""
        self.relay.start()
        status = self._first_failure()
        if status != 0:
            self._on_failure(status)
            if self._interruption is None:
                self._linger(SECONDS_BEFORE_SIGTERM)
            number = self._interruption or signal.SIGTERM
            self._signal_ranks(signal.SIGTERM if number == signal.SIGPIPE else number)
            self._linger(SECONDS_BEFORE_SIGKILL)
            self._signal_ranks(signal.SIGKILL)
            self._linger(SECONDS_BEFORE_SIGKILL)  # mpirun removes its files.
        _signal_sessions(self._children, signal.SIGKILL)
        for child in self._children:
            child.process.wait()
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self.relay.finish(None if self._interruption is None else SECONDS_BEFORE_SIGKILL)
        return status

    def _is_interrupted_within(self, seconds: float) -> bool:
        """Sleep until any signal comes."""
        with contextlib.suppress(queue.Empty):
            if (number := self._signals.get(timeout=seconds)) != signal.SIGCHLD:
                self._interruption = number
                return True
        return False

    def _first_failure(self) -> int:
        while True:
            codes = [child.exit_code() for child in self._children]
            for status, rank in self._told_failures:
                if rank is not None:
                    self._report(f"rank {rank}", status)
                return status
            for child, code in zip(self._children, codes, strict=True):
                if code:
                    self._report("mpirun" if child.rank is None else f"rank {child.rank}", code)
                    return code if code > 0 else 128 - code
            if None not in codes:
                return 0
            # A signal that lands on the relay's thread does not wake this one.
            if self._is_interrupted_within(0.25):
                return 128 + (self._interruption or 0)

    def _report(self, who: str, code: int) -> None:
        how = f"exited with status {code}"
        if code < 0:
            how = f"got signal {-code} ({signal.strsignal(-code)})"
        os.write(self._notices, f"roundel: {who}{self._where} {how}\n".encode())

    def _linger(self, seconds: float) -> None:
        """Give the children time to end, unless the user loses patience."""
        deadline = time.monotonic() + seconds
        while any(child.exit_code() is None for child in self._children):
            if time.monotonic() > deadline or self._is_interrupted_within(0.05):
                return

    def _signal_ranks(self, number: int) -> None:
        """Signal everything in the job but mpirun, which would kill the ranks at once."""
        _signal_sessions([child for child in self._children if child.rank is not None], number)
        for pipe in self._signal_pipes:
            os.write(pipe, b"%d\n" % number)


def _signal_sessions(leaders: Sequence[_Child], number: int) -> None:
    sessions = {leader.process.pid for leader in leaders}
    for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if os.getsid(pid) in sessions:
                os.kill(pid, number)
