"""A worker's side of the elastic protocol, against a fake launcher."""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import time

import pytest

from harness import kill_tree, run_command

PROGRAM = """
import roundel.numpy as rd
from roundel import elastic

@elastic.run
def train(state):
    print("generation", elastic.generation(), flush=True)
    while True:
        state.commit()

rd.init()
train(elastic.ObjectState())
print("after the training")
"""


class FakeLauncher:
    def __init__(self, connection, process):
        self.connection, self.process = connection, process

    def send(self, packet):
        self.connection.send(packet.encode())

    def expect(self, header):
        """Skip the worker's reports, but not a request for a rank."""
        while not (packet := self.connection.recv(1 << 16).decode()).startswith(header):
            assert packet.startswith(("lost", "synced")), packet
        return packet

    def assign_rank(self, generation, rank=0, size=1, **settings):
        token = secrets.token_hex(8)
        settings |= {"RANK": rank, "SIZE": size, "RENDEZVOUS": token, "SECRET": token}
        lines = [f"ROUNDEL_{name}={value}" for name, value in settings.items()]
        self.send("\n".join([f"assign {generation}", *lines]))

    def wait_for_exit(self):
        out, err = self.process.communicate(timeout=60)
        assert self.process.returncode == 1
        assert "after the training" not in out
        return out.split()[1::2], err.strip()


@contextlib.contextmanager
def launcher(**variables):
    name = f"roundel-test-{secrets.token_hex(8)}"
    variables |= {"ROUNDEL_LAUNCHER": name, "ROUNDEL_ELASTIC": "7"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind("\0" + name)
        listener.listen(64)
        listener.settimeout(60)
        command = [sys.executable, "-c", PROGRAM]
        with subprocess.Popen(command, env=os.environ | variables, **pipes) as process:
            try:
                with listener.accept()[0] as connection:
                    connection.settimeout(60)
                    fake = FakeLauncher(connection, process)
                    fake.expect("join 7 -1\n")
                    yield fake
            finally:
                kill_tree(process)


def test_a_dismissed_worker_never_trains_again():
    with launcher() as fake:
        fake.assign_rank(0)
        fake.expect("synced 7 0\n")
        fake.send("dismissed\nit was frozen")
        with contextlib.suppress(ConnectionError):
            fake.assign_rank(1)
        assert fake.wait_for_exit() == (["0"], "worker 7 leaves the job: it was frozen")


def test_a_cancelled_generation_is_abandoned_at_any_stage():
    # Without timeouts, only the cancellation can end these rendezvous before the test times out.
    with launcher(ROUNDEL_PEER_TIMEOUT="0") as fake:
        for generation, rank in enumerate([0, 1]):
            fake.assign_rank(generation, rank, size=2)
            fake.send("unheard-of 1 2 3")
            time.sleep(0.1)  # Let the worker start waiting before the cancellation arrives.
            fake.send(f"abort {generation}\na host was lost")
            fake.expect(f"join 7 {generation}\n")
        fake.assign_rank(2)
        fake.expect("synced")
        fake.send("abort 2")
        fake.expect("join 7 2\n")
        fake.assign_rank(3)
        fake.send("abort 2")
        fake.expect("synced")
        fake.send("change 3 removed")
        fake.expect("join 7 3\n")
        fake.send("dismissed\nits host is no longer listed")
        assert fake.wait_for_exit()[0] == ["2", "3"]


@pytest.mark.parametrize("has_rank", [False, True])
def test_a_lost_launcher_ends_the_worker(has_rank):
    with launcher() as fake:
        if has_rank:
            fake.assign_rank(0)
            fake.expect("synced")
        fake.connection.close()
        assert fake.wait_for_exit()[1] == "worker 7 leaves the job: the launcher is gone"


def test_a_silent_launcher_ends_the_worker():
    with launcher(ROUNDEL_START_TIMEOUT="0.2") as fake:
        assert "the launcher has been silent" in fake.wait_for_exit()[1]


def test_a_failing_rendezvous_is_reported_and_finally_abandoned():
    with launcher() as fake:
        for generation in range(9):
            fake.assign_rank(generation, size=2, START_TIMEOUT=0.1)
            assert "rank 1 did not start" in fake.expect("lost 0 1 0 absent\n")
            fake.expect(f"join 7 {generation}\n")
        fake.assign_rank(9, size=2, START_TIMEOUT=0.1)
        assert "10 generations in a row did not start" in fake.wait_for_exit()[1]


def test_only_a_new_worker_exits_over_a_bad_setting(tmp_path):
    unwritable = tmp_path / "no such folder" / "log"
    with launcher() as fake:
        fake.assign_rank(0, LOG_FILE=unwritable)
        assert str(unwritable) in fake.wait_for_exit()[1]
    with launcher() as fake:
        fake.assign_rank(0)
        fake.expect("synced")
        fake.send("change 0 added")
        fake.expect("join 7 0\n")
        fake.assign_rank(1, LOG_FILE=unwritable)
        fake.expect("join 7 1\n")


def test_a_worker_needs_a_launcher():
    result = run_command([sys.executable, "-c", PROGRAM], env={"ROUNDEL_ELASTIC": "0"})
    assert result.returncode == 1
    assert "no launcher answers" in result.stderr
