"""Runs a job on several hosts, and makes what ends it on one of them end it on all."""

import contextlib
import dataclasses
import math
import os
import queue
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

from roundel_launcher.channel import Message
from roundel_launcher.crew import Crew
from roundel_launcher.job import Share
from roundel_launcher.mpirun import Daemon, with_real_names
from roundel_launcher.output import Printer, Sink
from roundel_launcher.remote import RemoteAgent
from roundel_launcher.supervisor import catch_signals

# Longer than a supervisor takes to end its ranks.
SECONDS_TO_END = 12.0
# One piece is under way at a time and fits into a pipe, so input never holds up a signal.
INPUT_PIECE = 1 << 15


class Conductor:
    def __init__(self, crew: Crew, printer: Printer) -> None:
        self._crew = crew
        self._printer = printer
        self._read_daemon: Callable[[str], Daemon | None] | None = None
        self._waiting: dict[RemoteAgent, Share] = {}
        self._running: set[RemoteAgent] = set()
        self._status = 0
        self._ending_since = math.inf
        self._is_interrupted = False

    def expect_daemons(self, read_daemon: Callable[[str], Daemon | None]) -> None:
        """Start only the first host, whose mpirun then prints the others' daemon commands."""
        self._read_daemon = read_daemon

    def open_sink(self, rank: int | None, stream: str) -> Sink:
        """What belongs to no rank is mpirun's, and may be a daemon's command."""
        show = self._printer.open(rank, stream)
        if rank is not None:
            return show
        unfinished = b""

        def sort_out(data: bytes) -> None:
            nonlocal unfinished
            data = data or b"\n" * bool(unfinished)
            *lines, unfinished = (unfinished + data).split(b"\n")
            for line in lines:
                if self._read_daemon and (daemon := self._read_daemon(os.fsdecode(line))):
                    self._crew.post("daemon", **daemon._asdict())
                else:
                    hosts = [str(agent.host) for agent in self._crew.agents]
                    show(with_real_names(line, hosts) + b"\n")

        return sort_out

    def run(self, shares: list[Share]) -> int:
        """Return the status of the first failure, or 0, once every host is done."""
        catch_signals(lambda number: self._crew.post("signal", number=number))
        self._printer.on_closed_output = lambda: self._crew.post("signal", number=signal.SIGPIPE)
        self._waiting = dict(zip(self._crew.agents, shares, strict=True))
        for agent in self._crew.agents[: 1 if self._read_daemon else None]:
            self._start(agent, self._waiting.pop(agent))
        signal.signal(signal.SIGTTIN, signal.SIG_IGN)
        threading.Thread(target=_send_input, args=[self._crew.agents[0]], daemon=True).start()
        while self._running and not self._is_overdue():
            with contextlib.suppress(queue.Empty):
                self._handle(*self._crew.events.get(timeout=0.25))
        for agent in self._running:
            self._notify(f"{agent.host} does not answer, so its ranks may still be running")
        return self._status

    def _start(self, agent: RemoteAgent, share: Share) -> None:
        agent.send("run", host=str(agent.host), share=dataclasses.asdict(share))
        self._running.add(agent)

    def _handle(self, agent: RemoteAgent | None, event: Message) -> None:
        kind, status = event["kind"], event.get("status", 0)
        if kind == "signal":
            self._is_interrupted = True
            self._end(128 + event["number"], "signal", number=event["number"])
        elif kind == "daemon":
            if share := self._waiting.pop(agent := self._crew.agents[event["node"]], None):
                self._start(agent, dataclasses.replace(share, starter=event["command"]))
        elif agent is None or agent in self._running or agent in self._waiting:
            if agent and kind != "failed":
                self._running.discard(agent)
            if agent and "text" in event:
                self._notify(f"{agent.host}: {event['text']}")
            if status and not self._status:
                self._end(status, "fail", status=status)

    def _end(self, status: int, order: str, /, **fields: Any) -> None:
        self._status = self._status or status
        self._ending_since = min(self._ending_since, time.monotonic())
        self._waiting.clear()
        for agent in self._running:
            agent.send(order, **fields)

    def _is_overdue(self) -> bool:
        """After a failure, output is still awaited for as long as it flows."""
        if time.monotonic() - self._ending_since < SECONDS_TO_END:
            return False
        silences = [agent.seconds_of_silence() for agent in self._running]
        return self._is_interrupted or min(silences) > SECONDS_TO_END

    def _notify(self, text: str) -> None:
        # A reader that is slow must not delay a signal.
        show = self._printer.open(None, "stderr")
        writer = threading.Thread(target=show, args=[f"roundel: {text}\n".encode()], daemon=True)
        writer.start()
        writer.join(1)


def _send_input(agent: RemoteAgent) -> None:
    while agent.input_is_wanted.acquire():
        agent.send("input", data := _read_input())
        if not data:
            return


def _read_input() -> bytes:
    while True:
        try:
            return os.read(0, INPUT_PIECE)
        except OSError:
            if not os.isatty(0):
                return b""
            time.sleep(0.5)  # The terminal refuses a job in the background.
