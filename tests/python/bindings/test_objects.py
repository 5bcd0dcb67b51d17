"""Collectives on Python objects."""

import threading

import pytest

import roundel.numpy as rd
from harness import assert_succeeded, on_ranks, run_script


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


def test_classes_that_the_receiver_has_keep_their_identity():
    source = """
        import dataclasses, enum, threading, typing
        import roundel.numpy as rd

        lock = threading.Lock()

        class Phase(enum.Enum):
            WARM_UP = 1

        @dataclasses.dataclass
        class Options:
            class Inner(typing.NamedTuple):
                rate: float

            inner: Inner

            def guarded(self):
                return lock  # It could not be pickled by value.

        class Counted:
            loads = 0

            def __getstate__(self):
                return "state"

            def __setstate__(self, _):
                type(self).loads += 1

        def main():
            class Local(enum.Enum):
                ONE = 1

            def make(factor):
                class Scale:
                    by = factor
                return Scale()

            sent = [Phase.WARM_UP, Options(Options.Inner(0.1)), Local.ONE]
            assert rd.broadcast_object(sent, 1) == sent
            assert rd.allgather_object(sent) == [sent, sent]
            assert rd.broadcast_object(make(rd.rank()), 1).by == 1

        rd.init()
        main()
        rd.broadcast_object(Counted(), 0)
        assert Counted.loads == rd.rank()
        if rd.rank() == 0:
            class OnlyOnTheRoot:
                answer = 42
        assert rd.broadcast_object(None if rd.rank() else OnlyOnTheRoot(), 0).answer == 42
    """
    assert_succeeded(run_script(2, source, "--no-mpi"))
