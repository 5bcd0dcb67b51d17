"""Asks all hosts at once. Unlike a job's crew, it carries on without those that fail."""

import contextlib
import queue
import time
from collections.abc import Mapping
from dataclasses import dataclass

from roundel_launcher.backends.process import RemoteAgent, Ssh
from roundel_launcher.common.channel import Message
from roundel_launcher.common.hosts import Host

EXAMINER = "roundel_launcher.commands.doctor.examiner"
LOGGING_IN = "logging in"
SECONDS_TO_LEAVE = 1.0


@dataclass(frozen=True)
class Loss:
    """Why a host is no longer asked."""

    # "silence", "spawn", "lost", or one of a RemoteAgent's: "ssh", "start" and "version".
    cause: str
    text: str
    step: str = LOGGING_IN
    complaints: str = ""


class Visit:
    """Hosts go by the names that the findings give them."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.losses: dict[str, Loss] = {}
        self._agents: dict[str, RemoteAgent] = {}
        self._steps: dict[str, str] = {}
        self._events: queue.SimpleQueue[tuple[RemoteAgent, Message]] = queue.SimpleQueue()

    def __enter__(self) -> "Visit":
        return self

    def __exit__(self, *_: object) -> None:
        deadline = time.monotonic() + SECONDS_TO_LEAVE
        for agent in self._agents.values():
            agent.hang_up()
        for name, agent in self._agents.items():
            agent.wait_or_kill(0 if name in self.losses else deadline)

    def connect(self, ways: Mapping[Host, Ssh | None]) -> list[str]:
        """Return the hosts whose examiners are up."""
        for host, ssh in ways.items():
            try:
                self._agents[name_of(host)] = RemoteAgent(
                    host, ssh, lambda *_: print, lambda *event: self._events.put(event), EXAMINER
                )
            except OSError as error:
                self.losses[name_of(host)] = Loss("spawn", str(error.strerror))
        self._steps = dict.fromkeys(self._agents, LOGGING_IN)
        return list(self._answers(list(self._agents)))

    def noise(self) -> dict[str, str]:
        return {name: agent.noise for name, agent in self._agents.items() if agent.noise}

    def ask(self, kind: str, step: str, requests: Mapping[str, Message]) -> dict[str, Message]:
        """The answers that come in time. `step` says what a host that gives none was doing."""
        asked = [name for name in requests if name not in self.losses]
        for name in asked:
            self._steps[name] = step
            self._agents[name].send(kind, timeout=self.timeout, **requests[name])
        return self._answers(asked)

    def _answers(self, asked: list[str]) -> dict[str, Message]:
        answers, awaited = {}, set(asked)
        deadline = time.monotonic() + self.timeout
        with contextlib.suppress(queue.Empty):
            while awaited:
                agent, message = self._events.get(timeout=max(0, deadline - time.monotonic()))
                name = name_of(agent.host)
                if message["kind"] == "step":
                    self._steps[name] = message["step"]
                    continue
                if message["kind"] == "gone":
                    self._lose(name, message.get("cause", "lost"), message["text"])
                answers[name] = message
                awaited.discard(name)
        for name in awaited:
            self._lose(name, "silence", f"no answer in {self.timeout:g} s")
        return {name: answers[name] for name in asked if name not in self.losses}

    def _lose(self, name: str, cause: str, text: str) -> None:
        loss = Loss(cause, text, self._steps[name], self._agents[name].complaints())
        self.losses.setdefault(name, loss)


def name_of(host: Host) -> str:
    """Two ports of one name may lead to different hosts."""
    return f"{host} port={host.port}" if host.port else str(host)
