"""The driver's side of a job's Spark tasks: the port that they call, and the hosts they form."""

import contextlib
import errno
import functools
import queue
import socket
import threading
from collections.abc import Callable, Container, Sequence

from roundel_launcher.backends.cluster import ClusterHost
from roundel_launcher.backends.connection import Connection, ConnectionChannel
from roundel_launcher.backends.spark import task as messages
from roundel_launcher.backends.tls import Credentials, TlsConnection

HANDSHAKE_TIMEOUT = 20.0
# Callers beyond these wait in the listener's backlog, so strangers cannot use up the threads.
MAX_HANDSHAKES = 128


class Task:
    def __init__(self, facts: messages.TaskStarted, connection: Connection) -> None:
        self.facts = facts
        self.connection = connection
        self.ready: messages.TaskReady | None = None
        self.has_ended = False
        self.on_end: Callable[[], None] = lambda: None
        # None once the task has ended.
        self.agents: queue.SimpleQueue[Connection | None] = queue.SimpleQueue()

    def loss(self) -> str:
        return (
            f"the Spark task of partition {self.facts.partition} (TID {self.facts.attempt}) has "
            "ended: it was killed, or its executor was lost"
        )


class SparkHost(ClusterHost):
    """The first task runs the agent. The host is lost if any of its tasks ends."""

    def __init__(self, name: str, taken_names: Container[str], tasks: Sequence[Task]) -> None:
        super().__init__(name, taken_names)
        self._first = tasks[0]
        for task in tasks:
            task.on_end = functools.partial(self.lose, task.loss())
            if task.has_ended:
                task.on_end()

    def _start_agent(self) -> ConnectionChannel:
        self._first.connection.messages.send(messages.StartAgent())
        with contextlib.suppress(queue.Empty):
            if not self.loss and (
                connection := self._first.agents.get(timeout=2 * messages.CONNECT_TIMEOUT)
            ):
                return ConnectionChannel(connection, self._first.loss())
        raise ConnectionError("its Spark task did not answer")


class TaskServer:
    def __init__(self, ip: str, ports: range, credentials: Credentials) -> None:
        self._credentials = credentials
        self._listener = _listen(ip, ports)
        self.port: int = self._listener.getsockname()[1]
        self._tasks: dict[int, Task] = {}
        self._is_open = True
        self._lock = threading.Lock()
        self._handshakes = threading.Semaphore(MAX_HANDSHAKES)
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def tasks(self) -> list[Task]:
        """Those that live, the oldest first."""
        with self._lock:
            return list(self._tasks.values())

    def dismiss_tasks(self) -> None:
        """They return, and so do any that start later."""
        with self._lock:
            self._is_open = False
        for task in self.tasks():
            task.connection.close()

    def close(self) -> None:
        self.dismiss_tasks()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._handshakes.release()
        self._acceptor.join()
        self._listener.close()

    def _accept(self) -> None:
        while self._handshakes.acquire():
            try:
                stream = self._listener.accept()[0]
            except ConnectionError:
                self._handshakes.release()
            except OSError:
                return
            else:
                threading.Thread(target=self._serve, args=[stream], daemon=True).start()

    def _serve(self, stream: socket.socket) -> None:
        try:
            stream.settimeout(HANDSHAKE_TIMEOUT)
            connection = TlsConnection(stream, self._credentials)
            messages.configure(stream)
        except OSError:
            return
        finally:
            self._handshakes.release()
        match connection.messages.receive():
            case messages.AgentStarted(attempt) if task := self._tasks.get(attempt):
                task.agents.put(connection)
                return
            case messages.TaskStarted() as facts:
                self._watch(Task(facts, connection))
        connection.close()

    def _watch(self, task: Task) -> None:
        with self._lock:
            if not self._is_open:
                return
            self._tasks[task.facts.attempt] = task
        task.connection.messages.send(messages.TaskAccepted())
        while isinstance(message := task.connection.messages.receive(), messages.TaskReady):
            task.ready = message
        with self._lock:
            del self._tasks[task.facts.attempt]
        task.has_ended = True
        task.on_end()
        task.agents.put(None)


def _listen(ip: str, ports: range) -> socket.socket:
    family = socket.getaddrinfo(ip, None, type=socket.SOCK_STREAM)[0][0]
    for port in ports:
        try:
            return socket.create_server((ip, port), family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            if error.errno not in (errno.EADDRINUSE, errno.EACCES):
                raise
    raise OSError(f"no port from {ports[0]} to {ports[-1]} is free; widen ROUNDEL_PORTS")
