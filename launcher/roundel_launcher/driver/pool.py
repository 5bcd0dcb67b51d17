"""The stage of a job on several hosts: an agent on each, and the connections to them."""

import contextlib
import dataclasses
import os
import queue
import re
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

from roundel_launcher.agent.mpirun import Daemon, is_noise, with_real_names
from roundel_launcher.backends.process import SSH_FAILED, RemoteAgent
from roundel_launcher.common.channel import Message, Outbox
from roundel_launcher.common.clock import TICK, Clock
from roundel_launcher.common.errors import Share
from roundel_launcher.common.lines import Lines
from roundel_launcher.driver.crew import Crew
from roundel_launcher.driver.output import Printer, Sink
from roundel_launcher.driver.stage import Stage

# One piece is under way at a time and fits into a pipe, so input never holds up an order.
INPUT_PIECE = 1 << 15
# A shell that stayed around MPI's daemon would neither outlast SIGTERM nor keep it from the daemon.
BEFORE_DAEMON = re.compile(r"(?<![^;\s])(?=[^;\s]*(orted|prted|(pmi|bstrap)_proxy)\"?\s)")


class Fleet(Stage):
    def __init__(self, crew: Crew, printer: Printer) -> None:
        super().__init__(printer)
        self._crew = crew
        self._read_daemon: Callable[[str], Daemon | None] | None = None
        self._waiting: dict[RemoteAgent, Share] = {}
        self._outboxes: dict[RemoteAgent, Outbox] = {}
        self._clock = Clock()
        self._last_heard: dict[RemoteAgent, float] = {}

    def expect_daemons(self, read_daemon: Callable[[str], Daemon | None]) -> None:
        """Start only the first host, whose mpirun then prints the others' daemon commands."""
        self._read_daemon = read_daemon

    def assign(self, shares: list[Share]) -> None:
        self._waiting = dict(zip(self._crew.agents, shares, strict=True))
        self.places = {str(agent.host): share.ranks for agent, share in self._waiting.items()}

    def open_sink(self, rank: int | None, stream: str) -> Sink:
        show = super().open_sink(rank, stream)
        if rank is not None:
            return show
        lines = Lines()

        def sort_out(data: bytes) -> None:
            for line in lines.add(data or b"\n" * bool(lines.unfinished)):
                if self._read_daemon and (daemon := self._read_daemon(os.fsdecode(line))):
                    self.post("daemon", **daemon._asdict())
                elif not is_noise(line):
                    show(with_real_names(line, list(self.places)) + b"\n")

        return sort_out

    def start(self) -> None:
        for agent in self._crew.agents[: 1 if self._read_daemon else None]:
            self._start(agent, self._waiting.pop(agent))
        signal.signal(signal.SIGTTIN, signal.SIG_IGN)
        threading.Thread(target=_send_input, args=[self._crew.agents[0]], daemon=True).start()

    def order(self, kind: str, **fields: Any) -> None:
        if kind == "finish":
            self._waiting.clear()
        for outbox in self._outboxes.values():
            outbox.post(kind, **fields)

    def post(self, kind: str, **fields: Any) -> None:
        self._crew.post(kind, **fields)

    def next_event(self, patience: float) -> Message | None:
        if silent := self._silent_for(patience):
            silent.wait_or_kill(time.monotonic())
            text = f"it gave no answer for {patience:g} s, and ends its ranks itself if it can"
            return self._sort(silent, {"kind": "gone", "text": text, "status": SSH_FAILED})
        with contextlib.suppress(queue.Empty):
            return self._sort(*self._crew.events.get(timeout=TICK))
        return None

    def _start(self, agent: RemoteAgent, share: Share) -> None:
        agent.send("run", share=dataclasses.asdict(share))
        self._outboxes[agent] = Outbox(agent.send)
        self._last_heard[agent] = self._clock.now()
        self.running.add(str(agent.host))

    def _sort(self, agent: RemoteAgent | None, event: Message) -> Message | None:
        if event["kind"] == "daemon":
            if share := self._waiting.pop(agent := self._crew.agents[event["node"]], None):
                *shell, script = event["command"]
                starter = [*shell, BEFORE_DAEMON.sub("exec ", script, count=1)]
                self._start(agent, dataclasses.replace(share, starter=starter))
            return None
        if agent is None:
            return event
        if agent not in self._outboxes and agent not in self._waiting:
            return None
        if event["kind"] in ("done", "gone") and agent in self._outboxes:
            self._outboxes.pop(agent).close(0)
            self.running.remove(str(agent.host))
        return event | {"host": str(agent.host)}

    def _silent_for(self, seconds: float) -> RemoteAgent | None:
        """By the launcher's own clock, since an agent's pulses go unread while it is suspended."""
        now = self._clock.now()
        for agent in self._outboxes:
            heard = min(now, now - agent.seconds_of_silence())
            self._last_heard[agent] = max(self._last_heard[agent], heard)
        return next((a for a in self._outboxes if now - self._last_heard[a] > seconds), None)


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
