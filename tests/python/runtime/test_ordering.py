"""Handles, names, threads and ranks that submit in different orders."""

import gc
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import roundel.numpy as rd
from answers import all_inputs, assert_equal, reduction
from harness import on_ranks


@on_ranks(2, 5)
def test_each_rank_has_its_own_order():
    inputs = [all_inputs(1 + i**3 % 5000, ["float32", "int64"][i % 2], seed=i) for i in range(60)]
    random = np.random.default_rng(rd.rank())
    for _ in range(3):
        handles = {
            i: rd.allreduce_async(inputs[i][rd.rank()], name=f"t{i}", op=rd.Sum)
            for i in random.permutation(60)
        }
        for i in random.permutation(60):
            assert_equal(rd.synchronize(handles[i]), reduction(inputs[i], rd.Sum))


@on_ranks(1, 3)
def test_threads_submit_at_once():
    def work(thread):
        for step in range(30):
            own = np.full(1 + step * thread * 100, step + thread)
            name = f"thread {thread}"
            if step % 2:
                result = rd.allreduce(own, name=name, op=rd.Sum)
            else:
                result = rd.synchronize(rd.allreduce_async(own, name=name, op=rd.Sum))
            assert_equal(result, own * rd.size())

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))


@on_ranks(2)
def test_handles():
    handle = rd.allreduce_async(1.0)
    assert handle > 0
    while not rd.poll(handle):
        time.sleep(0.001)
    assert rd.synchronize(handle) == 1
    assert rd.synchronize(handle) is None
    with pytest.raises(ValueError, match=f"handle {handle}"):
        rd.poll(handle)


@on_ranks(1, 2)
def test_a_name_is_taken_until_the_program_has_waited():
    first = rd.allreduce_async(1.0, name="once")
    time.sleep(0.1)
    with pytest.raises(ValueError, match="'once' is already in flight"):
        rd.allreduce_async(1.0, name="once")
    rd.synchronize(first)
    rd.allreduce_async(2.0, name="once")
    rd.allreduce(0.0)
    rd.barrier()
    assert rd.allreduce(3.0, name="once") == 3


@on_ranks(3)
def test_a_barrier_overtakes_an_unmatched_operation():
    pair = rd.add_process_set([0, 1])
    early = rd.allreduce_async(1.0, name="late") if rd.rank() == 0 else None
    rd.barrier()
    assert not (early and rd.poll(early))
    # Rank 0 waits in the pair's barrier until rank 2 has sent to rank 1.
    if rd.rank() == 1:
        rd.receive(np.zeros(1), 2)
    rd.barrier(pair) if pair.included() else rd.send(np.ones(1), 1)
    assert rd.synchronize(early or rd.allreduce_async(1.0, name="late")) == 1


@on_ranks(2)
def test_forgotten_handles_do_no_harm():
    arrays = [np.ones(100_000) for _ in range(10)]
    references = [weakref.ref(array) for array in arrays]
    rd.allreduce_async_(arrays.pop(), name=f"only on rank {rd.rank()}")
    while arrays:
        rd.allreduce_async_(arrays.pop())
    rd.shutdown()
    gc.collect()
    assert not any(reference() is not None for reference in references)


@on_ranks(2)
def test_a_wait_lets_other_threads_run():
    def release_rank_1():
        time.sleep(0.05)
        rd.send(np.ones(1), 1)

    for wait in (rd.barrier, rd.join, lambda: rd.synchronize(rd.allreduce_async(1.0))):
        if rd.rank() == 0:
            threading.Thread(target=release_rank_1).start()
        else:
            rd.receive(np.zeros(1), 0)
        wait()


@on_ranks(2)
def test_ctrl_c_ends_a_wait_but_not_the_operation():
    if rd.rank() == 1:
        rd.barrier()
        rd.allreduce(3.0, name="late")
        return
    handle = rd.allreduce_async(1.0, name="late")
    for wait in (lambda: rd.synchronize(handle), lambda: rd.allreduce(1.0, name="never")):
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
            wait()
    rd.barrier()
    assert rd.synchronize(handle) == 2


@on_ranks(2)
def test_shutdown_ends_another_threads_wait():
    if rd.rank() == 0:
        threading.Timer(0.05, rd.shutdown).start()
    with pytest.raises((rd.RoundelInternalError, ValueError), match=r"shut|initialized"):
        rd.allreduce(1.0, name=f"only on rank {rd.rank()}")
    for thread in threading.enumerate():
        if isinstance(thread, threading.Timer):
            thread.join()


@on_ranks(2)
def test_a_signal_handler_may_shut_down_during_a_wait():
    previous = signal.signal(signal.SIGUSR1, lambda *_: rd.shutdown())
    name = f"only on rank {rd.rank()}"
    if rd.rank() == 0:
        threading.Timer(0.05, signal.raise_signal, [signal.SIGUSR1]).start()
    with pytest.raises((rd.RoundelInternalError, ValueError), match=r"shut|initialized"):
        rd.allreduce(1.0, name=name)
    signal.signal(signal.SIGUSR1, previous)
