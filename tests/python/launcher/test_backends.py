"""A backend is one row in a table, and the messages that it carries survive any byte stream."""

import inspect
import io
import re
import sys

import pytest

from harness import ROOT, assert_succeeded, run_command
from roundel_launcher.agent import messages as m
from roundel_launcher.agent.stream import MessageStream
from roundel_launcher.common.interfaces import Address

REGISTER = """
import sys
import toy
from roundel_launcher import backends, cli

backends.BACKENDS.insert(0, backends.Backend("toy", toy.accepts, toy.start))
sys.exit(cli.main())
"""
PROGRAM = """
import os, numpy as np, roundel.numpy as rd
rd.init()
print(os.environ.get("TOY_HOST"), rd.allreduce(np.array(rd.rank() + 1), op=rd.Sum))
"""


@pytest.fixture
def roundel_with_toy(tmp_path):
    """The `roundel` command, with the backend that the developers' page gives as its example."""
    page = (ROOT / "docs/developers/adding-a-launcher-backend.md").read_text()
    (tmp_path / "toy.py").write_text(re.search(r"(?s)```python\n(.*?)```", page)[1])

    def run(*arguments):
        command = [sys.executable, "-c", REGISTER, *arguments]
        return run_command(command, cwd=tmp_path, env={"ROUNDEL_IFACE": "lo"})

    return run


@pytest.mark.parametrize("flags", [["--no-mpi"], ["--min-np", 2]], ids=["fixed", "elastic"])
def test_a_job_runs_through_a_toy_backend(roundel_with_toy, flags):
    program = [sys.executable, "-c", inspect.cleandoc(PROGRAM)]
    result = roundel_with_toy("run", "-np", 2, "-H", "a.toy,b.toy", *flags, *program)
    assert_succeeded(result)
    assert sorted(result.stdout.splitlines()) == ["[0]<stdout>:a.toy 3", "[1]<stdout>:b.toy 3"]


def test_a_failure_on_a_toy_host_is_named(roundel_with_toy):
    result = roundel_with_toy("run", "-np", 1, "-H", "a.toy", "--no-mpi", "sh", "-c", "exit 7")
    assert result.returncode == 7
    assert result.stderr.startswith("roundel: the job failed: rank 0 (a.toy, pid ")


def test_hosts_that_differ_only_by_their_port_keep_their_ranks(roundel_with_toy, tmp_path):
    (tmp_path / "hosts").write_text("a.toy port=1\na.toy port=2\n")
    flags = ["-np", 2, "--hostfile", "hosts", "--no-mpi"]
    assert_succeeded(result := roundel_with_toy("run", *flags, "printenv", "RANK"))
    assert sorted(result.stdout.splitlines()) == ["[0]<stdout>:0", "[1]<stdout>:1"]


def received(data):
    return MessageStream(io.BytesIO(data), io.BytesIO()).receive()


@pytest.mark.parametrize(
    "message",
    [
        m.Heartbeat(),
        m.Output(None, "stdout", b"\xff\n\0"),
        m.WorkerSpec(["\udcff"], {"": "\n"}, [3], [{"RANK": "3"}]),
        m.HostReport(2, 80, [], m.Endpoint("a", [Address("lo", "::1", 128)], 81, "token")),
        m.Rejected("no such program", 127),
    ],
    ids=lambda message: type(message).__name__,
)
def test_a_message_arrives_as_it_was_sent(message):
    MessageStream(io.BytesIO(), sent := io.BytesIO()).send(message)
    assert received(sent.getvalue()) == message


@pytest.mark.parametrize(
    "data",
    [
        b"[1]\n",
        b'{"type": "Unknown"}\n',
        b'{"type": "Started", "worker": 0}\n',
        b'{"type": "Started", "worker": 0, "pid": "1"}\n',
        b'{"type": "Input", "data": -1}\nab',
        b'{"type": "Input", "data": 3}\nab',
    ],
)
def test_an_invalid_message_ends_the_stream(data):
    assert received(data) is None
