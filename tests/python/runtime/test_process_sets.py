"""Collectives among some of the ranks."""

import numpy as np
import pytest

import roundel.numpy as rd
from answers import assert_close, assert_equal, data, reduction
from harness import on_ranks


@on_ranks(5)
def test_collectives_in_disjoint_sets():
    sets = [rd.add_process_set([4, 0, 2]), rd.add_process_set(rd.ProcessSet([1, 3]))]
    own, other = sets[rd.rank() % 2], sets[1 - rd.rank() % 2]
    assert (own.included(), other.included(), own.rank()) == (True, False, rd.rank() // 2)
    assert (sets[0].ranks, sets[0].size()) == ([0, 2, 4], 3)
    inputs = [data(rank, (6, 2)) for rank in own.ranks]
    x, root, index = inputs[own.rank()], own.ranks[-1], own.rank()
    assert_close(rd.allreduce(x, name="same", process_set=own), reduction(inputs))
    assert_equal(rd.allgather(x, process_set=own), np.concatenate(inputs))
    assert_equal(rd.broadcast(x, root, process_set=own), inputs[-1])
    shares = [np.split(array, own.size())[index] for array in inputs]
    assert_equal(rd.alltoall(x, process_set=own), np.concatenate(shares))
    assert_equal(rd.scatter(x, root, process_set=own), shares[-1])
    assert_close(rd.reducescatter(x, process_set=own), reduction(shares))
    assert (rd.reduce(x, root, process_set=own) is None) == (rd.rank() != root)


@on_ranks(3)
def test_overlapping_sets_do_not_deadlock():
    sets = [rd.add_process_set(ranks) for ranks in ([0, 1], [1, 2], [0, 2])]
    own = [
        sets[rd.rank()],
        sets[rd.rank() - 1],
    ]  # They wait for each other in a circle.
    for count in [1, 1000, 300_000] * 3:
        x = np.full(count, rd.rank())
        handles = [rd.allreduce_async(x, op=rd.Sum, process_set=s) for s in own]
        for handle, process_set in zip(handles, own, strict=True):
            assert (rd.synchronize(handle) == sum(process_set.ranks)).all()


@on_ranks(3)
def test_sets_come_and_go_while_an_operation_is_in_flight():
    handle = rd.allreduce_async(np.ones(2), name="slow") if rd.rank() == 0 else None
    for turn in range(20):
        pair = rd.add_process_set([turn % 3, (turn + 1) % 3])
        if pair.included():
            assert rd.allgather(rd.rank(), process_set=pair).tolist() == pair.ranks
        assert rd.remove_process_set(pair)
        assert (pair.process_set_id, pair.size(), pair.rank()) == (None, None, None)
        assert not rd.remove_process_set(pair)
    assert rd.synchronize(handle or rd.allreduce_async(np.ones(2), name="slow")).tolist() == [1, 1]


@on_ranks(3)
def test_removal_fails_what_was_left_unmatched():
    pair = rd.add_process_set([0, 1])
    handle = rd.allreduce_async(1.0, name="lonely", process_set=pair) if rd.rank() == 0 else None
    rd.remove_process_set(pair)
    if handle:
        with pytest.raises((ValueError, rd.RoundelInternalError), match="removed"):
            rd.synchronize(handle)
    rd.barrier()


@on_ranks(3)
def test_sets_given_to_init():
    rd.shutdown()
    pair = rd.ProcessSet([0, 2])
    for _ in range(2):
        rd.init(process_sets=[pair])
        assert (rd.global_process_set.ranks, rd.global_process_set.rank()) == ([0, 1, 2], rd.rank())
        if pair.included():
            assert rd.allreduce(rd.rank(), process_set=pair) == 1
        rd.shutdown()
        assert pair.process_set_id is None


@on_ranks(3)
def test_misuse():
    pair = rd.add_process_set([0, 1])
    for ranks in ([1, 0], [0, 1, 2], [0, 3], [-1], [2, 2], []):
        with pytest.raises(ValueError, match=r"rank|set"):
            rd.add_process_set(ranks)
    with pytest.raises(rd.RoundelInternalError, match="disagree"):
        rd.add_process_set([rd.rank()])
    with pytest.raises(ValueError, match="not registered"):
        rd.barrier(rd.ProcessSet([0, 2]))
    with pytest.raises(ValueError, match="rank 2"):
        rd.broadcast(1.0, 2 if pair.included() else 0, process_set=pair)
    assert not rd.remove_process_set(rd.global_process_set)
    rd.barrier()
