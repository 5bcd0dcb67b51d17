"""Real ranks are killed and stopped at random moments inside each collective."""

import json
import sys

import pytest

from harness import HERE, assert_succeeded, each_launch, run_command, run_script
from testbed import needs_hosts, run_script_on_hosts


@pytest.mark.parametrize("fault", ["SIGKILL", "SIGSTOP"])
def test_every_survivor_names_the_victim(fault, tmp_path):
    command = [sys.executable, HERE / "strike.py", fault]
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
