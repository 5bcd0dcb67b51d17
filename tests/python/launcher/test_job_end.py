"""How a job ends: exit statuses, signals, lost ranks, and nothing left behind."""

import contextlib
import signal
import tempfile
import time
from pathlib import Path

import psutil
import pytest

import roundel.numpy as rd
from harness import (
    assert_gone,
    assert_succeeded,
    each_launch,
    needs_mpi,
    on_ranks,
    run_script,
    started_script,
)

# Each rank has a child of its own. Rank 0 waits in a collective that rank 1 never submits.
STUCK = """
import os, subprocess, time, roundel.numpy as rd
rd.init()
child = subprocess.Popen(["sleep", "100"])
try:
    print(os.getpid(), child.pid)
    rd.barrier() if rd.rank() == 0 else time.sleep(100)
except KeyboardInterrupt:
    print("interrupted")
"""


@pytest.fixture
def scratch():
    """An empty TMPDIR, with a path short enough for Open MPI's sockets."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def processes_in(*lines):
    return [psutil.Process(int(pid)) for line in lines for pid in line.split(":")[1].split()]


@each_launch
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["SIGINT", "SIGTERM"])
def test_a_signal_ends_everything(launch, number, scratch, tmp_path):
    folders = {"TMPDIR": str(scratch), "ROUNDEL_DUMP_DIR": str(tmp_path)}
    with started_script(2, STUCK, *launch, env=folders) as job:
        processes = processes_in(job.stdout.readline(), job.stdout.readline())
        processes += psutil.Process(job.pid).children()
        job.send_signal(number)
        assert job.wait() == 128 + number
        assert job.stdout.read().count("interrupted") == (2 if number == signal.SIGINT else 0)
    assert_gone(processes)
    assert not list(scratch.iterdir())


@each_launch
def test_a_killed_launcher_takes_its_ranks_along(launch):
    with started_script(2, "import os, time; print(os.getpid()); time.sleep(100)", *launch) as job:
        processes = processes_in(job.stdout.readline(), job.stdout.readline())
        processes += psutil.Process(job.pid).children()
        job.kill()
    assert_gone(processes)


def test_a_rank_that_ignores_signals_is_killed():
    source = """
    import os, signal, time
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    print(os.getpid())
    time.sleep(100)
    """
    with started_script(1, source, "--no-mpi") as job:
        processes = processes_in(job.stdout.readline())
        job.send_signal(signal.SIGINT)
        assert job.wait() == 130
    assert_gone(processes)


@each_launch
def test_a_job_that_succeeds_leaves_nothing(launch, scratch):
    source = """
    import subprocess, roundel.numpy as rd
    rd.init()
    print(subprocess.Popen(["sleep", "100"]).pid)
    """
    result = run_script(2, source, *launch, env={"TMPDIR": str(scratch)}, timeout=60)
    assert_succeeded(result)
    with contextlib.suppress(psutil.NoSuchProcess):
        assert_gone(processes_in(*result.stdout.splitlines()))
    assert not list(scratch.iterdir())


@each_launch
def test_a_closed_output_ends_the_job(launch):
    with started_script(1, "while True: print('more')", *launch) as job:
        job.stdout.readline()
        job.stdout.close()
        assert job.wait() == 128 + signal.SIGPIPE


@each_launch
def test_the_status_is_the_cause_and_not_a_consequence(launch):
    source = """
    import atexit, sys, time
    import roundel.numpy as rd
    atexit.register(lambda: time.sleep(0.2 * is_culprit))  # It is slow to exit after it has left.
    rd.init()
    is_culprit = rd.rank() == 1
    sys.exit(7) if is_culprit else rd.barrier()
    """
    assert run_script(2, source, *launch).returncode == 7


@pytest.mark.parametrize(
    "launch",
    [
        pytest.param([], id="mpirun", marks=needs_mpi),
        pytest.param(["--transport", "mpi"], id="mpi-transport", marks=needs_mpi),
        pytest.param(["--no-mpi"], id="no-mpi"),
    ],
)
@pytest.mark.parametrize(
    ("leave", "status"),
    [("sys.exit(0)", 0), ("os.kill(os.getpid(), 9)", 137)],
    ids=["exits", "killed"],
)
def test_a_lost_rank_is_an_error_on_the_others(launch, leave, status):
    source = f"""
    import os, signal, sys, numpy as np, roundel.numpy as rd
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # mpirun must not end the survivors first.
    rd.init()
    rd.barrier()
    if rd.rank() == 2:
        rd.receive(np.zeros(1), 0), rd.receive(np.zeros(1), 1)
        {leave}
    try:
        rd.send(np.zeros(1), 2)
        rd.allreduce(np.ones(1 << 20))
    except rd.RoundelInternalError as error:
        print(error)
    try:
        rd.barrier()
    except rd.RoundelInternalError as error:
        print("again", error)
    """
    result = run_script(3, source, *launch, timeout=60)
    assert result.returncode == status, result.stderr
    lines = result.stdout.splitlines()
    assert len(lines) == 4, result.stdout + result.stderr
    assert "rank 2" in result.stdout


@on_ranks(3)
def test_the_error_names_the_rank_that_left_first():
    rd.barrier()
    if rd.rank() == 2:
        return
    time.sleep(0.3 * rd.rank())  # By now rank 0 has left too, but only because rank 2 did.
    with pytest.raises(rd.RoundelInternalError, match="rank 2"):
        rd.barrier()
