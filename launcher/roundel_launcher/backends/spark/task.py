"""The Spark task that holds one rank's resources and data, and runs an agent if it is told to."""

import contextlib
import os
import socket
import tempfile
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from pyspark import TaskContext

from roundel_launcher.agent.messages import Message
from roundel_launcher.backends.cluster import run_agent
from roundel_launcher.backends.tls import Credentials, TlsConnection

CONNECT_TIMEOUT = 60.0


@dataclass
class TaskStarted(Message):
    """A task's first message on the connection that it keeps open for as long as it lives."""

    attempt: int  # Spark's id of this attempt, which is unique in the application.
    partition: int
    hostname: str
    container: str
    gpus: list[str]


class TaskAccepted(Message):
    pass


@dataclass
class TaskReady(Message):
    """Its rows, if the job has any, are in an Arrow stream at `path`."""

    path: str
    rows: int


class StartAgent(Message):
    """The task answers with `AgentStarted` on a new connection, which is then the agent's."""


@dataclass
class AgentStarted(Message):
    attempt: int


@dataclass(frozen=True)
class TaskFunction:
    """For `foreachPartition`. It returns when the driver closes the connection."""

    address: tuple[str, int]
    credentials: Credentials
    # The first message of the Arrow stream. Empty in a job without data.
    schema: bytes

    def __call__(self, batches: Iterable[tuple[bytes, int]]) -> None:
        self.credentials.check_version()
        context = TaskContext.get()
        attempt, gpu = context.taskAttemptId(), context.resources().get("gpu")
        place = socket.gethostname(), _container(), list(gpu.addresses) if gpu else []
        agents = []
        with self._dial() as driver:
            driver.messages.send(TaskStarted(attempt, context.partitionId(), *place))
            if not isinstance(driver.messages.receive(), TaskAccepted):
                return
            with self._stored(batches) as ready:
                driver.messages.send(ready)
                while isinstance(driver.messages.receive(), StartAgent):
                    (connection := self._dial()).messages.send(AgentStarted(attempt))
                    agents.append(
                        threading.Thread(target=run_agent, args=[connection], daemon=True)
                    )
                    agents[-1].start()
        for agent in agents:
            agent.join()

    def _dial(self) -> TlsConnection:
        try:
            stream = socket.create_connection(self.address, CONNECT_TIMEOUT)
            connection = TlsConnection(stream, self.credentials)
        except OSError as error:
            host, port = self.address
            raise ConnectionError(
                f"{socket.gethostname()} cannot connect to the driver at {host} port {port}: "
                f"{error}. If a firewall is in the way, name its open ports in ROUNDEL_PORTS"
            ) from None
        configure(stream)
        return connection

    @contextlib.contextmanager
    def _stored(self, batches: Iterable[tuple[bytes, int]]) -> Iterator[TaskReady]:
        """All rows arrive before training starts, so Spark can retry the task until then."""
        if not self.schema:
            yield TaskReady("", 0)
            return
        folder = os.environ.get("SPARK_LOCAL_DIRS", "").partition(",")[0] or None
        # It has no name, so it cannot be left behind.
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(self.schema)
            total, expected = 0, None
            for batch, rows in batches:
                if batch:
                    file.write(batch)
                    total += rows
                else:  # The partition's last entry holds its number of rows.
                    expected = rows
            # If the task fails upstream, PySpark ends its input early, and raises nothing.
            if expected != total:
                raise EOFError(f"the partition was cut off after {total} rows")
            file.flush()
            yield TaskReady(f"/proc/{os.getpid()}/fd/{file.fileno()}", total)


def configure(stream: socket.socket) -> None:
    """After the handshake. A task's connection is idle for hours, and firewalls drop such ones."""
    stream.settimeout(None)
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 15)
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def _container() -> str:
    """Identifies this task's container. Only tasks in the same one can share an agent."""
    parts = [str(os.geteuid())]
    parts += [os.environ.get(name, "") for name in ("CONTAINER_ID", "CUDA_VISIBLE_DEVICES")]
    parts += [os.readlink(f"/proc/self/ns/{kind}") for kind in ("net", "mnt", "pid")]
    for path in "/proc/sys/kernel/random/boot_id", "/proc/self/cgroup":
        with contextlib.suppress(OSError):
            parts.append(Path(path).read_text())
    return " ".join(parts)
