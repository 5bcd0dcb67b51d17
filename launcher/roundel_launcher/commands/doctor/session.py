"""Asks the agents of all hosts at once. Unlike a job, it carries on without hosts that fail."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from roundel_launcher.agent import messages as m
from roundel_launcher.common.errors import LaunchError
from roundel_launcher.common.hosts import Host
from roundel_launcher.driver.pool import AgentPool

LOGGING_IN = "logging in"


@dataclass(frozen=True)
class Loss:
    """Why a host is no longer asked, and what it was doing."""

    error: m.Disconnected
    step: str


class Session:
    """Hosts are known by `name_of`, as in the findings."""

    def __init__(self, pool: AgentPool, hosts: Iterable[Host], timeout: float) -> None:
        self.timeout = timeout
        self.losses: dict[str, Loss] = {}
        self.login_output: dict[str, str] = {}
        self._pool = pool
        self._hosts = {name_of(host): host for host in hosts}
        pool.start_timeout = math.inf  # `timeout` applies instead.
        for name, host in self._hosts.items():
            try:
                pool.connect(host)
            except LaunchError as error:
                text = str(error).replace(f" for {host}:", ":", 1)  # Equal findings are merged.
                self.losses[name] = Loss(m.Disconnected(text, error.status, "spawn"), LOGGING_IN)
        self.ask(LOGGING_IN, dict.fromkeys(self._hosts, m.Request()))

    def ask(self, step: str, requests: Mapping[str, m.Request]) -> dict[str, m.Reply]:
        """The replies that come in time. `step` says what a host that gives none was doing."""
        asked = {self._hosts[name]: r for name, r in requests.items() if name not in self.losses}
        replies, steps = self._pool.ask(asked, self.timeout), dict.fromkeys(asked, step)
        while self._pool.has_events():
            match self._pool.next_event(math.inf):
                case host, m.Progress(later_step):
                    steps[host] = later_step
                case host, m.LoginOutput(text):
                    self.login_output[name_of(host)] = text
                case host, m.Disconnected() as end:
                    replies[host] = end
        for host, reply in replies.items():
            if isinstance(reply, m.Disconnected):
                self.losses.setdefault(name_of(host), Loss(reply, steps.get(host, step)))
                self._pool.disconnect(host, exit_timeout=0)
        return {name_of(host): r for host, r in replies.items() if isinstance(r, m.Reply)}


def name_of(host: Host) -> str:
    """Two ports of one name may lead to different hosts."""
    return f"{host} port={host.port}" if host.port else str(host)
