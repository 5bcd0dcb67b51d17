"""`roundel status`, on live jobs."""

import inspect
import json
import os
import re
import signal
import socket
import struct
import sys
import time
from pathlib import Path

import pytest

import roundel.numpy as rd
from harness import ROUNDEL, assert_succeeded, run_command, run_on_ranks, started_script
from roundel_launcher import cli
from roundel_launcher.commands.live import client
from testbed import needs_hosts, run_on_hosts

NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="becoming another user needs root")

# Rank 0 waits for a tensor that rank 1 withholds, in a call that keeps the GIL.
STUCK = """
import ctypes, os, pathlib, numpy as np, roundel.numpy as rd
rd.init()
rd.allreduce(np.ones(2), name="first")
if rd.rank() == 0:
    path = pathlib.Path(rd.dump_recorder())
    path.unlink()
    print("job", path.name.split(".")[0], flush=True)
    rd.allreduce(np.ones(3), name="fc.\\x1b[2Jweight")
ctypes.PyDLL(None).sleep(100)
"""


def own_job(folder):
    return Path(rd.dump_recorder(folder)).name.split(".")[0]


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_it_shows_a_waiting_a_busy_and_a_frozen_rank(tmp_path, capsys, transport):
    def status(*flags):
        return cli.main(["status", job, *flags]), capsys.readouterr().out

    env = {"ROUNDEL_TRANSPORT": transport, "ROUNDEL_DUMP_DIR": str(tmp_path)}
    env["ROUNDEL_STALL_WARNING"] = (
        "1"  # So that the watchdog soon records where the program is blocked.
    )
    with started_script(2, STUCK, "--no-mpi", env=env) as launcher:
        job = launcher.stdout.readline().split()[-1]
        deadline = time.monotonic() + 40
        while not re.search("blocked at.*not submitted", text := status("--timeout", "20")[1]):
            assert time.monotonic() < deadline, text
            time.sleep(0.2)
        assert re.search(r"rank 0 .* at <string>:8 on allreduce 'fc.\\x1b\[2Jweight', open", text)
        assert "not submitted by rank 1" in text
        assert re.search(r"rank 1 .* is in the program, .* s after allreduce 'first'", text)
        assert text.endswith('  rank 1 is here:\n    File "<string>", line 9 in <module>\n'), text

        outcome, text = status("--json", "--dump", "--timeout", "20")
        waiting, busy = json.loads(text)["jobs"][0]["ranks"]
        assert (outcome, waiting["blocked_threads"], busy["blocked_threads"]) == (0, 1, 0)
        assert waiting["operations"][-1]["state"] == "pending"
        assert sorted(map(str, tmp_path.iterdir())) == [waiting["dump"], busy["dump"]]

        os.kill(waiting["pid"], signal.SIGSTOP)
        while "is in the program" not in (shown := status("--timeout", "0.4"))[1]:
            assert time.monotonic() < deadline, shown
        assert shown[0] == 1
        assert re.search(rf"rank 0 \(.*pid {waiting['pid']}\) +does not answer", shown[1])


@needs_hosts
def test_it_finds_a_job_by_itself_and_reaches_other_hosts(tmp_path):
    watcher = f"""
    import subprocess, sys
    def status(*flags):
        command = {ROUNDEL} + ["status", *flags]
        return subprocess.run(command, capture_output=True, text=True)
    nothing = status()
    assert nothing.returncode != 0 and "you have no job on this host" in nothing.stderr, nothing
    command = {ROUNDEL} + ["run", "-np", "2", "-H", "node2:1,node1:1", "--no-mpi"]
    job = subprocess.Popen([*command, sys.executable, "-c", {STUCK!r}], stdout=subprocess.PIPE)
    job.stdout.readline()
    print(status("--json", "--timeout", "20").stdout)
    """
    program = [sys.executable, "-c", inspect.cleandoc(watcher)]
    result = run_on_hosts(2, program, env={"ROUNDEL_DUMP_DIR": str(tmp_path)})
    assert_succeeded(result)
    (job,) = json.loads(result.stdout)["jobs"]
    answers = [(rank["host"], rank["answered"]) for rank in job["ranks"]]
    assert answers == [("node2", True), ("node1", True)]


def in_child(function):
    """Whether it returned true in a forked child."""
    if (child := os.fork()) == 0:
        try:
            os._exit(0 if function() else 1)
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


@needs_root
def test_another_user_gets_no_answer(tmp_path):
    def is_answered(address, user):
        os.setuid(user)
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(30)
            connection.connect(address)
            try:
                connection.sendall(struct.pack("=I", 6) + b"status")
                return connection.recv(1) != b""
            except ConnectionError:
                return False

    def body():
        address = f"\0roundel.status.0.{own_job(tmp_path)}.0"
        assert in_child(lambda: is_answered(address, 0))
        assert in_child(lambda: not is_answered(address, NOBODY))

    run_on_ranks(1, body)


@needs_root
def test_another_users_socket_is_not_taken_for_a_job():
    name = os.urandom(4).hex()
    with socket.socket(socket.AF_UNIX) as impostor:
        impostor.bind(f"\0roundel.status.0.{name}.0")
        assert in_child(lambda: os.setuid(NOBODY) or impostor.listen() or True)
        assert client.find_jobs()[name] == [0]
        assert client.query(name, [0], b"status", 1) is None
        with impostor.accept()[0] as connection:
            assert connection.recv(1) == b""


def test_a_forked_child_does_not_keep_the_socket(tmp_path):
    def body():
        name = f"@roundel.status.{os.geteuid()}.{own_job(tmp_path)}.0"
        (line,) = (n for n in Path("/proc/net/unix").read_text().splitlines() if n.endswith(name))

        def has_socket():
            links = (os.path.realpath(path) for path in Path("/proc/self/fd").iterdir())
            return any(link.endswith(f"socket:[{line.split()[6]}]") for link in links)

        def is_apart():
            with pytest.raises((ValueError, RuntimeError), match="forked"):
                rd.stats()
            return not has_socket()

        assert has_socket()
        assert in_child(is_apart)

    run_on_ranks(1, body)


def test_bad_arguments_are_refused():
    result = run_command([*ROUNDEL, "status", "--timeout", "nan"])
    assert result.returncode == 2 and "must be above 0" in result.stderr
    result = run_command([*ROUNDEL, "status", "unknown"])
    assert result.returncode == 2 and "no job named 'unknown'" in result.stderr
