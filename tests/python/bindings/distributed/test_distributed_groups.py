"""Splitting, shrinking, aborting and destroying groups."""

import datetime
import sys
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist

import roundel.torch as hvd
from backends import default_group, in_group, needs_c10d_backend
from harness import assert_succeeded, on_ranks, run_command
from roundel import RoundelInternalError


def sum_of_ranks(group=None):
    dist.all_reduce(total := torch.tensor([10 ** dist.get_rank()]), group=group)
    return total.item()


@needs_c10d_backend
@in_group(3)
def test_split_group():
    rank = dist.get_rank()
    group = dist.split_group(split_ranks=[[2, 0], [1]])
    assert sum_of_ranks(group) == (10 if rank == 1 else 101)
    assert dist.get_process_group_ranks(group) == ([1] if rank == 1 else [2, 0])
    if rank != 1:
        dist.all_gather(parts := [torch.zeros(1), torch.zeros(1)], torch.ones(1) * rank, group)
        assert parts == [2, 0]
        first = dist.split_group(group, [[0]])
        assert (
            sum_of_ranks(first) == 100 if rank == 2 else first == dist.GroupMember.NON_GROUP_MEMBER
        )
    assert sum_of_ranks() == 111


@needs_c10d_backend
@in_group(3)
def test_a_subgroup_shrinks_without_the_excluded_rank():
    group = dist.new_group()
    if dist.get_rank() != 1:
        assert sum_of_ranks(dist.shrink_group([1], group)) == 101
    assert sum_of_ranks() == 111


@needs_c10d_backend
def test_the_default_group_shrinks_after_each_lost_rank(tmp_path):
    source = f"""
import os, torch, torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

def main(first_rank):
    dist.init_process_group("roundel", "file://{tmp_path}/store", world_size=4, rank=first_rank)
    for victim, flags in ((0, dist.distributed_c10d.SHRINK_ABORT), (1, 0)):
        dist.new_group()
        dist.barrier()
        if dist.get_rank() == victim:
            os._exit(0)
        try:
            dist.all_reduce(torch.ones(1))
        except RuntimeError as error:
            assert f"rank {{victim}}" in str(error), error
            dist.shrink_group([victim], shrink_flags=flags)
    model = DistributedDataParallel(torch.nn.Linear(1, 1), process_group=dist.new_group())
    model(torch.tensor([float(first_rank)])).backward()
    place = f"{{dist.get_rank()}} of {{dist.get_world_size()}}"
    os.write(1, f"{{first_rank}} is {{place}} with {{model.module.weight.grad.item()}}\\n".encode())
    dist.destroy_process_group()

torch.multiprocessing.start_processes(main, nprocs=4, start_method="fork")
"""
    result = run_command([sys.executable, "-c", source])
    assert_succeeded(result)
    assert sorted(result.stdout.splitlines()) == ["1 is 0 of 2 with 2.0", "3 is 1 of 2 with 2.0"]


@pytest.mark.parametrize("is_async", [False, True])
@in_group(2)
def test_abort_from_another_thread_ends_a_wait_and_spares_other_groups(is_async):
    group = dist.new_group()
    if dist.get_rank() == 0:
        aborter = threading.Timer(0.1, group.abort)
        aborter.start()
        with pytest.raises(RuntimeError, match="destroyed"):
            work = dist.all_reduce(torch.ones(1), group=group, async_op=is_async)
            work.wait()
        aborter.join()
        with pytest.raises(RuntimeError, match="has been destroyed"):
            dist.barrier(group)
        dist.send(torch.zeros(1), 1)
    else:
        dist.irecv(torch.zeros(1), 0).get_future().wait()
        with pytest.raises(RoundelInternalError, match=r"rank 0\b.*destroyed"):
            for _ in range(2):  # The first may still match the aborted one.
                sum_of_ranks(group)
    assert sum_of_ranks() == 11


@in_group(2)
def test_abort_ends_a_blocking_call_on_the_default_group_beside_roundel_torch():
    if dist.get_rank() == 0:
        aborter = threading.Timer(0.1, dist.group.WORLD.abort)
        aborter.start()
        with pytest.raises(RuntimeError, match="destroyed"):
            sum_of_ranks()
        aborter.join()
        hvd.allreduce(torch.ones(1), name="aborted")
    else:
        handle = hvd.allreduce_async(torch.ones(1), name="aborted")
        while not hvd.poll(handle):
            time.sleep(0.001)
        hvd.synchronize(handle)
        assert sum_of_ranks() == 11


@on_ranks(2, transports=("shm",))
def test_a_group_ends_with_its_runtime_and_spares_the_next_ones_sets():
    with default_group():
        group = dist.new_group()
        hvd.barrier()
        hvd.shutdown()
        hvd.init()
        with pytest.raises(RuntimeError, match="has been destroyed"):
            sum_of_ranks(group)
        dist.destroy_process_group(group)
    with default_group():
        assert sum_of_ranks(dist.new_group()) == 11


def test_a_receive_from_any_rank_fails_when_all_others_have_left(tmp_path):
    source = f"""
import torch, torch.distributed as dist, roundel.torch.distributed

def main(rank):
    dist.init_process_group("roundel", "file://{tmp_path}/store", world_size=3, rank=rank)
    dist.barrier()
    try:
        dist.recv(torch.ones(1)) if rank == 0 else roundel.torch.shutdown()
    except RuntimeError as error:
        print(error, flush=True)

torch.multiprocessing.start_processes(main, nprocs=3, start_method="fork")
"""
    result = run_command([sys.executable, "-c", source])
    assert_succeeded(result)
    assert "other ranks have all exited" in result.stdout


@in_group(2)
def test_destroying_a_group_finishes_its_collectives():
    group = dist.new_group()
    dist.all_reduce(tensor := torch.ones(1), group=group, async_op=True)
    group.shutdown()
    assert tensor == 2


@in_group(2)
def test_destroying_the_default_group_finishes_every_groups_collectives():
    group = dist.new_group()
    time.sleep(0.1 * dist.get_rank())
    dist.all_reduce(tensor := torch.ones(1), group=group, async_op=True)
    dist.group.WORLD.shutdown()
    assert tensor == 2


@on_ranks(2, transports=("shm",))
def test_a_destroyed_groups_receive_takes_no_message_of_the_next_group():
    with default_group():
        if dist.get_rank() == 0:
            dist.irecv(torch.zeros(1), 1)
        dist.barrier()
    with default_group():
        message = torch.tensor([dist.get_rank()])
        dist.send(message, 0) if dist.get_rank() else dist.recv(message, 1)
        assert message == 1


@pytest.mark.skipif(torch.__version__ < "2.7", reason="it does not tell a destroyed group so")
@in_group(2, transports=("shm", "tcp"))
def test_destroyed_groups_leave_nothing_behind():
    def resources():
        process = psutil.Process()
        mappings = len(process.memory_maps(grouped=False))
        return torch.tensor([process.num_fds(), mappings, process.memory_info().rss >> 20])

    for turn in range(110):
        if turn == 10:
            before = resources()
        group = dist.new_group()
        dist.all_reduce(torch.ones(1 << 18), group=group)
        dist.destroy_process_group(group)
    assert (resources() - before).lt(torch.tensor([10, 50, 30])).all()


@in_group(1)
def test_options_that_roundel_cannot_honour_are_refused():
    with pytest.raises(ValueError, match="takes no pg_options"):
        dist.new_group(pg_options=dist.ProcessGroupGloo._Options())
    with pytest.raises(ValueError, match="one tensor from each rank, not 2"):
        dist.group.WORLD.allreduce([torch.ones(1), torch.ones(1)])


@in_group(3)
def test_a_monitored_barrier_names_the_missing_ranks_on_every_rank():
    rank, limit = dist.get_rank(), datetime.timedelta(seconds=1)
    dist.group.WORLD.monitored_barrier(30 * limit)
    if rank == 2:
        dist.irecv(torch.zeros(1), 0).get_future().wait()
    with pytest.raises(RoundelInternalError, match="Rank 2 failed to pass monitoredBarrier"):
        dist.group.WORLD.monitored_barrier(limit if rank == 0 else 30 * limit)
    if rank == 0:
        dist.send(torch.zeros(1), 2)
    dist.group.WORLD.monitored_barrier(30 * limit)
