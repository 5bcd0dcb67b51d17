"""Collectives on Python objects."""

import threading

import pytest

import roundel.numpy as rd
from harness import on_ranks


@on_ranks(1, 3)
def test_broadcast_object():
    root = rd.size() - 1
    sent = {"bytes": b"x" * 3_000_000, "function": lambda x: x + 1} if rd.rank() == root else None
    received = rd.broadcast_object(sent, root)
    assert (received["bytes"], received["function"](1)) == (b"x" * 3_000_000, 2)
    assert rd.broadcast_object(rd.rank(), name="named") == 0


@on_ranks(1, 4)
def test_allgather_object():
    objects = [None, "two", [3] * 1000, {4: 4.0}][: rd.size()]
    assert rd.allgather_object(objects[rd.rank()]) == objects


@on_ranks(3)
def test_in_a_process_set():
    pair = rd.add_process_set([1, 2])
    if pair.included():
        assert rd.broadcast_object(rd.rank(), 2, process_set=pair) == 2
        assert rd.allgather_object(rd.rank(), process_set=pair) == [1, 2]


@on_ranks(2)
def test_failures_reach_every_rank():
    with pytest.raises(TypeError if rd.rank() == 0 else rd.RoundelInternalError, match="pickle"):
        rd.broadcast_object(threading.Lock())
    with pytest.raises(rd.RoundelInternalError, match=r"root is \d on rank \d, but \d on rank"):
        rd.broadcast_object(1, root_rank=rd.rank())
    with pytest.raises(ValueError, match="rank 2"):
        rd.broadcast_object(1, root_rank=2)
    assert rd.allgather_object(rd.rank()) == [0, 1]
