"""Ranks that run out of data at different times."""

import numpy as np
import pytest

import roundel.numpy as rd
from harness import on_ranks


@on_ranks(1, 2, 4)
def test_uneven_steps():
    for name in ("cached", "cached", None):
        for step in range(rd.rank() + 1):
            active = np.arange(step, rd.size()) + 2.0
            own = np.full(70_000 if step % 2 else 3, rd.rank() + 2.0)
            expected = {
                rd.Sum: active.sum(),
                rd.Average: active.sum() / rd.size(),
                rd.Min: active.min(),
                rd.Product: active.prod(),
            }
            for op, value in expected.items():
                assert (rd.allreduce(own, name=name, op=op) == value).all()
            assert (rd.allreduce(-own, op=rd.Max) == -active.min()).all()
            assert rd.allgather(own[:1]).tolist() == active.tolist()
        assert rd.join() == rd.size() - 1
    assert rd.allreduce(1, op=rd.Sum) == rd.size()


@on_ranks(3)
def test_all_agree_on_the_last_rank():
    for _ in range(10):
        assert len(set(rd.allgather_object(rd.join()))) == 1


@on_ranks(2)
def test_a_joined_rank_cannot_be_the_root():
    if rd.rank() == 1:
        with pytest.raises(rd.RoundelInternalError, match="join"):
            rd.broadcast(1.0, 0)
        assert rd.allgather_object("here") == [None, "here"]
    assert rd.join() == 1
