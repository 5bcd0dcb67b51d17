"""Measures what no library can beat: a copy in memory, and TCP between two test hosts."""

import contextlib
import select
import socket
import statistics
import subprocess
import sys
import timeit
from collections.abc import Callable, Iterator

import numpy as np

from benchmarks.common import tables
from benchmarks.common.jobs import json_in, on_test_hosts, run

THIS_PROGRAM = sys.executable, "-m", "benchmarks.collectives.lower_bounds"
PORT = 5201
MESSAGE_BYTES = 16
RESNET50_BYTES = 4 * 25_557_032


def median_seconds(work: Callable[[], object], repeats: int) -> float:
    return statistics.median(timeit.repeat(work, number=1, repeat=repeats))


def copy_rate(size: int) -> float:
    """In bytes a second."""
    source, target = np.ones(size, np.uint8), np.ones(size, np.uint8)
    return size / median_seconds(lambda: np.copyto(target, source), 21)


@contextlib.contextmanager
def server_on_node2(*command: str) -> Iterator[None]:
    """The server must print a line once it listens."""
    on_node2 = ["ip", "netns", "exec", "node2", *command]
    with subprocess.Popen(on_node2, stdout=subprocess.PIPE) as server:
        assert server.stdout is not None
        server.stdout.readline()
        try:
            yield
        finally:
            server.kill()


def stream() -> None:
    # CUBIC is Roundel's choice too. BBR's pacing would make this slower than an allreduce.
    client = ["iperf3", "--client", "node2", "--port", PORT, "--congestion", "cubic"]
    with server_on_node2("iperf3", "--server", "--forceflush", "--port", str(PORT)):
        report = json_in(run([*client, "--time", 2, "--json"]))
    print(report["end"]["sum_received"]["bits_per_second"] / 8)


def _polling(connection: socket.socket) -> Callable[[], bytes]:
    """Returns a receive function that spins, because a wake-up would dominate the time."""
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    poller = select.poll()
    poller.register(connection, select.POLLIN)

    def receive() -> bytes:
        while not poller.poll(0):
            pass
        return connection.recv(MESSAGE_BYTES)

    return receive


def echo() -> None:
    with socket.create_server(("node2", PORT)) as listener:
        print("listening", flush=True)
        connection, _ = listener.accept()
    for message in iter(_polling(connection), b""):
        connection.send(message)


def round_trip() -> None:
    with server_on_node2(*THIS_PROGRAM, "echo"):
        connection = socket.create_connection(("node2", PORT))
        receive, message = _polling(connection), bytes(MESSAGE_BYTES)
        print(median_seconds(lambda: (connection.send(message), receive()), 2000))


def table() -> str:
    def between_hosts(part: str, rate: str | None = None) -> float:
        return float(run([*on_test_hosts(2, rate), *THIS_PROGRAM, part]))

    rates = {
        "A copy of 1 MiB, within the cache": copy_rate(1 << 20),
        "A copy of 64 MiB": copy_rate(64 << 20),
        "iperf3 between two hosts, one way": between_hosts("stream"),
        "The same on 1 Gbit/s": between_hosts("stream", "1gbit"),
    }
    rows = [
        [title, f"{tables.number(rate / 1e6)} MB/s", tables.duration(RESNET50_BYTES / rate)]
        for title, rate in rates.items()
    ]
    latency = tables.duration(between_hosts("round_trip"))
    rows.append([f"A bare socket's round trip between hosts, {MESSAGE_BYTES} B", latency, ""])
    return tables.table(["Limit", "Measured", "Time for ResNet-50's gradients"], rows)


if __name__ == "__main__":
    if sys.argv[1:]:  # One of the parts that run on the test hosts.
        {"stream": stream, "echo": echo, "round_trip": round_trip}[sys.argv[1]]()
    else:
        print(table())
