"""The agents of all hosts of a job, asked all at once."""

import contextlib
import os
import queue
import re
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from roundel_launcher.backends.process import RemoteAgent, Ssh
from roundel_launcher.common import dumps
from roundel_launcher.common.channel import Message
from roundel_launcher.common.errors import LaunchError
from roundel_launcher.common.hosts import Host
from roundel_launcher.common.signals import children_shielded
from roundel_launcher.driver.output import SinkOpener

SECONDS_TO_ANSWER = 60.0
SECONDS_TO_LEAVE = 1.0


def _chosen_seconds() -> float:
    if own := os.environ.get("ROUNDEL_START_TIMEOUT", "").lower().strip().removesuffix("s"):
        return float(own)
    horovods = re.match(r"\s*[0-9]+(\.[0-9]+)?", os.environ.get("HOROVOD_START_TIMEOUT", ""))
    return float(horovods[0]) if horovods else 0


class Crew:
    """`events` holds what the agents say, and what the launcher posts for itself."""

    def __init__(self, module: str = "roundel_launcher.agent.agent") -> None:
        self._module = module
        self.agents: list[RemoteAgent] = []
        self.events: queue.SimpleQueue[tuple[RemoteAgent | None, Message]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        # The agents that are up, and have not been told to listen.
        self._ready: list[RemoteAgent] = []
        self._has_several_hosts = False
        self.patience = _chosen_seconds() or SECONDS_TO_ANSWER
        self.silence = {"text": f"no answer in {self.patience:g} s (--start-timeout)", "status": 2}

    def __enter__(self) -> "Crew":
        return self

    def __exit__(self, *_: object) -> None:
        deadline = time.monotonic() + SECONDS_TO_LEAVE
        agents = list(self.agents)  # Another thread may be sending some off.
        for agent in agents:
            agent.hang_up()
        for agent in agents:
            agent.wait_or_kill(deadline)

    def post(self, kind: str, **fields: Any) -> None:
        """Safe in a signal handler, and on any thread."""
        self.events.put((None, {"kind": kind, **fields}))

    def connect(self, ways: Mapping[Host, Ssh | None], open_sink: SinkOpener) -> list[RemoteAgent]:
        new = []
        for host, ssh in ways.items():
            try:
                with children_shielded():
                    agent = RemoteAgent(host, ssh, open_sink, self._deliver, self._module)
            except OSError as error:
                raise LaunchError(f"cannot start ssh for {host}: {error.strerror}") from None
            self.agents.append(agent)
            new.append(agent)
        return new

    def check(self, request: Message) -> list[Message]:
        """Have each host checked as soon as its agent is up."""
        return self._answers(lambda agent: agent.send("check", **request))

    def ask(self, kind: str, requests: Sequence[Message]) -> list[Message]:
        for agent, request in zip(self.agents, requests, strict=True):
            agent.send(kind, **request)
        return self._answers(lambda _: None)

    def _deliver(self, agent: RemoteAgent, message: Message) -> None:
        match message:
            case {"kind": "dump", "name": str(name), "time": int(changed_at), "data": data}:
                try:  # Here, so that a host which has just left an elastic job is heard too.
                    dumps.keep(name, changed_at, data)
                except OSError as error:
                    self.post("dump copy failed", text=f"{agent.host}'s dumps stay there: {error}")
                return
            case {"kind": "ready"}:
                self._open_probes(agent)
        self.events.put((agent, message))

    def _open_probes(self, newcomer: RemoteAgent) -> None:
        """A host listens for calls only once the job has another, which may be late if elastic."""
        with self._lock:
            self._ready.append(newcomer)
            self._has_several_hosts |= newcomer.host != self._ready[0].host
            if not self._has_several_hosts:
                return
            agents, self._ready = self._ready, []
        for agent in agents:
            agent.send("listen")

    def _answers(self, on_ready: Callable[[RemoteAgent], None]) -> list[Message]:
        """One from each agent, or an error that names every host with a problem."""
        answers: dict[RemoteAgent, Message] = {}
        deadline = time.monotonic() + self.patience
        with contextlib.suppress(queue.Empty):
            while len(answers) < len(self.agents):
                agent, message = self.events.get(timeout=max(0, deadline - time.monotonic()))
                assert agent is not None
                if message["kind"] == "ready":
                    on_ready(agent)
                else:
                    answers[agent] = message
        ordered = {agent.host: answers.get(agent, self.silence) for agent in self.agents}
        if problems := {host: answer for host, answer in ordered.items() if "text" in answer}:
            lines = [f"{host}: {problem['text']}" for host, problem in problems.items()]
            raise LaunchError(
                "\nroundel: ".join(lines), min(p["status"] for p in problems.values())
            )
        return list(ordered.values())
