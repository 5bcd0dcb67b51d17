"""The channel to an agent on Ray or Spark admits only its job, and shows nothing on the wire."""

import dataclasses
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from roundel_launcher.agent import messages as m
from roundel_launcher.backends.spark import task
from roundel_launcher.backends.spark.server import TaskServer
from roundel_launcher.backends.tls import TlsConnection, new_credentials

pytestmark = pytest.mark.timeout(60)


class Tapped:
    """A socket that keeps what it sends, and can change a bit of it."""

    def __init__(self, stream):
        self.stream, self.sent, self.flip = stream, b"", 0

    def sendall(self, data):
        self.sent += data
        self.stream.sendall(data[:-1] + bytes([data[-1] ^ self.flip]))

    def __getattr__(self, name):
        return getattr(self.stream, name)


def test_messages_can_be_neither_read_nor_changed():
    ends = [Tapped(end) for end in socket.socketpair()]
    message = m.WorkerSpec(["python"], {"ROUNDEL_SECRET": "sesame"}, data=b"sesame" * 500_000)
    with ThreadPoolExecutor() as threads:
        driver, agent = threads.map(TlsConnection, ends, new_credentials())
        with driver, agent:
            sending = threads.submit(driver.messages.send, message)
            assert agent.messages.receive() == message
            sending.result()
            assert len(ends[0].sent) > 3_000_000 and b"sesame" not in ends[0].sent
            ends[0].flip = 1
            driver.messages.send(m.Heartbeat())
            assert agent.messages.receive() is None


def test_the_drivers_port_admits_only_the_jobs_tasks():
    (ours, theirs), (_, foreign) = new_credentials(), new_credentials()
    server = TaskServer("127.0.0.1", range(1), ours)

    def answer_to(credentials):
        with TlsConnection(
            socket.create_connection(("127.0.0.1", server.port)), credentials
        ) as one:
            one.messages.send(task.TaskStarted(0, 0, "host", "", []))
            return one.messages.receive()

    try:
        with socket.create_connection(("127.0.0.1", server.port)):  # It holds nobody up.
            assert answer_to(dataclasses.replace(theirs, own=foreign.own)) is None
            assert not server.tasks()
            with pytest.raises(OSError, match="CERTIFICATE_VERIFY_FAILED"):
                answer_to(foreign)  # To another job's task, this driver is an impostor.
            assert isinstance(answer_to(theirs), task.TaskAccepted)
    finally:
        server.close()


def test_another_version_is_named():
    with pytest.raises(RuntimeError, match=r"but the driver has 0\.0\.1"):
        dataclasses.replace(new_credentials()[1], version="0.0.1").check_version()
