"""What a job leaves: a whole checkpoint and its evidence, but no process and no file of MPI's."""

import inspect
import os
import pty
import re
import select
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from harness import (
    ROUNDEL,
    assert_gone,
    assert_succeeded,
    each_launch,
    needs_mpi,
    needs_mpi4py,
    needs_mpich,
    path_with_mpich,
    run_command,
    run_script,
    started_script,
)
from testbed import needs_hosts, run_on_hosts

# It takes longer than the 3 s before SIGTERM and the 3 s before SIGKILL of a job that is idle.
SAVE = """
import os, signal, sys, time
def save(*_):
    with open(os.environ["CHECKPOINT"], "wb", buffering=0) as file:
        for _ in range(40):
            file.write(b"x")
            time.sleep(0.1)
    os._exit(0)
"""


@pytest.fixture
def checkpoint(tmp_path, monkeypatch):
    monkeypatch.setenv("CHECKPOINT", str(tmp_path / "checkpoint"))
    return tmp_path / "checkpoint"


@each_launch
@pytest.mark.parametrize("fault", ["raise KeyError", "os._exit(0)"], ids=["raises", "vanishes"])
def test_a_survivor_finishes_its_checkpoint(launch, fault, checkpoint):
    source = f"""
    import roundel.numpy as rd
    rd.init()
    rd.barrier()
    if rd.rank() == 1:
        {fault}
    try:
        rd.barrier()
    finally:
        time.sleep(3.5)  # As for a store that is slow to answer.
        save()
    """
    result = run_script(2, SAVE + inspect.cleandoc(source), *launch)
    assert checkpoint.stat().st_size == 40, result.stderr


def test_a_handler_of_sigterm_finishes_its_checkpoint(checkpoint):
    source = """
    if os.environ["RANK"] == "0":
        signal.signal(signal.SIGTERM, save)
        open(os.environ["CHECKPOINT"], "w").close()
        time.sleep(100)
    while not os.path.exists(os.environ["CHECKPOINT"]):
        time.sleep(0.02)
    sys.exit(3)
    """
    assert run_script(2, SAVE + inspect.cleandoc(source), "--no-mpi").returncode == 3
    assert checkpoint.stat().st_size == 40


@needs_hosts
@pytest.mark.parametrize(
    "launch", [pytest.param([], marks=needs_mpich), ["--no-mpi"]], ids=["mpich", "no-mpi"]
)
def test_the_survivor_of_a_lost_host_finishes_its_checkpoint(launch, checkpoint, tmp_path):
    """Open MPI's ranks end themselves when their mpirun does."""
    source = """
    import psutil, roundel.numpy as rd
    rd.init()
    rd.barrier()
    if rd.rank() == 1:
        psutil.Process().parent().parent().kill()  # The host's agent.
        time.sleep(100)
    try:
        rd.barrier()
    finally:
        time.sleep(2)
        save()
    """
    program = [sys.executable, "-c", SAVE + inspect.cleandoc(source)]
    command = [*ROUNDEL, "run", "-np", 2, "-H", "node1,node2", *launch, *program]
    result = run_on_hosts(2, command, env={"PATH": path_with_mpich(tmp_path)})
    assert checkpoint.stat().st_size == 40, result.stderr
    assert result.returncode == 255


@needs_hosts
@pytest.mark.parametrize("hosts", ["node2,node1", "node2:2"], ids=["error", "sigterm"])
def test_a_host_that_is_cut_off_finishes_its_checkpoint(hosts, checkpoint):
    source = """
    import roundel.numpy as rd
    rd.init()
    if rd.local_size() == 2 and rd.rank() == 0:
        signal.signal(signal.SIGTERM, save)
    rd.barrier()
    if rd.rank() == 0:
        os.system("ip link set eth0 down")
        try:
            rd.barrier() if rd.local_size() == 1 else time.sleep(100)
        finally:
            time.sleep(3)  # Its agent gives the launcher up 5 s after this rank's error.
            save()
    time.sleep(100)
    """
    program = [sys.executable, "-c", SAVE + inspect.cleandoc(source)]
    launcher = [*ROUNDEL, "run", "--no-mpi", "-np", 2, "-H", hosts, "--peer-timeout", 3]
    launcher += ["--grace-period", 15]
    wait = 'until [ "$(wc -c <"$CHECKPOINT")" = 40 ]; do sleep 0.1; done'
    run_on_hosts(2, ["sh", "-c", f'"$@" & {wait}', "sh", *launcher, *program], timeout=90)


@pytest.mark.parametrize(
    ("survivor", "grace"), [("time.sleep(1000)", 1000), ("while True: pass", 1)], ids=str
)
def test_a_failed_job_ends_when_idle_or_out_of_time(survivor, grace):
    source = f"""
    import os, time, roundel.numpy as rd
    rd.init()
    rd.barrier()
    if rd.rank() == 1:
        os._exit(3)
    {survivor}
    """
    assert run_script(2, source, "--grace-period", grace, timeout=90).returncode == 3


@needs_mpi
@needs_mpi4py
def test_mpi_abort_ends_ranks_that_spin():
    source = """
    from mpi4py import MPI
    MPI.COMM_WORLD.Barrier()
    MPI.COMM_WORLD.Abort(7) if MPI.COMM_WORLD.rank else MPI.COMM_WORLD.Barrier()
    """
    result = run_script(2, source, "--grace-period", 1000, timeout=60)
    assert result.returncode == 7, result.stderr


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_outlast_a_signal_to_every_process(context):
    source = f"""
    import multiprocessing, torch, roundel.torch as rd
    rd.init()
    loader = torch.utils.data.DataLoader(
        range(10**6), num_workers=1, multiprocessing_context="{context}"
    )
    batches = iter(loader)
    next(batches), rd.should_stop()
    pool = multiprocessing.get_context("fork").Pool(1)
    helpers = {{process.pid for process in multiprocessing.active_children()}}
    print("up")
    while not rd.should_stop():
        next(batches)
    for _ in range(200):
        next(batches), pool.apply(abs, [1])
    print("saved", helpers == {{process.pid for process in multiprocessing.active_children()}})
    pool.terminate()
    (worker,) = multiprocessing.active_children()
    worker.terminate()
    worker.join()
    print("terminated")
    """
    with started_script(1, source, "--no-mpi", timeout=120) as job:
        assert "up" in job.stdout.readline(), job.communicate()
        for process in psutil.Process(job.pid).children(recursive=True):
            process.terminate()
        out, err = job.communicate()
    assert out == "[0]<stdout>:saved True\n[0]<stdout>:terminated\n", err
    assert job.returncode == 143


@each_launch
@pytest.mark.parametrize("end", ["success", "failure", "launcher killed"])
def test_no_daemon_and_no_file_is_left(launch, end, tmp_path):
    source = f"""
    import os, subprocess, sys, roundel.numpy as rd
    rd.init()
    daemon = ["env", "-i", "setsid", "sh", "-c", "sleep 100 >/dev/null 2>&1 & echo $!"]
    segments = {{word for word in open("/proc/self/maps").read().split() if "/dev/shm/" in word}}
    print(int(subprocess.check_output(daemon)), *segments)
    sys.stdin.read()
    rd.barrier()
    if "{end}" == "failure":
        os.kill(os.getpid(), 9)
    """
    with tempfile.TemporaryDirectory() as scratch:
        options = {"env": {"TMPDIR": scratch}, "stdin": -1}
        with started_script(2, source, *launch, **options) as job:
            told = [job.stdout.readline().partition(":")[2].split() for _ in range(2)]
            family = psutil.Process(job.pid).children(recursive=True)
            assert {int(words[0]) for words in told} <= {process.pid for process in family}
            job.kill() if end == "launcher killed" else job.communicate()
            assert_gone(family)
        assert not os.listdir(scratch)
    assert not [path for words in told for path in words[1:] if os.path.exists(path)]


def test_each_job_has_an_id_of_its_own():
    inner = f"echo $ROUNDEL_JOB; {sys.executable} -m roundel run -np 1 printenv ROUNDEL_JOB"
    command = [*ROUNDEL, "run", "-np", 2, "--no-mpi", "sh", "-c", inner]
    assert_succeeded(result := run_command(command, env={"ROUNDEL_JOB": "given"}))
    ids = re.findall(r"(?m):([0-9a-f]{8})$", result.stdout)
    assert len(ids) == 4 and len(set(ids)) == 3
    assert run_command([*ROUNDEL, "run", "-np", 1, "--job", "x", "true"]).returncode == 2


def test_a_terminal_is_told_the_id():
    screen, terminal = pty.openpty()
    source = "import os, time; print(os.environ['ROUNDEL_JOB']); time.sleep(100)"
    with started_script(1, source, "--no-mpi", stderr=terminal) as job:
        job_id = job.stdout.readline().split(":")[1].strip()
        assert select.select([screen], [], [], 50)[0]
        assert f"`roundel status {job_id}`".encode() in os.read(screen, 4096)
    os.close(screen)
    os.close(terminal)


@needs_hosts
@pytest.mark.parametrize(
    ("flags", "end"),
    [([], "sys.exit(1)"), ([], "os.kill(os.getppid(), 15)"), (["--min-np", 2], "sys.exit(1)")],
    ids=["fails", "preempted", "elastic"],
)
def test_the_dumps_of_all_hosts_arrive_in_one_folder(flags, end, tmp_path):
    source = f"""if True:
        import os, sys, roundel.numpy as rd
        rd.init()
        rd.dump_recorder()
        rd.barrier()
        {end}
    """
    # The other host does not get TMPDIR, and dumps into /tmp.
    flags = ["--no-mpi", "-np", 2, "-H", "node1,node2", "--elastic-timeout", 1, *flags]
    command = [*ROUNDEL, "run", *flags, sys.executable, "-c", source]
    result = run_on_hosts(2, command, env={"TMPDIR": str(tmp_path), "ROUNDEL_DUMP_DIR": ""})
    (folder,) = tmp_path.iterdir()
    for path in Path("/tmp", folder.name).iterdir():
        path.unlink()
    Path("/tmp", folder.name).rmdir()
    assert re.findall(r"recorder is in (\S+);", result.stderr) == [str(folder)], result.stderr
    assert {path.name.split(".")[-2] for path in folder.iterdir()} == {"rank-0", "rank-1"}
    assert run_command([*ROUNDEL, "report", folder]).returncode in (0, 1)


def test_a_requeued_job_keeps_the_earlier_output(tmp_path):
    for word in ("first", "second", "third"):
        flags = ["--no-mpi", "-np", 1, "--output-filename", tmp_path]
        assert_succeeded(run_command([*ROUNDEL, "run", *flags, "echo", word]))
    kept = {path.name: path.read_text() for path in tmp_path.glob("rank.0/stdout*")}
    assert kept == {"stdout.1": "first\n", "stdout.2": "second\n", "stdout": "third\n"}
