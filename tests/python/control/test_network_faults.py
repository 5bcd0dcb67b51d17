"""Lost ranks, cut links and foreign connections, between ranks that share no memory."""

import re
import socket

import pytest

from harness import assert_succeeded, run_script
from testbed import needs_hosts, run_script_on_hosts

SURVIVORS = """
import os, signal, subprocess, time, numpy as np, roundel.numpy as rd
signal.signal(signal.SIGTERM, signal.SIG_IGN)
rd.init()
data = np.ones(1 << 20)
rd.allreduce_(data)
if rd.rank() == {culprit}:
    rd.allreduce_async_(data)
    {fault}
try:
    while True:
        rd.allreduce_(data)
except rd.RoundelInternalError as error:
    print(error)
"""


@needs_hosts
def test_a_death_on_another_host_is_named_although_a_forked_child_lives_on():
    fault = "os.fork() and os.kill(os.getpid(), 9); time.sleep(60)"
    result = run_script_on_hosts(
        [2, 1], SURVIVORS.format(culprit=2, fault=fault), "--no-mpi", timeout=50
    )
    assert len(re.findall(r"rank 2 \(node2, pid \d+\) died", result.stdout)) == 2, result


@needs_hosts
def test_a_cut_link_is_an_error_on_both_sides():
    fault = "subprocess.run('ip link set eth0 down'.split())"
    source = SURVIVORS.format(culprit=0, fault=fault)
    # The link is restored later, so that the other host's output can reach the launcher.
    source += "    time.sleep(2), os.system('ip link set eth0 up')\n"
    result = run_script_on_hosts([1, 2], source, "--no-mpi", "--peer-timeout", "3")
    assert_succeeded(result)
    reporters = re.findall(r"\[(\d)\]<stdout>:rank .* no heartbeat for 3 s", result.stdout)
    assert sorted(reporters) == ["0", "1", "2"], result.stdout


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def test_foreign_connections_are_dropped_and_the_job_continues(port):
    source = f"""
    import os, random, socket, numpy as np, roundel.numpy as rd
    if os.environ["ROUNDEL_RANK"] == "1":
        os.environ["ROUNDEL_PORTS"] = "{port}"
    rd.init()
    def connect(words):
        connection = socket.create_connection(("127.0.0.1", {port}), timeout=30)
        assert connection.recv(100).startswith(b"Roundel ")
        connection.sendall(words)
        return connection
    if rd.rank() == 0:
        silent = [connect(b"") for _ in range(200)]
        for words in (b"\\xff" * 64, b"GET / HTTP/1.1\\r\\n" * 4, random.Random(1).randbytes(4000)):
            try:
                assert connect(words).makefile("rb").read() == bytes(32)
            except ConnectionResetError:
                pass
        assert silent[0].recv(1) == b""
    # These connections are made only now.
    assert (rd.allreduce(np.ones(100000), op=rd.Sum) == 2).all()
    """
    assert_succeeded(run_script(2, source, "--no-mpi", "--transport", "tcp"))


def test_too_few_ports_are_an_error_on_all_ranks(port):
    source = """
    import roundel.numpy as rd
    try:
        rd.init()
    except ValueError as error:
        print(error)
    """
    result = run_script(2, source, "--no-mpi", "--transport", "tcp", "--ports", port)
    assert result.stdout.count("ROUNDEL_PORTS needs one for each rank") == 2, result
