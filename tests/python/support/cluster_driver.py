"""Runs tests inside a program that has started Ray or Spark on throw-away hosts.

Both probe the network as they start, and these hosts have no way out. All of it ends with the
program, since the hosts have their own table of processes.
"""

import contextlib
import functools
import inspect
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

import cloudpickle
import psutil
import pytest

from harness import ROOT, SUPPORT, kill_tree
from testbed import HOSTS

START_TIMEOUT = 240


class ClusterDriver:
    """A Python on node1 that calls `start`, and then each test. A failed test gets it replaced."""

    def __init__(self, start, variables):
        self._start, self._variables = start, variables
        self._cleanup = contextlib.ExitStack()
        self._connection = None

    def run(self, function, timeout):
        if self._connection is None:
            self._launch()
            self._call(self._start, START_TIMEOUT)
        self._call(function, timeout)

    def close(self):
        self._connection = None
        self._cleanup.close()

    def _launch(self):
        # Short, since Ray makes sockets in it.
        folder = self._cleanup.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
        self._log = self._cleanup.enter_context(tempfile.TemporaryFile("ab+"))  # noqa: SIM115
        self._shown = 0
        near_end, far_end = socket.socketpair()
        self._connection = self._cleanup.enter_context(Connection(near_end.detach()))
        path = {"PYTHONPATH": str(SUPPORT), "PYTHONUNBUFFERED": "1"}
        with far_end:
            process = subprocess.Popen(
                [HOSTS, "-n", "2", sys.executable, "-c", f"import {__name__} as m; m.serve()"],
                env=os.environ | {"HOME": folder, "TMPDIR": folder} | path | self._variables,
                cwd=folder,
                stdin=far_end,
                stdout=self._log,
                stderr=self._log,
            )
        self._cleanup.callback(kill_tree, process)

    def _call(self, function, timeout):
        problem = f"no answer within {timeout} s"
        try:
            self._connection.send_bytes(cloudpickle.dumps(function))
            if self._connection.poll(timeout):
                problem = self._connection.recv()
        except (EOFError, OSError):
            problem = "the driver died"
        output = os.pread(self._log.fileno(), 1 << 24, self._shown)
        self._shown += len(output)
        print(output.decode(errors="replace"))
        if problem:
            self.close()
            pytest.fail(problem, pytrace=False)


def serve():
    connection = Connection(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    del os.environ["PYTHONPATH"]  # The cluster has to bring the ranks their code.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    while True:
        function = connection.recv_bytes()
        try:
            cloudpickle.loads(function)()
            connection.send("")
        except BaseException:
            connection.send(traceback.format_exc())


def in_driver(timeout=150):
    """Make a test's body run in the fixture `driver`, and then check that no process is left."""

    def decorate(body):
        @functools.wraps(body)
        def test(driver, **arguments):
            driver.run(functools.partial(body, **arguments), timeout)
            driver.run(assert_no_job_is_left, 60)

        names = ["driver", *inspect.signature(body).parameters]
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        test.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])
        return test

    return decorate


# The rest is for code in the driver.


def eventually(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"not in {timeout} s: {inspect.getsource(condition)}"
        time.sleep(0.05)
    return result


def processes_with(text):
    """Those of both hosts whose command has that text."""
    found = psutil.process_iter(["cmdline"])
    return [process for process in found if text in " ".join(process.info["cmdline"] or ())]


def assert_no_job_is_left():
    with contextlib.suppress(AssertionError):
        eventually(lambda: not processes_with("roundel_launcher"), 45)
    assert not [process.info for process in processes_with("roundel_launcher")]


def start_on_node2(command, **options):
    """Killing the returned process kills all that the command has started, as a power cut would."""
    sshd = Path("/run/node2.pid").read_text().strip()
    enter = ["nsenter", "--target", sshd, "--net", "--uts", "--mount", f"--wd={os.getcwd()}"]
    isolate = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
    return subprocess.Popen([*enter, *isolate, *map(str, command)], **options)


def new_marker():
    """A path by which ranks and the driver signal each other. The hosts share their files."""
    return Path(tempfile.mkdtemp(), "marker")


def when_exists(marker, action):
    def wait():
        eventually(marker.exists, 150)
        action()

    threading.Thread(target=wait, daemon=True).start()


def press_ctrl_c():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


def examples_in(page):
    text = (ROOT / page).read_text(encoding="utf-8")
    return [block.partition("```")[0] for block in text.split("```python\n")[1:]]
