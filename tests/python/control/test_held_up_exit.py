"""A job that has failed ends, whatever else its processes are waiting for."""

import pytest

from harness import needs_mpi, run_script


@pytest.mark.parametrize("kind", ["threading.Thread", "multiprocessing.Process"])
def test_a_logger_that_is_no_daemon_does_not_keep_a_failed_job_alive(kind):
    source = f"""
    import multiprocessing, threading, time, roundel.numpy as rd
    rd.init()
    {kind}(target=time.sleep, args=[1000], name="logger").start()
    rd.barrier()
    raise KeyError("label")
    """
    result = run_script(2, source, "--no-mpi", "--grace-period", "1", timeout=60)
    assert result.returncode == 1
    assert "without waiting for logger" in result.stderr
    assert "roundel:     KeyError: 'label'" in result.stderr


@needs_mpi
def test_a_rank_that_waits_in_mpi_init_is_not_given_the_grace_period():
    source = """
    import os, roundel.numpy as rd
    assert os.environ["RANK"] == "0"
    rd.init()
    """
    result = run_script(2, source, "--grace-period", "1000", timeout=60)
    assert result.returncode == 1
    assert "the job failed: rank 1" in result.stderr
