"""A worker, against a launcher that the test plays."""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import time

import pytest

from harness import end_tree, run_command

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


class Launcher:
    def __init__(self, line, process):
        self.line, self.process = line, process

    def say(self, packet):
        self.line.send(packet.encode())

    def expect(self, header):
        """Skips the worker's reports, but no request for a seat."""
        while not (heard := self.line.recv(1 << 16).decode()).startswith(header):
            assert heard.startswith(("lost", "synced")), heard
        return heard

    def seat(self, generation, rank=0, size=1, **settings):
        token = secrets.token_hex(8)
        settings |= {"RANK": rank, "SIZE": size, "RENDEZVOUS": token, "SECRET": token}
        lines = [f"ROUNDEL_{name}={value}" for name, value in settings.items()]
        self.say("\n".join([f"seat {generation}", *lines]))

    def ending(self):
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
                with listener.accept()[0] as line:
                    line.settimeout(60)
                    played = Launcher(line, process)
                    played.expect("seek 7 -1\n")
                    yield played
            finally:
                end_tree(process)


def test_a_worker_that_was_voted_out_never_trains_again():
    with launcher() as played:
        played.seat(0)
        played.expect("synced 7 0\n")
        played.say("dismissed\nit was frozen")
        with contextlib.suppress(ConnectionError):
            played.seat(1)
        assert played.ending() == (["0"], "worker 7 leaves the job: it was frozen")


def test_a_void_generation_is_given_up_at_any_stage():
    # With no time limits, nothing else can end these meetings within the test's own.
    with launcher(ROUNDEL_PEER_TIMEOUT="0") as played:
        for generation, rank in enumerate([0, 1]):
            played.seat(generation, rank, size=2)
            played.say("unheard-of 1 2 3")
            time.sleep(0.1)  # Or the worker would hear of the end before it has begun to wait.
            played.say(f"void {generation}\na host was lost")
            played.expect(f"seek 7 {generation}\n")
        played.seat(2)
        played.expect("synced")
        played.say("void 2")
        played.expect("seek 7 2\n")
        played.seat(3)
        played.say("void 2")
        played.expect("synced")
        played.say("change 3 removed")
        played.expect("seek 7 3\n")
        played.say("dismissed\nits host is no longer listed")
        assert played.ending()[0] == ["2", "3"]


@pytest.mark.parametrize("is_seated", [False, True])
def test_a_lost_launcher_ends_the_worker(is_seated):
    with launcher() as played:
        if is_seated:
            played.seat(0)
            played.expect("synced")
        played.line.close()
        assert played.ending()[1] == "worker 7 leaves the job: the launcher is gone"


def test_so_does_a_silent_one():
    with launcher(ROUNDEL_START_TIMEOUT="0.2") as played:
        assert "the launcher has been silent" in played.ending()[1]


def test_meetings_that_keep_failing_are_blamed_and_then_given_up():
    with launcher() as played:
        for generation in range(9):
            played.seat(generation, size=2, START_TIMEOUT=0.1)
            assert "rank 1 did not start" in played.expect("lost 0 1 0 absent\n")
            played.expect(f"seek 7 {generation}\n")
        played.seat(9, size=2, START_TIMEOUT=0.1)
        assert "10 generations in a row did not start" in played.ending()[1]


def test_only_a_newcomer_gives_up_over_a_bad_setting(tmp_path):
    unwritable = tmp_path / "no such folder" / "log"
    with launcher() as played:
        played.seat(0, LOG_FILE=unwritable)
        assert str(unwritable) in played.ending()[1]
    with launcher() as played:
        played.seat(0)
        played.expect("synced")
        played.say("change 0 added")
        played.expect("seek 7 0\n")
        played.seat(1, LOG_FILE=unwritable)
        played.expect("seek 7 1\n")


def test_a_worker_needs_a_launcher():
    result = run_command([sys.executable, "-c", PROGRAM], env={"ROUNDEL_ELASTIC": "0"})
    assert result.returncode == 1
    assert "no launcher answers" in result.stderr
