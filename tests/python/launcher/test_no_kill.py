"""With --no-kill, the ranks that are left go on, and give the job its status."""

import re

import pytest

from backends import needs_torch
from harness import assert_succeeded, run_script
from testbed import needs_hosts, run_script_on_hosts

GOES_ON = "; the other ranks go on (--no-kill)"
KILL = "os.kill(os.getpid(), signal.SIGKILL)"


def program(fault, then="print('done')", first_victim=2):
    return f"""
import os, signal, sys, time, numpy as np, roundel.numpy as rd
rd.init()
rank = rd.rank()
rd.barrier()
if rank >= {first_victim}:
    {fault}
try:
    while True:
        rd.allreduce(np.ones(4))
except rd.RoundelInternalError:
    {then}
"""


def launchers_lines(result):
    return re.findall(r"^roundel: (.*)", result.stderr, re.MULTILINE)


def test_the_survivors_outlive_the_grace_period():
    then = "time.sleep(3.5); print('done', 'OMPI_COMM_WORLD_RANK' in os.environ)"
    result = run_script(3, program(KILL, then), "--no-kill", "--grace-period", "0")
    assert_succeeded(result)
    assert result.stdout.count("done False") == 2
    (line,) = launchers_lines(result)
    assert re.fullmatch(rf"rank 2 .* was killed by signal 9 \(Killed\){re.escape(GOES_ON)}", line)


def test_two_ranks_that_die_together():
    result = run_script(3, program(KILL, "time.sleep(0.5)", first_victim=1), "--no-kill")
    assert_succeeded(result)
    assert len(launchers_lines(result)) == 2


@pytest.mark.parametrize(
    ("fault", "then", "status", "cause"),
    [
        (KILL, "sys.exit(3 * rank)", 3, "rank 1 .* exited with status 3"),
        (KILL, "raise", 1, "rank [01] .* exited with status 1"),
        (KILL, KILL, 137, "rank 2 .* was killed by signal 9"),
        ("sys.exit(4)", "pass", 4, "rank 2 .* exited with status 4"),
        (f"rd.shutdown(); time.sleep(3); {KILL}", "pass", 137, "rank 2 .* was killed"),
    ],
    ids=["survivor-fails", "uncaught", "all-die", "own-status", "unnoticed"],
)
def test_a_real_failure_keeps_its_status(fault, then, status, cause):
    result = run_script(3, program(fault, then), "--no-kill")
    assert result.returncode == status, result.stderr
    assert re.search(f"roundel: the job failed: {cause}", result.stderr), result.stderr


def test_a_rank_that_dies_before_init_fails_the_others():
    source = f"""
    import os, signal, roundel.numpy as rd
    if os.environ["RANK"] == "1":
        {KILL}
    rd.init()
    """
    result = run_script(2, source, "--no-kill", timeout=60)
    assert result.returncode != 0
    assert "was killed by signal 9" in result.stderr


def test_a_frozen_rank_is_killed_once_the_others_have_ended():
    source = program("os.kill(os.getpid(), signal.SIGSTOP)")
    result = run_script(3, source, "--no-kill", "--peer-timeout", "2", timeout=60)
    assert_succeeded(result)
    assert result.stdout.count("done") == 2
    (line,) = launchers_lines(result)
    assert re.fullmatch(rf"rank 2 .* froze{re.escape(GOES_ON)}", line)


@needs_torch("2.14", "shrink_group")
def test_the_survivors_shrink_their_group():
    source = f"""
    import os, signal, torch, torch.distributed as dist, roundel
    dist.init_process_group("gloo")
    dist.barrier()
    if dist.get_rank() == 2:
        {KILL}
    try:
        dist.all_reduce(torch.ones(1))
    except roundel.RoundelInternalError:
        dist.shrink_group([2], shrink_flags=dist.distributed_c10d.SHRINK_ABORT)
    dist.all_reduce(total := torch.tensor([dist.get_rank() + 1]))
    dist.all_reduce(total, group=dist.new_group())
    print("total", total.item(), "of", dist.get_world_size(), "on", dist.get_backend())
    dist.destroy_process_group()
    """
    result = run_script(3, source, "--no-kill", "--serve-torch-distributed")
    assert_succeeded(result)
    assert result.stdout.count("total 6 of 2 on gloo") == 2
    assert len(launchers_lines(result)) == 1


@pytest.mark.slow
@needs_hosts
def test_a_host_that_is_cut_off():
    source = program("os.system('ip link set eth0 down')", "time.sleep(7); print('done')")
    result = run_script_on_hosts([2, 2], source, "--no-kill", "--peer-timeout", "3")
    assert_succeeded(result)
    assert result.stdout.count("done") == 2
    (line,) = launchers_lines(result)
    assert line.startswith("node2 is lost: ") and line.endswith(GOES_ON)


@pytest.mark.parametrize("flags", [["--mpi"], ["--min-np", "1"]], ids=["mpi", "elastic"])
def test_flags_that_conflict(flags):
    result = run_script(1, "pass", "--no-kill", *flags)
    assert result.returncode == 2
    assert "--no-kill" in result.stderr
