"""Starts agents on a cluster such as Ray or Spark, through the program that called the launcher.

The launcher's backend asks that program for each agent. There, a `ClusterHost` connects to an actor
or a task, which calls `run_agent`.
"""

import abc
import os
import re
import site
import sys
import sysconfig
import threading
from collections.abc import Container
from dataclasses import dataclass

from roundel_launcher.agent import local_socket
from roundel_launcher.agent import messages as m
from roundel_launcher.backends.base import Backend, BackendOptions, Channel
from roundel_launcher.backends.connection import Connection, ConnectionChannel, forward
from roundel_launcher.backends.shell import ShellChannel
from roundel_launcher.common.hosts import Host

# Tells the launcher the name of the calling program's socket.
SOCKET_VARIABLE = "_ROUNDEL_CLUSTER"
# As the job's program, this stands for the Python of each host's actor or task.
OWN_PYTHON = "roundel-cluster-python"
# Ray kills a dead actor's children. As a grandchild the agent survives, so its workers can save.
AGENT_SHELL = ["/bin/sh", "-c", "/bin/sh; exit"]


@dataclass
class AgentRequest(m.Message):
    """The launcher's first message on a connection to the calling program."""

    host: str


def backend(socket_name: str) -> Backend:
    def start(host: Host, options: BackendOptions) -> Channel:
        connection = Connection(local_socket.connect(socket_name))
        connection.messages.send(AgentRequest(host.name))
        return ConnectionChannel(connection, "the program that started the job has ended")

    return Backend("the cluster's agent", lambda host: True, start)


class ClusterHost(abc.ABC):
    """The actors or tasks that share an agent. Each has reserved the resources of one rank."""

    def __init__(self, hostname: str, taken_names: Container[str]) -> None:
        first = re.sub(r"^\W|[^\w.-]", "_", hostname, flags=re.ASCII)[:200] or "host"
        self.name, number = first, 1
        while self.name in taken_names:
            self.name = f"{first}-{(number := number + 1)}"
        # For its ranks.
        self.variables: dict[str, str] = {}
        # Why it can no longer be used, or "".
        self.loss = ""
        self._channel: ConnectionChannel | None = None
        self._lock = threading.Lock()

    @abc.abstractmethod
    def _start_agent(self) -> ConnectionChannel:
        """Have `run_agent` called on the host. It may block, and raise OSError."""

    def connect(self) -> ConnectionChannel:
        """An elastic job may ask again, after it has ended an earlier agent."""
        try:
            channel = self._start_agent()
        except OSError as error:
            raise ConnectionError(self.loss or f"its agent cannot be reached: {error}") from None
        with self._lock:
            self._channel = channel
            if self.loss:
                channel.abort(self.loss)
        return channel

    def lose(self, reason: str) -> None:
        """End its agent and ranks. The first reason goes into the job's summary."""
        with self._lock:
            if not self.loss:
                self.loss = reason
                if self._channel:
                    self._channel.abort(reason)


def run_agent(connection: Connection) -> None:
    """Returns when the agent has exited. Its ranks get this process's Python, folder and path."""
    forward(connection, ShellChannel(AGENT_SHELL), _adapt)


def _adapt(message: m.Message) -> None:
    if isinstance(message, m.CheckHost):
        message.program = sys.executable if message.program == OWN_PYTHON else message.program
        folders = [message.environment.get("PYTHONPATH"), *_added_search_path()]
        message.environment |= {
            "PWD": os.getcwd(),
            "PYTHONPATH": os.pathsep.join(filter(None, folders)),
        }
    elif isinstance(message, m.WorkerSpec) and message.command[0] == OWN_PYTHON:
        message.command[0] = sys.executable


def _added_search_path() -> list[str]:
    """Where the cluster has put the user's code. The ranks' Python finds its own packages."""
    library = sysconfig.get_path("stdlib")
    own = {library, os.path.join(library, "lib-dynload"), *site.getsitepackages()}
    return [os.path.abspath(folder) for folder in sys.path if folder not in own]
