"""Runs tests on real ranks. Every run has a time limit."""

import contextlib
import functools
import importlib.util
import inspect
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from multiprocessing.connection import Connection, wait
from pathlib import Path

import cloudpickle
import psutil
import pytest

from roundel import _core
from roundel_launcher.agent import mpirun
from worker import END_OF_OUTPUT

SUPPORT = Path(__file__).resolve().parent
ROOT = SUPPORT.parents[2]
DATA = SUPPORT.parent / "data"
ROUNDEL = [sys.executable, "-m", "roundel"]


def requires(is_present, dependency):
    """Fail a test if a dependency that CI installs is missing. A skip would go unnoticed."""
    return pytest.mark.requires(bool(is_present), dependency)


HAS_MPI = mpirun.is_usable()
needs_mpi = requires(HAS_MPI, "Open MPI and Roundel's MPI module")
HYDRA = shutil.which("mpirun.mpich")
HAS_MPICH_MODULE = any(backend.name == "mpich" and backend.built for backend in _core.backends())
HAS_MPICH = HYDRA and HAS_MPICH_MODULE
needs_mpich = requires(HAS_MPICH, "MPICH and Roundel's MPICH module")
needs_mpi4py = requires(importlib.util.find_spec("mpi4py"), "mpi4py")
# These tests run in one pytest process, so that only its pools import PyTorch. `on_ranks` adds this
# mark.
shares_pools = pytest.mark.xdist_group("pools")

# The flags of `roundel run` for each way to start ranks.
each_launch = pytest.mark.parametrize(
    "launch",
    [pytest.param([], id="mpirun", marks=needs_mpi), pytest.param(["--no-mpi"], id="no-mpi")],
)


def path_with_mpich(folder):
    """Return a PATH on which `mpirun` is MPICH's, through a script in `folder`."""
    (folder / "mpirun").write_text(f'#!/bin/sh\nexec {HYDRA} "$@"\n')
    (folder / "mpirun").chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"


def kill_tree(process):
    """Kill a process that a test started, with all its descendants."""
    if process.poll() is not None:
        return  # Its pid may have been reused by now.
    with contextlib.suppress(psutil.NoSuchProcess):
        for child in psutil.Process(process.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
    process.kill()
    process.wait()


@contextlib.contextmanager
def time_limit(process, timeout):
    """Kill the process and its descendants after `timeout`, or when the context exits."""
    watchdog = threading.Timer(timeout, kill_tree, [process])
    watchdog.start()
    try:
        yield process
    finally:
        watchdog.cancel()
        kill_tree(process)


def assert_gone(processes):
    deadline = time.monotonic() + 20
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, f"{process} is left behind"
                time.sleep(0.02)


def run_command(command, *, env=None, timeout=120, **options):
    """Run a command to its end, and return the CompletedProcess with its output as text."""
    command = [str(word) for word in command]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    environment = os.environ | (env or {})
    with subprocess.Popen(command, env=environment, text=True, **pipes | options) as process:
        try:
            out, err = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            kill_tree(process)
            pytest.fail(f"{command} took over {timeout} s:\n{process.communicate()}")
    return subprocess.CompletedProcess(command, process.returncode, out, err)


def run_script(ranks, source, *flags, **options):
    """Run Python source as a job of its own, for tests that end or break their ranks."""
    script = inspect.cleandoc(source)
    return run_command(
        [*ROUNDEL, "run", "-np", ranks, *flags, sys.executable, "-c", script], **options
    )


@contextlib.contextmanager
def started_script(ranks, source, *flags, env=None, timeout=60, **options):
    """Like `run_script`, but yield the running launcher. It is killed after `timeout`."""
    script = inspect.cleandoc(source)
    command = [*ROUNDEL, "run", "-np", str(ranks), *flags, sys.executable, "-c", script]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    environment = os.environ | (env or {})
    process = subprocess.Popen(command, env=environment, text=True, **pipes | options)
    with process, time_limit(process, timeout):
        yield process


def assert_succeeded(result):
    assert result.returncode == 0, f"status {result.returncode}:\n{result.stdout}{result.stderr}"


class Pool:
    """A job whose ranks stay up between tests, since importing PyTorch takes seconds."""

    def __init__(self, ranks, env):
        self.folder = tempfile.TemporaryDirectory()
        self.log = Path(self.folder.name, "log")
        address = str(Path(self.folder.name, "socket"))
        self.connections = [None] * ranks
        with socket.socket(socket.AF_UNIX) as listener, self.log.open("w") as log:
            listener.bind(address)
            listener.listen(ranks)
            listener.settimeout(120)
            command = [
                *ROUNDEL,
                "run",
                "-np",
                str(ranks),
                sys.executable,
                SUPPORT / "worker.py",
                address,
            ]
            self.process = subprocess.Popen(
                command, env=os.environ | env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
            try:
                for _ in range(ranks):
                    connection = Connection(listener.accept()[0].detach())
                    self.connections[connection.recv()] = connection
            except OSError:
                kill_tree(self.process)
                pytest.fail(f"the ranks did not start:\n{self.log.read_text()}")

    def run(self, function, settings, timeout):
        """Return each rank's traceback, if it has one."""
        for connection in self.connections:
            connection.send((sys.path, settings, cloudpickle.dumps(function)))
        problems = dict.fromkeys(self.connections, f"no answer within {timeout} s")
        waiting, deadline = set(self.connections), time.monotonic() + timeout
        while waiting and (answered := wait(waiting, deadline - time.monotonic())):
            for connection in answered:
                waiting.remove(connection)
                try:
                    problems[connection] = connection.recv()
                except (EOFError, OSError):
                    problems[connection] = "the process died"
        return [f"rank {rank}: {text}" for rank, text in enumerate(problems.values()) if text]

    def output_from(self, start, timeout):
        """Output passes through the launcher, so it may arrive after the ranks' replies."""
        deadline = time.monotonic() + timeout
        while True:
            text = self.log.read_bytes()[start:].decode(errors="replace")
            if (
                text.count(END_OF_OUTPUT) == 2 * len(self.connections)
                or time.monotonic() > deadline
            ):
                return re.sub(rf"(\[\d+\]<\w+>:)?{re.escape(END_OF_OUTPUT)}\n", "", text)
            time.sleep(0.002)

    def close(self, timeout=20):
        for connection in self.connections:
            connection.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout)
        kill_tree(self.process)
        self.folder.cleanup()


_pools = {}


def close_pools():
    for pool in _pools.values():  # All at once, since each takes a while to exit.
        for connection in pool.connections:
            connection.close()
    while _pools:
        _pools.popitem()[1].close()


def run_on_ranks(ranks, function, *, settings=None, env=None, timeout=90):
    """Call `function()` on each rank, between `init` and `shutdown`, and return what they printed.

    `settings` are variables for this call alone, in which "{rank}" stands for the rank. `env` is
    for the processes, so each distinct one costs a new pool.
    """
    key = (ranks, *sorted((env or {}).items()))
    if key not in _pools:
        _pools[key] = Pool(ranks, env or {})
    pool = _pools[key]
    start = pool.log.stat().st_size
    problems = pool.run(function, settings or {}, timeout)
    output = pool.output_from(start, timeout=1 if problems else 10)
    if problems:
        _pools.pop(key).close(timeout=0)
        pytest.fail("\n".join([*problems, output]), pytrace=False)
    return output


def _marks(size, transport):
    return [
        shares_pools,
        *([needs_mpi] if transport == "mpi" else []),
        *([pytest.mark.slow] if size > 3 else []),
    ]


def on_ranks(*sizes, transports=("shm", "mpi"), settings=None, **options):
    """Make a test's body run on every rank of jobs of the given sizes, over each transport."""

    def decorate(body):
        @functools.wraps(body)
        def test(_ranks, _transport, **arguments):
            chosen = {"ROUNDEL_TRANSPORT": _transport} | (settings or {})
            run_on_ranks(_ranks, functools.partial(body, **arguments), settings=chosen, **options)

        names = ["_ranks", "_transport", *inspect.signature(body).parameters]
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        test.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])
        cases = [
            pytest.param(size, name, id=f"{size}-{name}", marks=_marks(size, name))
            for size in sizes
            for name in transports
        ]
        return pytest.mark.parametrize(("_ranks", "_transport"), cases)(test)

    return decorate
