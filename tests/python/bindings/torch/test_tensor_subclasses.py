"""Collectives on tensor subclasses, and what in-place collectives mean to autograd."""

import pytest
import torch
import torch.distributed as dist

import roundel.torch as hvd
from backends import in_group, needs_torch
from harness import on_ranks

needs_dtensor = needs_torch("2.5", "DTensor")

IN_PLACE = {
    "allreduce_": lambda tensor: hvd.allreduce_(tensor),
    "general path": lambda tensor: hvd.allreduce_(tensor, prescale_factor=2),
    "asynchronous": lambda tensor: hvd.synchronize(hvd.allreduce_async_(tensor)),
    "grouped": lambda tensor: hvd.grouped_allreduce_([torch.ones(1), tensor])[1],
    "broadcast_": lambda tensor: hvd.broadcast_(tensor, 0),
    "grouped_broadcast_": lambda tensor: hvd.grouped_broadcast_([tensor], 0)[0],
    "reduce_": lambda tensor: hvd.reduce_(tensor, 0),
}


def functional_result(tensor):
    """The sum over the ranks, as an AsyncCollectiveTensor that nobody has waited for."""
    from torch.distributed import _functional_collectives as functional

    result = functional.all_reduce(tensor, "sum", dist.group.WORLD)
    assert isinstance(result, functional.AsyncCollectiveTensor)
    return result


@needs_dtensor
@in_group(2)
def test_the_result_of_a_functional_collective():
    base, factor = torch.arange(24.0).view(4, 6), 1 + hvd.rank()
    views = [lambda t: t, lambda t: t[2:], lambda t: t.view(2, 12), lambda t: t.T[1:5, ::2]]
    out_of_place = [
        hvd.allreduce,
        hvd.allgather,
        hvd.alltoall,
        hvd.reducescatter,
        lambda tensor: hvd.broadcast(tensor, 1),
        lambda tensor: hvd.grouped_allreduce([tensor, tensor])[1],
        lambda tensor: hvd.synchronize(hvd.allreduce_async(tensor)),
    ]
    for view in views:
        for collective in *out_of_place, *IN_PLACE.values():
            wrapper, plain = functional_result(base * factor), base * 3
            assert torch.equal(collective(view(wrapper)), collective(view(plain)))
            assert torch.equal(wrapper, plain)
    wrapper = functional_result(base)
    assert hvd.allreduce_(wrapper, op=hvd.Sum) is wrapper
    assert torch.equal(wrapper, base * 4)

    weight = torch.ones(4, 6, requires_grad=True)
    loss = (weight * (wrapper := functional_result(base))).sum()
    hvd.allreduce_(wrapper[1:])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@needs_dtensor
@in_group(2)
def test_the_output_of_a_tensor_parallel_layer_has_a_gradient():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import parallel

    def model():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 4))

    plan = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
    results = []
    for each in model(), parallel.parallelize_module(model(), init_device_mesh("cpu", (2,)), plan):
        inputs = torch.ones(3, 4, requires_grad=True)
        output = hvd.allreduce(each(inputs)[1:], op=hvd.Sum)
        output.square().sum().backward()
        results.append((output, inputs.grad))
    torch.testing.assert_close(*results)


@needs_dtensor
@in_group(2)
def test_other_wrappers_are_refused():
    from torch._subclasses import FakeTensorMode
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Replicate, Shard

    mesh, local = init_device_mesh("cpu", (2,)), torch.ones(4, 4)
    refused = [
        (DTensor.from_local(local, mesh, [Shard(0)]), "DTensor: .* to_local"),
        (DTensor.from_local(local, mesh, [Replicate()])[1:], "DTensor: .* to_local"),
        (FakeTensorMode().from_tensor(local)[1:], "FakeTensor: it has no memory"),
        (torch.nested.nested_tensor([local, local[1:]], layout=torch.jagged), "no memory"),
    ]
    for tensor, message in refused:
        for collective in hvd.allreduce, hvd.allgather, hvd.reducescatter, *IN_PLACE.values():
            with pytest.raises(ValueError, match=message):
                collective(tensor)

    parameter = torch.nn.Parameter(refused[0][0])
    with pytest.raises(ValueError, match="DTensor"):
        hvd.broadcast_parameters([parameter], 0)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([parameter], lr=1))
    with pytest.raises(ValueError, match="DTensor"):
        parameter.to_local().sum().backward()
    del optimizer


@on_ranks(2, transports=["shm"])
def test_a_subclass_with_its_own_memory():
    class Labelled(torch.Tensor):
        pass

    class Dispatching(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

        @classmethod
        def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
            with torch._C._DisableTorchDispatch():
                return op(*args, **kwargs or {})

    for kind in Labelled, Dispatching:
        tensor = torch.Tensor._make_subclass(kind, torch.full((3,), 1.0 + hvd.rank()))
        assert hvd.allreduce(tensor, op=hvd.Sum).tolist() == [3] * 3
        assert hvd.allreduce_(tensor, op=hvd.Max).sum() == 6


@on_ranks(2, transports=["shm"])
def test_overwriting_a_saved_tensor_is_an_error_on_every_rank():
    def receive(tensor):
        sent = hvd.send_async(torch.ones(tensor.shape), 1 - hvd.rank(), f"from {hvd.rank()}")
        hvd.receive(tensor, 1 - hvd.rank(), f"from {1 - hvd.rank()}")
        hvd.synchronize(sent)

    for overwrite in *IN_PLACE.values(), receive:
        for alias in lambda t: t, lambda t: t[1:], lambda t: t.detach():
            saved = torch.ones(3, requires_grad=True).exp()
            overwrite(alias(saved))
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                saved.sum().backward()


@on_ranks(2, transports=["shm"])
def test_reading_a_saved_tensor_or_broadcasting_parameters_is_no_error():
    weight = torch.nn.Parameter(torch.ones(3))
    loss = weight.square().sum()
    hvd.allreduce(weight)
    hvd.synchronize(hvd.allgather_async(weight))
    hvd.broadcast_parameters([weight], 0)
    loss.backward()
    assert weight.grad.tolist() == [2] * 3


@on_ranks(2, transports=["shm"])
def test_inference_tensors_have_no_version():
    with torch.inference_mode():
        tensor = torch.full((2,), 1.0 + hvd.rank())
        assert hvd.allreduce_(tensor, op=hvd.Sum).tolist() == [3, 3]
    assert hvd.allreduce_(tensor, op=hvd.Sum).tolist() == [6, 6]
    hvd.broadcast_parameters([tensor], 0)
