"""Deadlocks, slow ranks and requests to stop, as a Python program meets them."""

import threading
import time

import numpy as np
import pytest

import roundel.numpy as rd
from harness import assert_succeeded, on_ranks, run_on_ranks, run_script
from testbed import needs_hosts, run_script_on_hosts

QUICK = {"ROUNDEL_DEADLOCK_TIMEOUT": "0.2"}


@on_ranks(3, transports=("shm", "mpi", "tcp"), settings=QUICK)
def test_a_deadlock_gives_each_ranks_file_and_line():
    with pytest.raises(rd.RoundelInternalError, match="deadlock") as caught:
        rd.allreduce(np.ones(2), name="loss") if rd.rank() == 1 else rd.barrier()
    place = f" at {caught.tb.tb_frame.f_code.co_filename}:{caught.tb.tb_lineno}"
    odd, others = str(caught.value).splitlines()[1:3]
    assert odd.startswith("  rank 1 (") and "allreduce 'loss'" in odd and odd.endswith(place)
    assert others.startswith("  ranks 0, 2: ") and "barrier" in others and others.endswith(place)


@needs_hosts
def test_a_deadlock_across_hosts_ends_the_job_beside_a_queues_feeder():
    source = """
    import multiprocessing, numpy as np, roundel.numpy as rd
    queue = multiprocessing.Queue()
    queue.put(1)
    rd.init()
    rd.allreduce(np.ones(2), name=f"name{rd.rank()}")
    """
    result = run_script_on_hosts([1, 1], source, "--deadlock-timeout", "0.2")
    assert result.returncode != 0
    assert "): waiting for allreduce 'name1' at <string>:5" in result.stderr, result.stderr


def test_another_thread_makes_it_a_warning():
    def body():
        names = ["a", "b"][:: 1 if rd.rank() == 0 else -1]
        late = threading.Timer(1.5, rd.allreduce, [np.ones(2)], {"name": names[1], "op": rd.Sum})
        late.start()
        assert rd.allreduce(np.ones(2), name=names[0], op=rd.Sum).tolist() == [2, 2]
        late.join()
        rd.barrier()

    output = run_on_ranks(2, body, settings=QUICK)
    assert output.count("probable deadlock") == 1, output


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_slow_rank_gets_one_warning_and_no_error(transport):
    def body():
        rd.barrier()
        if rd.rank() == 0:
            time.sleep(2)
        assert rd.allreduce(np.ones(2), name="fc.bias", op=rd.Sum).tolist() == [3, 3]
        rd.barrier()

    settings = QUICK | {"ROUNDEL_STALL_WARNING": "0.4", "ROUNDEL_TRANSPORT": transport}
    (warning,) = [
        line for line in run_on_ranks(3, body, settings=settings).splitlines() if "warning" in line
    ]
    assert "allreduce 'fc.bias' has waited" in warning and " for rank 0 (" in warning


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1"])
def test_should_stop_turns_true_at_one_step(name):
    source = f"""
    import multiprocessing, os, signal, time, roundel.numpy as rd
    heard = []
    signal.signal(signal.SIGUSR1, lambda *_: heard.append("SIGUSR1"))
    rd.init()
    step = 0
    while not rd.should_stop():
        step += 1
        if step == 7 and rd.rank() == 1:
            os.kill(os.getpid(), signal.{name})
    assert step == 7
    assert heard == (["SIGUSR1"] if rd.rank() == 1 and "{name}" == "SIGUSR1" else [])
    worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=[20])
    worker.start(), worker.terminate(), worker.join()
    assert worker.exitcode == -signal.SIGTERM
    """
    assert_succeeded(run_script(3, source, "--no-mpi"))


def test_should_stop_outlasts_handlers_that_are_set_later():
    source = """
    import faulthandler, signal, roundel.numpy as rd
    rd.init()
    heard = []
    rd.should_stop()
    signal.signal(signal.SIGTERM, lambda *_: heard.append("SIGTERM"))
    faulthandler.register(signal.SIGUSR1, chain=True)  # It passes the signal back.
    assert not rd.should_stop()
    signal.raise_signal(signal.SIGTERM)
    assert rd.should_stop() and heard == ["SIGTERM"]
    signal.raise_signal(signal.SIGUSR1)
    """
    result = run_script(1, source, "--no-mpi", timeout=60)
    assert_succeeded(result)
    assert result.stderr.count("most recent call first") == 1, result.stderr
