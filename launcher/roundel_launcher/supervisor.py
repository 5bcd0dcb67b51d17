"""Watches a job's processes, and ends them all when one fails or the user says so."""

import contextlib
import ctypes
import os
import queue
import signal
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass

from roundel_launcher.output import STREAMS, Relay

# After a failure, the other ranks first get a moment to report it themselves.
SECONDS_BEFORE_SIGTERM = 3.0
SECONDS_BEFORE_SIGKILL = 3.0
PR_SET_PDEATHSIG = 1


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

    def __init__(self) -> None:
        self._children: list[_Child] = []
        self._signals: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._interruption: int | None = None
        self.relay = Relay(self._on_closed_output)
        self._output_is_closed = False
        notices, self._notices = os.pipe()
        self.relay.add(notices, "stderr", None)
        watched = [signal.SIGCHLD, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it.
            watched.append(signal.SIGHUP)
        for number in watched:
            signal.signal(number, lambda received, _: self._signals.put(received))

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
            self.relay.add(reader, stream, rank)

    def wait(self) -> int:
        """Return the status of the first child that fails, or 0, once the whole job is gone."""
        self.relay.start()
        status = self._first_failure()
        if status != 0:
            if self._interruption is None:
                self._linger(SECONDS_BEFORE_SIGTERM)
            number = self._interruption or signal.SIGTERM
            self._signal_ranks(signal.SIGTERM if number == signal.SIGPIPE else number)
            self._linger(SECONDS_BEFORE_SIGKILL)
            self._signal_ranks(signal.SIGKILL)
            self._linger(SECONDS_BEFORE_SIGKILL)  # mpirun removes its files.
        for child in self._children:
            os.kill(child.process.pid, signal.SIGKILL)
        self._signal_ranks(signal.SIGKILL)
        for child in self._children:
            child.process.wait()
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self.relay.finish(None if self._interruption is None else SECONDS_BEFORE_SIGKILL)
        return status

    def _on_closed_output(self) -> None:
        if not self._output_is_closed:
            self._output_is_closed = True
            self._signals.put(signal.SIGPIPE)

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
            for child, code in zip(self._children, codes, strict=True):
                if code:
                    self._report(child, code)
                    return code if code > 0 else 128 - code
            if None not in codes:
                return 0
            # A signal that lands on the relay's thread does not wake this one.
            if self._is_interrupted_within(0.25):
                return 128 + (self._interruption or 0)

    def _report(self, child: _Child, code: int) -> None:
        who = "mpirun" if child.rank is None else f"rank {child.rank}"
        how = f"exited with status {code}"
        if code < 0:
            how = f"got signal {-code} ({signal.strsignal(-code)})"
        os.write(self._notices, f"roundel: {who} {how}\n".encode())

    def _linger(self, seconds: float) -> None:
        """Give the children time to end, unless the user loses patience."""
        deadline = time.monotonic() + seconds
        while any(child.exit_code() is None for child in self._children):
            if time.monotonic() > deadline or self._is_interrupted_within(0.05):
                return

    def _signal_ranks(self, number: int) -> None:
        """Signal everything in the job but mpirun, which would kill the ranks at once."""
        sessions = {child.process.pid for child in self._children}
        spared = {child.process.pid for child in self._children if child.rank is None}
        for pid in {int(name) for name in os.listdir("/proc") if name.isdigit()} - spared:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                if os.getsid(pid) in sessions:
                    os.kill(pid, number)
