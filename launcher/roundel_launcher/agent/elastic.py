"""The agent of an elastic job, whose host starts with no rank and gets its workers one by one.

more events  seek, synced, called, commit written, rescued
more orders  start, say, kill, call, rescue
"""

import contextlib
import os
import re
import signal
import socket
import threading
from collections.abc import Callable
from pathlib import Path

from roundel_launcher.agent import probe
from roundel_launcher.agent import workers as ranks
from roundel_launcher.agent.agent import Agent
from roundel_launcher.agent.commit_server import RescueServer
from roundel_launcher.agent.server import Packet
from roundel_launcher.agent.supervisor import Supervisor
from roundel_launcher.agent.workers import Rank
from roundel_launcher.common.channel import SECONDS_BETWEEN_PULSES, Message
from roundel_launcher.common.clock import grace_period
from roundel_launcher.common.errors import Share
from roundel_launcher.driver.output import SinkOpener


class Foreman(Supervisor):
    """What a supervisor calls a rank's number is here the worker's, which never changes."""

    def __init__(
        self, share: Share, standard_input: bytes, open_sink: SinkOpener, tell: Callable[..., None]
    ) -> None:
        super().__init__(share, open_sink, tell)
        self._input = open(os.memfd_create("input"), "wb")  # noqa: SIM115
        self._input.write(standard_input)
        self._input.flush()
        # For each worker, the port at which the others would meet it, were it to become rank 0.
        self._ports: dict[int, socket.socket] = {}
        self._seeks: list[Packet] = []
        self._seekers: set[int] = set()
        self._next_pulse = 0.0
        self._rescues = RescueServer(
            self._share.environment["ROUNDEL_LAUNCHER"],
            lambda report: tell("commit written", **report),
        )

    def obey(self, order: Message) -> None:
        # An agent that has lost its launcher gives itself this order, and exits soon after.
        if order["kind"] == "finish" and not order.get("is_from_launcher"):
            self._rescues.rescue(self._able_to_write(None), grace_period())
        super().obey(order)

    def _able_to_write(self, coming_signal: int | None) -> set[int]:
        """A program that catches the signal has a use of its own for the grace period."""
        awake = (rank for rank in list(self._ranks.values()) if not rank.is_stopped)
        return {rank.number for rank in awake if not _catches(rank.speaker, coming_signal)}

    def _rescue(self, workers: set[int]) -> None:
        self._rescues.rescue(workers, grace_period())
        self._tell("rescued")

    def _carry_out(self, order: Message) -> None:
        rank = self._ranks.get(order.get("worker", -1))
        match order["kind"]:
            case "start":
                self._start_worker(order["worker"], order["variables"])
            case "say" if rank:
                if order["header"].startswith(("seat", "dismissed")):
                    self._seekers.discard(rank.number)
                if order.get("job_goes_on"):
                    self._rescues.release(rank.number)
                self._line.send(order["header"], order["text"], rank.speaker)
            case "kill" if rank:
                ranks.signal_everything([rank], signal.SIGKILL)
            case "rescue":
                workers = self._able_to_write(order["signal"])
                threading.Thread(target=self._rescue, args=[workers], daemon=True).start()
            case "call":
                threading.Thread(target=self._call, args=[order], daemon=True).start()
            case _:
                super()._carry_out(order)

    def _start_worker(self, number: int, variables: dict[str, str]) -> None:
        try:
            with open(f"/proc/self/fd/{self._input.fileno()}", "rb") as own_copy:
                rank = self._spawn(number, self._share.environment | variables, own_copy.fileno())
        except OSError as error:
            self._tell_failure_to_start(error)
        else:
            rank.speaker = rank.pid  # So that a freeze before its first word is noticed too.

    def _call(self, order: Message) -> None:
        calls = [probe.Call(*call) for call in order["calls"]]
        problems = probe.make_calls(calls, order["grace"], order["patience"])
        self._tell("called", survey=order["survey"], problems=problems)

    def _step(self) -> None:
        super()._step()
        for rank in [rank for rank in self._ranks.values() if rank.has_ended]:
            self._clear_away(rank)
        if seeks := list(self._seeks):
            self._seeks.clear()
            # What a worker said in its last generation came on another connection, and goes first.
            for packet in self._line.receive():
                self._pass_on(packet)
            for packet in seeks:
                self._take_seek(packet)
        if self._clock.now() >= self._next_pulse:
            self._next_pulse = self._clock.now() + SECONDS_BETWEEN_PULSES
            for rank in (rank for rank in self._held() if rank.number in self._seekers):
                self._line.send("wait", "", rank.speaker)

    def _pass_on(self, packet: Packet) -> None:
        if packet.kind == "seek":
            self._seeks.append(packet)
        else:
            super()._pass_on(packet)

    def _take_seek(self, packet: Packet) -> None:
        if rank := self._ranks.get(packet.numbers[0]):
            rank.speaker = packet.sender
            self._seekers.add(rank.number)
            self._ports[rank.number] = spare = probe.reserve(range(*probe.allowed_ports()))
            self._tell("seek", rank=rank.number, port=spare.getsockname()[1])

    def _sender_of(self, packet: Packet) -> Rank | None:
        return next((rank for rank in self._held() if rank.speaker == packet.sender), None)

    def _clear_away(self, rank: Rank) -> None:
        """The job goes on, so a worker's data loaders cannot wait for the final sweep."""
        ranks.signal_everything([rank], signal.SIGKILL)
        (child,) = (child for child in self._children if child.pid == rank.pid)
        child.reap()
        self._children.remove(child)
        del self._ranks[rank.number]
        self._ports.pop(rank.number, None)


def _catches(pid: int | None, number: int | None) -> bool:
    with contextlib.suppress(OSError):
        if pid and number:
            caught = re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_text("latin-1"))
            return caught is not None and bool(int(caught[1], 16) >> (number - 1) & 1)
    return False


class ElasticAgent(Agent):
    def _supervisor_for(
        self, share: Share, request: Message, tell: Callable[..., None]
    ) -> Supervisor:
        """The responder stays up, since links are tested whenever a host joins."""
        return Foreman(share, request["data"], self._open_sink, tell)

    def _preempt_ranks(self, supervisor: Supervisor) -> None:
        """A signal would end the workers before the order to finish has them write their commit."""


if __name__ == "__main__":
    ElasticAgent().serve()
