"""Asynchronous work, futures, time limits and errors, through torch.distributed."""

import datetime
import gc
import os
import secrets
import time
import weakref

import pytest
import torch
import torch.distributed as dist

import roundel.torch as hvd
from backends import default_group, in_group
from harness import on_ranks
from roundel import RoundelInternalError

SHORT_TIMEOUT = datetime.timedelta(seconds=0.1)


def named_barrier():
    """A named allreduce, so that it can overtake the operations in flight."""
    hvd.allreduce(torch.zeros(1), name="meet")


def keep_busy_until(work):
    """Poll, since a rank that blocked instead could be reported as deadlocked."""
    while not work.is_completed():
        time.sleep(0.001)


@in_group(2)
def test_work_completes_without_a_wait():
    parts = [torch.zeros(1), torch.zeros(1)]
    if dist.get_rank() == 1:
        named_barrier()
    work = dist.all_gather(parts, torch.ones(1) + dist.get_rank(), async_op=True)
    if dist.get_rank() == 0:
        assert not work.is_completed()
        named_barrier()
    keep_busy_until(work)
    assert parts == work.result() == [1, 2]
    assert work.is_success() and work.wait() and work.wait()


@in_group(2)
def test_futures_chain_and_may_wait_within_a_callback():
    def reduce_again(future):
        return dist.all_reduce(future.value()[0] + 1, async_op=True).get_future().wait()[0]

    future = dist.all_reduce(torch.ones(2), async_op=True).get_future()
    assert future.then(reduce_again).wait().tolist() == [6, 6]


@in_group(2)
def test_a_callback_may_wait_for_a_later_future():
    if dist.get_rank() == 0:
        first, second = (dist.irecv(torch.zeros(1), 1).get_future() for _ in range(2))
        chained = first.then(lambda _: second.wait())
    dist.barrier()
    if dist.get_rank() == 0:
        assert chained.wait() == [2]
    else:
        for value in (1.0, 2.0):
            dist.send(torch.tensor([value]), 0)


@in_group(1)
def test_a_future_does_not_keep_its_callers_variables():
    def step():
        activations = torch.ones(1)
        dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()
        return weakref.ref(activations)

    gc.disable()
    try:
        assert step()() is None
    finally:
        gc.enable()


@in_group(2)
def test_a_late_future_does_not_block_another():
    rank, message = dist.get_rank(), torch.zeros(1)
    late = dist.irecv(message, 1).get_future() if rank == 0 else None
    assert dist.all_reduce(torch.ones(1), async_op=True).get_future().wait() == [2]
    if rank == 0:
        assert not late.done()
    named_barrier()
    if rank == 0:
        assert late.wait() == [5]
    else:
        dist.send(message + 5, 0)


@in_group(2)
def test_dropped_work_completes_by_the_next_barrier_and_releases_its_tensors():
    dist.all_gather(parts := [torch.zeros(1), torch.zeros(1)], torch.ones(1), async_op=True)
    dist.barrier()
    assert parts == [1, 1]
    dist.all_reduce(tensor := torch.ones(3), async_op=True)
    reference = weakref.ref(tensor)
    del tensor
    for _ in range(70):
        dist.all_reduce(torch.ones(1), async_op=True)
        dist.all_reduce(torch.ones(1))
    assert reference() is None


@in_group(2)
def test_a_wait_with_a_timeout_can_be_repeated():
    tensor = torch.ones(1)
    if dist.get_rank() == 1:
        keep_busy_until(dist.irecv(torch.zeros(1), 0))
    work = dist.all_reduce(tensor, async_op=True)
    if dist.get_rank() == 0:
        with pytest.raises(RoundelInternalError, match=r"allreduce timed out after 0\.1 s"):
            work.wait(SHORT_TIMEOUT)
        dist.send(torch.zeros(1), 1)
    assert work.wait() and tensor == 2


@in_group(2)
def test_the_timeout_of_a_group():
    group = dist.new_group()
    group.set_timeout(SHORT_TIMEOUT)
    if dist.get_rank() == 0:
        with pytest.raises(RoundelInternalError, match=r"broadcast timed out after 0\.1 s"):
            dist.broadcast(torch.ones(1), 1, group)
        with pytest.raises(RuntimeError, match=r"receive from rank 1 timed out after 0\.1 s"):
            dist.irecv(torch.ones(1), 1, group).get_future().wait()
        dist.barrier()
    else:
        keep_busy_until(dist.barrier(async_op=True))
        dist.broadcast(torch.ones(1), 1, group, async_op=True).wait(600 * SHORT_TIMEOUT)
        dist.isend(torch.ones(1), 0, group).wait(600 * SHORT_TIMEOUT)


@pytest.mark.parametrize("form", ["blocking", "wait", "future"])
@in_group(2, transports=("shm", "tcp"))
def test_a_call_that_timed_out_never_writes_its_tensor(form):
    group, tensor = dist.new_group(), torch.ones(4096)
    if dist.get_rank() == 0:
        group.set_timeout(SHORT_TIMEOUT)
        with pytest.raises(RuntimeError, match="timed out after"):
            work = dist.all_reduce(tensor, group=group, async_op=form != "blocking")
            work.wait() if form == "wait" else work.get_future().wait()
        tensor.fill_(7)
        dist.barrier()
    else:
        keep_busy_until(dist.barrier(async_op=True))
        dist.all_reduce(tensor, group=group)
    dist.barrier()
    assert tensor.unique().tolist() == [2 if dist.get_rank() else 7]


@in_group(2)
def test_a_finished_works_future_is_complete():
    for is_future_first in (False, True):
        work = dist.all_reduce(torch.ones(1), async_op=True)
        if is_future_first:
            work.get_future()
        work.wait()
        assert work.get_future().value() == [2]


@on_ranks(1, transports=("shm",))
def test_the_timeout_limits_the_wait_for_a_rank_that_never_starts():
    hvd.shutdown()
    os.environ.update(ROUNDEL_RANK="0", ROUNDEL_SIZE="2", ROUNDEL_RENDEZVOUS=secrets.token_hex())
    os.environ.update(ROUNDEL_SECRET=secrets.token_hex(16))
    with pytest.raises(ValueError, match=r"rank 1 .*within"):
        dist.init_process_group("roundel", None, SHORT_TIMEOUT, 2, 0, dist.HashStore())
    dist.distributed_c10d._world.group_count = 0  # PyTorch has counted the group that failed.


@in_group(2)
def test_a_mismatch_names_both_ranks_and_the_group_stays_usable():
    rank = dist.get_rank()
    shapes = r"shape is \[2\] on rank 0, but \[3\] on rank 1"
    with pytest.raises(RoundelInternalError, match=shapes):
        dist.all_reduce(torch.ones(2 + rank))
    with pytest.raises(RuntimeError, match=shapes):
        dist.all_reduce(torch.ones(2 + rank), async_op=True).get_future().wait()
    with pytest.raises(RoundelInternalError, match=r"allreduce on rank 0, but broadcast on rank 1"):
        dist.broadcast(torch.ones(1), 0) if rank else dist.all_reduce(torch.ones(1))
    with pytest.raises(RoundelInternalError, match=r"\[any, 2\] on rank 0, but \[any, 3\]"):
        dist.all_gather_into_tensor(torch.ones(2 * (2 + rank)), torch.ones(2 + rank))
    with pytest.raises(RoundelInternalError, match=f"rank {1 - rank} gave {3 - rank} elements"):
        dist.all_gather([torch.ones(2 + rank) for _ in range(2)], torch.ones(2 + rank))
    with pytest.raises(ValueError, match="cannot hold one of shape"):
        dist.all_gather_into_tensor(torch.ones(3), torch.ones(2))
    with pytest.raises(ValueError, match="needs integers or bools"):
        dist.all_reduce(torch.ones(1), dist.ReduceOp.BOR)
    dist.all_reduce(tensor := torch.ones(1))
    assert tensor == 2


@in_group(2)
def test_a_mismatch_in_backward_is_raised_by_backward():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    loss = model(torch.ones(2)).sum()
    with pytest.raises(RoundelInternalError, match=r"\[3\] on rank 0, but \[1\] on rank 1"):
        dist.all_reduce(torch.ones(1)) if dist.get_rank() else loss.backward()


@on_ranks(2, transports=("shm",), settings={"GLOO_SOCKET_IFNAME": "lo"})
def test_beside_roundel_torch_and_beside_gloo():
    for default, other in (("roundel", "gloo"), ("gloo", "roundel")):
        with default_group(default):
            work = dist.all_reduce(tensor := torch.ones(1), async_op=True)
            assert hvd.allreduce(torch.ones(1), op=hvd.Sum) == 2
            work.wait()
            dist.all_reduce(tensor, group=dist.new_group(backend=other))
            assert tensor == 4
    assert hvd.is_initialized()


@on_ranks(2, transports=("shm",))
def test_ranks_must_be_those_of_a_running_roundel():
    with pytest.raises(ValueError, match=r"rank 0 of 1 for torch.distributed, but rank \d of 2"):
        dist.init_process_group("roundel", store=dist.HashStore(), rank=0, world_size=1)
    dist.distributed_c10d._world.group_count = 0  # PyTorch has counted the group that failed.
