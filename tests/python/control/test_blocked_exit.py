"""A job that has failed exits, whatever else its processes are waiting for."""

import pytest

from harness import needs_mpi, run_script


@pytest.mark.parametrize("kind", ["threading.Thread", "multiprocessing.Process"])
def test_a_non_daemon_logger_does_not_keep_a_failed_job_alive(kind):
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


@needs_mpi
def test_a_rank_that_never_calls_init_ends_the_job():
    source = """
    import os, time, roundel.numpy as rd
    rd.init() if os.environ["OMPI_COMM_WORLD_RANK"] == "0" else time.sleep(100)
    """
    done = run_script(2, source, "--start-timeout", "1", timeout=60)
    assert done.returncode != 0 and "not all ranks called init" in done.stderr
