"""`roundel run`: what the ranks are given, and what comes back from them."""

import json
import os
import pty
import re
import select
import shutil
import subprocess
import sys

import pytest

from harness import (
    ROUNDEL,
    assert_succeeded,
    each_launch,
    needs_mpi,
    run_command,
    run_script,
    started_script,
)
from roundel_launcher.agent.cgroups import usable_cores
from roundel_launcher.common.environment import THREAD_VARIABLES

SUM_OF_RANKS = """
import numpy as np, roundel.numpy as rd
rd.init()
print(rd.rank(), rd.size(), rd.allreduce(np.array(rd.rank()), op=rd.Sum), rd.mpi_enabled())
"""


@each_launch
def test_more_ranks_than_cores(launch):
    core = min(os.sched_getaffinity(0))
    result = run_script(
        3, SUM_OF_RANKS, *launch, preexec_fn=lambda: os.sched_setaffinity(0, [core])
    )
    assert_succeeded(result)
    expected = [f"[{rank}]<stdout>:{rank} 3 3 {not launch}" for rank in range(3)]
    assert sorted(result.stdout.splitlines()) == expected
    assert result.stderr == ""


def test_without_mpirun_on_the_path():
    result = run_script(2, SUM_OF_RANKS, env={"PATH": ""})
    assert "[1]<stdout>:1 2 1 False" in result.stdout


@needs_mpi
def test_mpirun_without_ssh(tmp_path):
    (tmp_path / "mpirun").symlink_to(shutil.which("mpirun"))
    result = run_script(2, SUM_OF_RANKS, env={"PATH": str(tmp_path)})
    assert "[1]<stdout>:1 2 1 True" in result.stdout, result.stderr


@needs_mpi
@pytest.mark.skipif(not shutil.which("ssh"), reason="plain mpirun wants ssh, even on one host")
def test_plain_mpirun():
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", 2]
    result = run_command(
        [*mpirun, sys.executable, "-c", SUM_OF_RANKS], env={"PYTHONUNBUFFERED": ""}
    )
    assert_succeeded(result)
    assert sorted(result.stdout.splitlines()) == ["0 2 1 True", "1 2 1 True"]


@each_launch
def test_arguments_arrive_unchanged(launch):
    words = ["a b", ":", "", "'", '"q"', "$HOME", "*", "+x", "a\nb", "\\", "é", "--", "-np", "7"]
    words += ["--mca", "a", "b", "--help"]
    program = [sys.executable, "-c", "import json, sys; print(json.dumps(sys.argv[1:]))"]
    result = run_command([*ROUNDEL, "run", "-np", 1, *launch, *program, *words])
    assert json.loads(result.stdout.removeprefix("[0]<stdout>:")) == words


@each_launch
def test_only_rank_0_reads_input(launch, tmp_path):
    (tmp_path / "input").write_text("x" * 200_000)
    with (tmp_path / "input").open() as source:
        result = run_script(2, "import sys; print(len(sys.stdin.read()))", *launch, stdin=source)
    assert sorted(result.stdout.splitlines()) == ["[0]<stdout>:200000", "[1]<stdout>:0"]


@each_launch
def test_lines_stay_whole(launch):
    source = """
    import sys, roundel.numpy as rd
    rd.init()
    for stream in (sys.stdout, sys.stderr):
        for _ in range(20):
            for _ in range(5):
                print(rd.rank(), end="", file=stream)
                rd.barrier()
            print(file=stream)
    print(str(rd.rank()) * 200_000)
    print("\\rone\\rtwo", end="")
    """
    result = run_script(2, source, *launch)
    assert_succeeded(result)
    for rank in "01":
        out = re.findall(rf"(?m)^\[{rank}\]<stdout>:(.*)$", result.stdout)
        assert out == [rank * 5] * 20 + [rank * 200_000, "one", "two"]
        assert re.findall(rf"(?m)^\[{rank}\]<stderr>:(.*)$", result.stderr) == [rank * 5] * 20
    assert len(result.stdout.splitlines()) == 46


@each_launch
def test_a_line_appears_while_the_rank_runs(launch):
    source = "print('question'); print(input())"
    with started_script(1, source, *launch, stdin=subprocess.PIPE) as job:
        assert job.stdout.readline() == "[0]<stdout>:question\n"
        assert job.communicate("answer\n")[0] == "[0]<stdout>:answer\n"


@each_launch
def test_a_terminal_shows_a_prompt_and_takes_the_answer(launch):
    keyboard, terminal = pty.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)

    def expect(text):
        seen = b""
        while text not in seen:
            assert select.select([keyboard], [], [], 30)[0], seen
            seen += os.read(keyboard, 4096)

    with started_script(1, "print(input('Name? ').upper())", *launch, **streams) as job:
        expect(b"[0]<stdout>:Name? ")
        os.write(keyboard, b"ada\n")
        expect(b"ADA")
        assert job.wait() == 0
    os.close(terminal)
    os.close(keyboard)


@each_launch
def test_thread_counts_follow_the_cpuset(launch, monkeypatch):
    for name in THREAD_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    source = "import os; print(os.environ['OMP_NUM_THREADS'], len(os.sched_getaffinity(0)))"
    allowed = sorted(os.sched_getaffinity(0))
    whole = run_script(1, source, *launch)
    assert whole.stdout == f"[0]<stdout>:{usable_cores()} {len(allowed)}\n"
    pinned = run_script(
        1, source, *launch, preexec_fn=lambda: os.sched_setaffinity(0, allowed[-1:])
    )
    assert pinned.stdout == "[0]<stdout>:1 1\n"


def test_the_users_thread_count_wins(monkeypatch):
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    source = "import os; print(os.getenv('OMP_NUM_THREADS'), os.getenv('MKL_NUM_THREADS'))"
    result = run_script(1, source, "--no-mpi", env={"OMP_NUM_THREADS": "7"})
    assert result.stdout == "[0]<stdout>:7 None\n"


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "450000 100000"}, 4),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "800000 100000"}, 3),
        ("0::/not/visible", {"cpu.max": "200000 100000"}, 2),
        ("3:cpu,cpuacct:/a", {"cpu/a/cpu.cfs_quota_us": "-1", "cpu/a/cpu.cfs_period_us": "10"}, 64),
        ("3:cpu,cpuacct:/a", {"cpu/a/cpu.cfs_quota_us": "60", "cpu/a/cpu.cfs_period_us": "10"}, 6),
        ("4:cpuset:/\n3:cpu:/a", {"cpu/cpu.cfs_quota_us": "50", "cpu/cpu.cfs_period_us": "10"}, 5),
        ("", {}, 64),
    ],
)
def test_cgroup_quotas(membership, files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (tree | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text and text + "\n")
    assert usable_cores(tmp_path) == cores


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["-np", "0", "true"], 2, "-np is 0"),
        (["-np", "2"], 2, "no program to run"),
        (["true"], 2, "-np"),
        (["-np", "2", "no-such-program"], 127, "'no-such-program'"),
        (["-np", "2", "--fusion-bytes", "lots", "true"], 2, "ROUNDEL_FUSION_BYTES is 'lots'"),
    ],
)
def test_bad_command_lines(arguments, status, message):
    result = run_command([*ROUNDEL, "run", *arguments])
    assert result.returncode == status
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_a_flag_sets_its_variable():
    program = [shutil.which("printenv"), "ROUNDEL_FUSION_BYTES"]
    command = [*ROUNDEL, "run", "-np", 1, "--fusion-bytes", "8M", "--", *program]
    assert run_command(command, env={"ROUNDEL_FUSION_BYTES": "1M"}).stdout == "[0]<stdout>:8M\n"


def test_info():
    result = run_command([*ROUNDEL, "info"], env={"ROUNDEL_SECRET": "hush"})
    assert_succeeded(result)
    for part in ("Roundel 0.", "CPU target", "shm", "mpi", "cuda", "ROUNDEL_LOG_LEVEL"):
        assert part in result.stdout
    assert "hush" not in result.stdout


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_info_into_a_closed_pipe(unbuffered):
    reader, writer = os.pipe()
    os.close(reader)
    result = run_command([*ROUNDEL, "info"], env={"PYTHONUNBUFFERED": unbuffered}, stdout=writer)
    os.close(writer)
    assert result.stderr == ""
