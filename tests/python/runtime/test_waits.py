"""Deadlocks, slow ranks and requests to stop, as a Python program sees them."""

import re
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


@pytest.mark.parametrize(
    "wait", ["rd.synchronize(handle)", "while not rd.poll(handle): sleep(0.01)"]
)
def test_a_deadlock_is_an_error_beside_a_logging_thread(wait):
    source = f"""
    import logging.handlers, queue, numpy as np, roundel.numpy as rd
    from time import sleep
    logging.handlers.QueueListener(queue.Queue()).start()
    rd.init()
    handle = rd.allreduce_async(np.ones(2), name=["loss", "val_loss"][rd.rank()])
    {wait}
    rd.synchronize(handle)
    """
    result = run_script(2, source, "--no-mpi", "--deadlock-timeout", "0.2", timeout=90)
    assert "RoundelInternalError: deadlock" in result.stderr, result.stderr
    assert "waiting for allreduce 'val_loss' at <string>:6" in result.stderr


def test_a_rank_that_works_between_its_polls_is_not_waiting():
    def body():
        first, second = ["a", "b"][:: 1 if rd.rank() == 0 else -1]
        handle = rd.allreduce_async(np.ones(2), name=first)
        for _ in range(100 if rd.rank() == 0 else 0):
            rd.poll(handle)
            start = time.thread_time()
            while time.thread_time() < start + 0.01:
                pass
        if rd.rank() == 1:
            rd.synchronize(handle)
        rd.allreduce(np.ones(2), name=second)
        rd.synchronize(handle)

    assert "deadlock" not in run_on_ranks(2, body, settings=QUICK)


@pytest.mark.parametrize("call", ["time.sleep(100)", "ctypes.PyDLL(None).sleep(100)"])
def test_the_warning_and_the_error_show_the_slow_ranks_stack(call):
    source = f"""
    import ctypes, time, roundel.numpy as rd
    def validate():
        {call}
    rd.init()
    if rd.rank() == 1:
        validate()
    rd.barrier()
    """
    limits = {"ROUNDEL_STALL_WARNING": "0.5", "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS": "4"}
    result = run_script(2, source, "--no-mpi", "--grace-period", "1", env=limits, timeout=60)
    text = result.stderr.replace("[0]<stderr>:", "")
    stack = (
        r" for rank 1 \(.*\)\n  rank 1 \(.*\) is here:\n"
        r'    File "<string>", line 6 in <module>\n    File "<string>", line 3 in validate\n'
    )
    assert re.search("warning: .*" + stack, text), text
    assert re.search("ROUNDEL_STALL_TIMEOUT has passed: .*" + stack, text), text


def test_a_signal_handler_within_a_wait_does_not_block_the_peers(tmp_path):
    source = f"""
    import os, signal, time, numpy as np, roundel.numpy as rd
    rd.init()
    def save_slowly(*_):
        open("{tmp_path}/saving", "w").close()
        while not os.path.exists("{tmp_path}/reduced"):
            time.sleep(0.01)
    if rd.rank() == 0:
        signal.signal(signal.SIGALRM, save_slowly)
        handle = rd.allreduce_async(np.ones(1 << 20))
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        rd.synchronize(handle)
        raise SystemExit
    while rd.rank() == 1 and not os.path.exists("{tmp_path}/saving"):
        time.sleep(0.01)
    rd.allreduce(np.ones(1 << 20))
    open("{tmp_path}/reduced", "w").close()
    """
    assert_succeeded(run_script(2, source, "--no-mpi", timeout=60))


def test_another_running_thread_turns_the_deadlock_error_into_a_warning():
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
def test_should_stop_turns_true_at_the_same_step_on_all_ranks(name):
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


def test_should_stop_survives_handlers_that_are_set_later():
    source = """
    import faulthandler, signal, roundel.numpy as rd
    rd.init()
    heard = []
    rd.should_stop()
    signal.signal(signal.SIGTERM, lambda *_: heard.append("SIGTERM"))
    faulthandler.register(signal.SIGUSR1, chain=True)  # It calls the previous handler.
    assert not rd.should_stop()
    signal.raise_signal(signal.SIGTERM)
    assert rd.should_stop() and heard == ["SIGTERM"]
    signal.raise_signal(signal.SIGUSR1)
    """
    result = run_script(1, source, "--no-mpi", timeout=60)
    assert_succeeded(result)
    assert result.stderr.count("most recent call first") == 1, result.stderr
