"""Runs the launcher for a job on Ray or Spark, and starts the agents that it asks for."""

import contextlib
import os
import re
import secrets
import signal
import socket
import subprocess
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from roundel_launcher.agent import local_socket
from roundel_launcher.agent import messages as m
from roundel_launcher.api import caller
from roundel_launcher.backends.cluster import SOCKET_VARIABLE, AgentRequest, ClusterHost
from roundel_launcher.backends.connection import Connection, forward
from roundel_launcher.backends.shell import CONNECTION_LOST
from roundel_launcher.common.memory_file import MemoryFile

# The only variables that ranks get from the calling program. The cluster provides the others.
SETTINGS = re.compile(r"(ROUNDEL|HOROVOD|NCCL|GLOO)_.*|OMP_NUM_THREADS|PYTHONUNBUFFERED")


@dataclass(frozen=True)
class Elasticity:
    """The flags of an elastic job. None means the flag's default."""

    min_ranks: int
    max_ranks: int | None = None
    reset_limit: int | None = None
    timeout: float | None = None
    cooldown: Sequence[int] | None = None

    def flags(self) -> list[str]:
        values = {
            "--min-np": self.min_ranks,
            "--max-np": self.max_ranks,
            "--reset-limit": self.reset_limit,
            "--elastic-timeout": self.timeout,
        }
        flags = [f"{flag}={value}" for flag, value in values.items() if value is not None]
        if self.cooldown is not None:
            flags += ["--blacklist-cooldown-range", *map(str, self.cooldown)]
        return flags


class ClusterJob:
    """`variables` are the user's, for every rank. Any thread may list hosts or interrupt it."""

    def __init__(
        self, parser: caller.OutputParser, variables: Mapping[str, str], cpus_per_rank: float
    ) -> None:
        self._parser = parser
        # By default the launcher shares all of a host's cores among the ranks.
        self._variables = {"OMP_NUM_THREADS": str(max(1, int(cpus_per_rank))), **variables}
        self._hosts: dict[str, ClusterHost] = {}
        self._listing = b""
        self._host_file: MemoryFile | None = None
        self._launcher: subprocess.Popen[bytes] | None = None
        self._is_interrupted = False
        self._lock = threading.Lock()
        # The hosts to which the launcher has a connection, and those to which it ever had one.
        self.connected: set[str] = set()
        self.ever_connected: set[str] = set()

    def list_hosts(self, slots: Mapping[ClusterHost, int]) -> None:
        """The hosts that the job may use from now on, in the order of their ranks."""
        listing = "".join(
            f"{host.name}:{count}\n" for host, count in slots.items() if count
        ).encode()
        with self._lock:
            self._hosts |= {host.name: host for host in slots}
            if self._host_file and listing != self._listing:
                self._host_file.replace(listing)
            self._listing = listing

    def run(
        self,
        program: Sequence[str],
        size: int,
        elasticity: Elasticity | None = None,
        payload: bytes = b"",
        flags: Sequence[str] = (),
    ) -> int:
        """Returns the launcher's exit status. `program` gets the parser's mark as an argument."""
        name = f"roundel-cluster-{secrets.token_hex(12)}"
        settings = {k: v for k, v in self._variables.items() if SETTINGS.fullmatch(k)}
        with contextlib.ExitStack() as cleanup:
            listener = cleanup.enter_context(local_socket.listen(name, socket.SOCK_STREAM))
            acceptor = threading.Thread(target=self._accept, args=[listener], daemon=True)
            acceptor.start()
            cleanup.callback(acceptor.join)
            cleanup.callback(listener.shutdown, socket.SHUT_RDWR)
            file = cleanup.enter_context(MemoryFile())
            cleanup.callback(self._use_host_file, None)
            self._use_host_file(file)
            if elasticity:
                flags = [*flags, f"--host-discovery-script=cat {file.path}", *elasticity.flags()]
            else:
                flags = [*flags, f"--hostfile={file.path}", "--no-mpi"]
            words = [f"--num-proc={size}", *flags, "--", *program, self._parser.mark]
            with self._lock:
                if self._is_interrupted:
                    return 128 + signal.SIGINT
                settings[SOCKET_VARIABLE] = name
                self._launcher = launcher = caller.start_launcher(words, payload, settings)
            return caller.wait(launcher, self._parser.take)

    def interrupt(self) -> None:
        """End the job as Ctrl-C would."""
        with self._lock:
            if self._launcher and not self._is_interrupted:
                self._launcher.send_signal(signal.SIGINT)
            self._is_interrupted = True

    def _use_host_file(self, file: MemoryFile | None) -> None:
        with self._lock:
            self._host_file = file
            if file:
                file.replace(self._listing)

    def _accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while True:
                connection = Connection(local_socket.accept(listener)[0])
                threading.Thread(target=self._serve, args=[connection], daemon=True).start()

    def _serve(self, connection: Connection) -> None:
        with connection:
            request = connection.messages.receive()
            if not isinstance(request, AgentRequest):
                return
            host = self._hosts[request.host]
            self.connected.add(host.name)
            self.ever_connected.add(host.name)
            try:
                forward(connection, host.connect(), lambda message: self._adapt(host, message))
            except ConnectionError as error:
                connection.messages.send(m.Disconnected(str(error), CONNECTION_LOST))
            finally:
                self.connected.discard(host.name)

    def _adapt(self, host: ClusterHost, message: m.Message) -> None:
        if isinstance(message, m.CheckHost):
            settings = {k: v for k, v in message.environment.items() if SETTINGS.fullmatch(k)}
            # The launcher's value is resolved in the driver's directory, which a node may lack.
            if folder := (os.environ | self._variables).get("ROUNDEL_DUMP_DIR"):
                settings["ROUNDEL_DUMP_DIR"] = folder
            message.environment = self._variables | settings | host.variables


def checked_variables(
    variables: Mapping[str, object] | None, nics: str | Iterable[str] | None
) -> dict[str, str]:
    """The user's variables as text, with the setting for `nics`."""
    checked = {name: str(value) for name, value in (variables or {}).items()}
    for name, value in checked.items():
        if not isinstance(name, str) or not name or "=" in name or "\0" in name + value:
            raise ValueError(f"{name!r}={value!r} cannot be an environment variable")
    if nics:
        checked["ROUNDEL_IFACE"] = nics if isinstance(nics, str) else ",".join(nics)
    return checked
