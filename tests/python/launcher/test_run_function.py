"""`roundel.run`, which calls a function on the ranks of a new job."""

import contextlib
import inspect
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import roundel
import roundel.numpy as rd
from harness import HAS_MPI, assert_succeeded, kill_tree, run_command
from testbed import needs_hosts, run_on_hosts

pytestmark = pytest.mark.timeout(120)


def test_results_come_in_rank_order_and_the_caller_is_left_alone(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "queue.py").write_text("raise ImportError('a file of the user was imported')")
    weights = np.arange(300_000.0)

    def train(scale, *, offset):
        assert not rd.is_initialized()
        rd.init()
        print(f"rank {rd.rank()} is done", end="")
        total = rd.allreduce(weights * scale, op=rd.Sum) + offset + rd.rank()
        return total, os.getcwd(), rd.mpi_enabled()

    def state():
        return dict(os.environ), [signal.getsignal(number) for number in signal.Signals]

    before = state()
    with ThreadPoolExecutor(1) as thread:
        job = thread.submit(roundel.run, train, (3,), {"offset": 1}, 2, output_filename="logs")
    assert state() == before
    for rank, (total, directory, has_mpi) in enumerate(job.result()):
        np.testing.assert_array_equal(total, weights * 6 + 1 + rank)
        assert (directory, has_mpi) == (str(tmp_path), HAS_MPI)
    assert sorted(capsys.readouterr().out.splitlines()) == [
        "[0]<stdout>:rank 0 is done",
        "[1]<stdout>:rank 1 is done",
    ]
    assert (tmp_path / "logs/rank.1/stdout").read_text() == "rank 1 is done\n"


def test_the_error_names_the_rank_that_caused_it():
    def train():
        rd.init()
        if rd.rank() == 1:
            raise KeyError("no such layer")
        rd.barrier()

    with pytest.raises(RuntimeError, match=r"(?s)^rank 1 raised KeyError.*in train") as caught:
        roundel.run(train, np=2, use_gloo=True)
    assert caught.value.__cause__.args == ("no such layer",)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda: os._exit(2), "status 2, with no result from rank 0"),
        (lambda: threading.Lock(), "rank 0 raised TypeError: cannot pickle"),
    ],
    ids=["exit", "pickle"],
)
def test_a_rank_without_a_result(function, cause):
    with pytest.raises(RuntimeError, match=cause):
        roundel.run(function, use_gloo=True)


def test_a_bad_argument():
    with pytest.raises(ValueError, match="the hosts have only 1 slot"):
        roundel.run(print, num_proc=2, hosts="localhost:1")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
def test_the_job_ends_with_its_caller(number):
    source = "import roundel, time; roundel.run(lambda: (print(), time.sleep(200)), use_gloo=True)"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    restore = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
    with subprocess.Popen([sys.executable, "-c", restore + source], **pipes) as caller:
        try:
            assert caller.stdout.readline() == b"[0]<stdout>:\n"
            job = psutil.Process(caller.pid).children(recursive=True)
            caller.send_signal(number)
            assert caller.wait(60) == -number
        finally:
            kill_tree(caller)
    assert len(job) >= 2
    for process in job:  # The test's time limit bounds the wait.
        with contextlib.suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.02)


@needs_hosts
def test_hosts_that_share_no_files(tmp_path):
    source = """
        import os, socket, subprocess, sys, roundel

        subprocess.run(["mount", "-t", "tmpfs", "none", sys.argv[1]], check=True)
        os.mkdir(only_here := sys.argv[1] + "/notebook")
        os.chdir(only_here)
        data = os.urandom(200_000)

        def work():
            import roundel.numpy as rd

            rd.init()
            where = [int(os.environ[f"HOROVOD_{n}"]) for n in ("RANK", "CROSS_RANK", "CROSS_SIZE")]
            assert where == [rd.rank(), rd.cross_rank(), rd.cross_size()]
            return socket.gethostname(), os.getcwd() == only_here, data

        results = roundel.run(work, num_proc=3, hosts="node1:1,node2:2", use_gloo=True)
        assert results == [("node1", True, data), *[("node2", False, data)] * 2]
    """
    assert_succeeded(run_on_hosts(2, [sys.executable, "-c", inspect.cleandoc(source), tmp_path]))


def test_importing_roundel_stays_light():
    source = "import sys, roundel; print(*sys.modules)"
    loaded = run_command([sys.executable, "-c", source]).stdout.split()
    assert "roundel" in loaded
    assert not {"numpy", "cloudpickle", "subprocess", "roundel_launcher"} & set(loaded)
