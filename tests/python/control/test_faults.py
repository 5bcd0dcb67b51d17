"""Real ranks are killed and stopped at random moments inside each collective."""

import json
import os
import re
import sys

import pytest

from harness import (
    ROUNDEL,
    SUPPORT,
    assert_succeeded,
    each_launch,
    needs_mpi,
    run_command,
    run_script,
)
from testbed import needs_hosts, run_script_on_hosts


@pytest.mark.parametrize("fault", ["SIGKILL", "SIGSTOP"])
def test_every_survivor_names_the_lost_rank(fault, tmp_path):
    command = [sys.executable, SUPPORT / "kill_random_rank.py", fault]
    result = run_command(command, env={"ROUNDEL_DUMP_DIR": str(tmp_path)})
    assert_succeeded(result)
    trials = [json.loads(line) for line in result.stdout.splitlines()]
    assert len({trial["collective"] for trial in trials}) == 10
    for trial in trials:
        assert len(trial["errors"]) == 2, trial
        for error in trial["errors"]:
            assert error.startswith(f"rank {trial['victim']} ("), trial
            assert f"pid {trial['pid']})" in error, trial
            assert ("died" if fault == "SIGKILL" else "no heartbeat") in error, trial


SURVIVE = """
import os, signal, sys, numpy as np, roundel.numpy as rd
rd.init()
rd.barrier()
if rd.rank() == 1:
    {fault}
try:
    rd.allreduce(np.ones(3))
except rd.RoundelInternalError as error:
    print(error)
"""
IN_FINALLY = """try: {}['label']
    finally: rd.shutdown()"""


@each_launch
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("{}['label']", "failed: KeyError: 'label' (at <string>:5)"),
        ("os.kill(os.getpid(), 11)", "died: it was killed by signal 11"),
    ],
    ids=["exception", "signal"],
)
def test_the_others_learn_the_cause(launch, fault, words):
    assert words in run_script(2, SURVIVE.format(fault=fault), *launch).stdout


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (IN_FINALLY, "shut Roundel down while handling KeyError: 'label' (at <string>:5)"),
        ("sys.excepthook = print; {}['label']", "failed: KeyError: 'label'"),
        ("os._exit(3)", "died: it exited with status 3"),
    ],
    ids=["finally", "own-hook", "_exit"],
)
def test_however_the_rank_ends(fault, words):
    assert words in run_script(2, SURVIVE.format(fault=fault), "--no-mpi").stdout


@needs_hosts
def test_a_signal_is_known_on_other_hosts():
    source = SURVIVE.format(fault="os.kill(os.getpid(), 9)")
    result = run_script_on_hosts([1, 1], source, "--no-mpi")
    assert "rank 1 (node2, pid" in result.stdout, result
    assert "died: it was killed by signal 9" in result.stdout, result


@pytest.mark.parametrize("absent_rank", [0, 1])
def test_a_rank_that_exits_before_init_is_not_waited_for(absent_rank):
    source = f"""
    import os
    if os.environ["RANK"] != "{absent_rank}":
        import roundel.numpy as rd
        rd.init()
    """
    result = run_script(2, source, "--no-mpi", timeout=60)
    who = rf"rank {absent_rank} \(\S+, pid \d+\) exited with status 0"
    assert re.search(rf"ValueError: .*{who} while rank . waited for it in init", result.stderr)
    assert re.search(rf"the job failed: {who} while other ranks needed it", result.stderr)


@needs_mpi
def test_a_rank_that_exits_before_init_is_named_when_mpi_ends_the_job(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    source = f"""
    import os, roundel.numpy as rd
    rank = int(os.environ["RANK"])
    open("{tmp_path}/fifo", "rw"[rank]).close()  # Rank 0 must be running for MPI to notice.
    if rank == 0:
        rd.init()
    """
    result = run_script(2, source, timeout=60)
    who = r"rank 1 \(\S+, pid \d+\) exited with status 0"
    assert re.search(f"the job failed: {who} without calling init", result.stderr), result.stderr
    assert result.returncode == 1


def test_an_error_that_all_ranks_raise_is_blamed_on_no_rank(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    source = f"""
    import time, numpy as np, roundel.numpy as rd
    rd.init()
    try:
        rd.allreduce(np.full(1, [0, np.nan][rd.rank()]))
    finally:
        open("{tmp_path}/fifo", "rw"[rd.rank()]).close()  # Both have their error by now.
        time.sleep(0.3 * rd.rank())
    """
    result = run_script(2, source, "--no-mpi", "--check-finite", "raise", "--dump-dir", tmp_path)
    assert "the job failed: ranks 0-1 had this error:" in result.stderr, result.stderr
    assert "lost rank" not in result.stderr
    assert "ranks 0, 1 failed alike" in run_command([*ROUNDEL, "report", tmp_path]).stdout


def test_a_rank_that_is_busy_dumps_when_a_peer_dies(tmp_path):
    source = f"""
    import glob, os, time, roundel.numpy as rd
    rd.init()
    rd.barrier()
    if rd.rank() == 1:
        os.kill(os.getpid(), 9)
    while not glob.glob("{tmp_path}/*.json"):
        time.sleep(0.05)
    os._exit(0)
    """
    result = run_script(2, source, "--no-mpi", "--dump-dir", tmp_path)
    (dump,) = tmp_path.iterdir()
    assert re.match(r"rank 1 .* died", json.loads(dump.read_text())["failure"]["message"])
    assert result.returncode == 137


def test_the_summary_names_the_dump_of_a_program_that_handles_its_error(tmp_path):
    source = """
    import numpy as np, roundel.numpy as rd
    rd.init()
    try:
        rd.allreduce(np.full(1, np.nan))
    except rd.NonFiniteError:
        raise SystemExit(3)
    """
    result = run_script(2, source, "--no-mpi", "--check-finite", "raise", "--dump-dir", tmp_path)
    assert f"`roundel report {tmp_path}`" in result.stderr, result.stderr
    assert "is not finite" in run_command([*ROUNDEL, "report", tmp_path]).stdout
