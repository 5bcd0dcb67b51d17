"""Mistakes give errors that name the cause, and the job stays usable."""

from unittest import mock

import numpy as np
import pytest

import roundel.numpy as rd
from answers import each_framework, interface
from harness import on_ranks


@each_framework
@on_ranks(3)
def test_ranks_that_disagree(framework):
    api, make = interface(framework)
    x, name = make(np.ones((3, 2), "float32")), {"name": "weights"}
    double = make(np.ones((3, 2)))

    def allreduce(tensor=x, **options):
        return lambda: api.allreduce(tensor, **name, **options)

    def call(function, *arguments):
        return lambda: function(*arguments, **name)

    cases = [
        (allreduce(), allreduce(x.reshape(2, 3)), ["shape", "[3, 2]", "[2, 3]"]),
        (allreduce(), allreduce(double), ["dtype", "float32", "float64"]),
        (allreduce(), allreduce(op=api.Max), ["op", "average", "max"]),
        (allreduce(), allreduce(prescale_factor=0.25), ["prescale", "0.25"]),
        (allreduce(), allreduce(postscale_factor=0.25), ["postscale", "0.25"]),
        (allreduce(), call(api.allgather, x), ["operation", "allreduce", "allgather"]),
        (call(api.broadcast, x, 0), call(api.broadcast, x, 1), ["root is 0", "1 on rank 2"]),
        (call(api.allgather, x), call(api.allgather, x[:, :1]), ["shape", "2]", "1]"]),
        (call(api.alltoall, x), call(api.alltoall, double), ["float32", "float64"]),
        (call(api.grouped_allreduce, [x]), call(api.grouped_allreduce, [x, x]), ["number"]),
    ]
    for usual, odd, parts in cases * 2:  # The second time, the usual one is in the cache.
        with pytest.raises(api.RoundelInternalError) as caught:
            odd() if api.rank() == 2 else usual()
        for part in ["'weights'", "rank 0", "rank 2", *parts]:
            assert part in str(caught.value)
        usual()
    assert issubclass(api.RoundelInternalError, RuntimeError)


@on_ranks(2)
def test_one_mismatch_does_not_affect_neighbouring_operations():
    sizes = [3, 3 + rd.rank(), 3]
    before, bad, after = [rd.allreduce_async(np.ones(size), op=rd.Sum) for size in sizes]
    with pytest.raises(rd.RoundelInternalError, match="unnamed allreduce"):
        rd.synchronize(bad)
    assert rd.synchronize(before).tolist() == rd.synchronize(after).tolist() == [2, 2, 2]
    with pytest.raises(rd.RoundelInternalError, match="shape"):
        rd.send(np.ones(2), 1) if rd.rank() == 0 else rd.receive(np.ones(3), 0)


@each_framework
@on_ranks(2, transports=["shm"])
def test_bad_arguments(framework):
    api, make = interface(framework)
    x = make(np.ones((3, 2)))
    cases = {
        "root, rank 2": lambda: api.broadcast(x, 2),
        "root, rank -1": lambda: api.gather(x, -1),
        "peer, rank 5": lambda: api.send(x, 5),
        "its own peer": lambda: api.receive(x, api.rank()),
        "3 rows do not divide among 2": lambda: api.alltoall(x),
        "3 splits for 2 ranks": lambda: api.alltoall(x, [1, 1, 1]),
        "split -1 is negative": lambda: api.alltoall(x, [-1, 1]),
        "add up to 4 rows": lambda: api.alltoall(x, [2, 2]),
        "splits must be .* integers": lambda: api.alltoall(x, make([1.0, 1.0])),
        "splits must hold": lambda: api.alltoall(x, [2**70, 0]),
        "overflow|too large": lambda: api.alltoall(x, [2**62, 2**62]),
        "no dimension": lambda: api.reducescatter(make(1.0)),
        "6 is not a reduce op": lambda: api.allreduce(x, op=6),
        "99 is not a reduce op": lambda: api.allreduce(x, op=99),
        "must be finite": lambda: api.allreduce(x, prescale_factor=float("nan")),
        "complex": lambda: api.allreduce(make(1j), op=api.Max),
        "bool": lambda: api.allreduce(make(True)),
        "one or more": lambda: api.grouped_allreduce([]),
        "cannot use this (str|NoneType)": lambda: api.grouped_allreduce_([x, None]),
    }
    for message, mistake in cases.items():
        with pytest.raises(ValueError, match=message):
            mistake()
    assert api.allreduce(make(1.0), op=api.Sum) == 2


@on_ranks(1, transports=["shm"])
def test_tensors_that_cannot_be_used():
    import torch

    import roundel.torch as hvd

    for array in (np.array(["a"]), np.array([None]), np.zeros(1, "datetime64[s]")):
        with pytest.raises(ValueError, match="cannot use"):
            rd.allreduce(array)
    cases = {
        "sparse": torch.eye(2).to_sparse(),
        "float8": torch.zeros(2, dtype=torch.float8_e4m3fn),
        "meta|neither": torch.zeros(2, device="meta"),
        "share memory": torch.zeros(1).expand(3),
        "resolve_conj": torch.tensor([1j]).conj(),
    }
    for message, tensor in cases.items():
        with pytest.raises(ValueError, match=message):
            hvd.allreduce_(tensor)
    with pytest.raises(ValueError, match=r"torch\.Tensor"):
        hvd.allreduce([1.0])


@on_ranks(1, transports=["shm"])
def test_calls_before_init():
    rd.shutdown()
    assert not rd.is_initialized()
    calls = [rd.rank, rd.size, rd.local_rank, rd.cross_size, rd.barrier, rd.join]
    calls += [lambda f=f: f([0]) for f in (rd.allreduce, rd.reducescatter, rd.add_process_set)]
    calls += [lambda f=f: f(1) for f in (rd.synchronize, rd.broadcast_object, rd.allgather_object)]
    for call in calls:
        with pytest.raises(ValueError, match="has not been initialized"):
            call()


@each_framework
@on_ranks(2, transports=["shm"])
def test_arguments_of_the_wrong_kind(framework):
    api, make = interface(framework)
    x = make(np.ones(2))
    for function in api.allreduce, api.allreduce_, api.allreduce_async_:
        for mistake, advice in (api.Sum, "op="), (api.Max, "op="), ("loss", "name="):
            with pytest.raises(ValueError, match=f"average.* must be a bool.*{advice}"):
                function(x, mistake)
        with pytest.raises(ValueError, match="must be a ProcessSet"):
            function(x, process_set=[0, 1])
    with pytest.raises(ValueError, match="must be a ProcessSet"):
        api.remove_process_set([0, 1])
    with pytest.warns(DeprecationWarning, match="average"):
        assert api.allreduce(x, np.False_).tolist() == [2, 2]


@on_ranks(2, transports=["shm"])
def test_torch_arguments_of_the_wrong_kind():
    import torch

    import roundel.torch as hvd

    x = torch.ones(2, requires_grad=True)
    with pytest.raises(ValueError, match=r"Compression\.fp16"):
        hvd.allreduce(x, compression="fp16")
    with pytest.raises(ValueError, match="op must be"):
        hvd.DistributedOptimizer(torch.optim.SGD([x], 0.1), op=torch.distributed.ReduceOp.SUM)


@on_ranks(2, transports=["shm"])
def test_process_sets_given_to_init():
    rd.shutdown()
    for process_sets in [0, 1], [[0, 5]], [[rd.ProcessSet([0])]]:
        with pytest.raises(ValueError, match=r"process_sets must be|5"):
            rd.init(process_sets=process_sets)
        assert not rd.is_initialized()
    failing = mock.patch("roundel._runtime.lifecycle.add_process_set", side_effect=KeyError)
    with failing, pytest.raises(KeyError):
        rd.init(process_sets=[[0]])
    assert not rd.is_initialized()
    rd.init(process_sets=[[0]])
    assert rd.allreduce(np.ones(1), op=rd.Sum) == 2


@on_ranks(1, transports=("shm",))
def test_arguments_of_the_wrong_kind_are_named():
    import torch

    import roundel.torch as hvd

    tensor = torch.ones(2)
    for op in (torch.distributed.ReduceOp.SUM, "sum", True):
        with pytest.raises(ValueError, match="is not a reduce op"):
            hvd.allreduce_(tensor, op=op)
    with pytest.raises(ValueError, match="3 is not a name"):
        hvd.allreduce_(tensor, name=3)
    with pytest.raises(ValueError, match="None is not a rank"):
        hvd.broadcast_(tensor, None)
    negated = (tensor * 2j).conj().imag
    with pytest.raises(ValueError, match="lazily negated"):
        hvd.allreduce_(negated)
    assert hvd.allreduce(negated).tolist() == [-2, -2]
