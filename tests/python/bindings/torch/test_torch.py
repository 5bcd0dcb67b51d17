"""What only `roundel.torch` has: gradients, bfloat16 and compression."""

import numpy as np
import pytest
import torch

import roundel.torch as hvd
from answers import all_inputs, assert_equal, data
from harness import assert_succeeded, on_ranks, run_script


def leaf(shape):
    return torch.tensor(data(hvd.rank(), shape, "float64", seed=1), requires_grad=True)


def incoming(shape, rank=None):
    return torch.tensor(data(hvd.rank() if rank is None else rank, shape, "float64"))


def mean_incoming(shape):
    return torch.tensor(np.mean(all_inputs(shape, "float64"), 0))


def assert_gradient(output, tensor, expected):
    output.backward(incoming(output.shape))
    torch.testing.assert_close(tensor.grad, expected)


@on_ranks(1, 3)
def test_allreduce_gradient():
    for op, factor in [(hvd.Average, 1), (hvd.Sum, hvd.size())]:
        x = leaf((4, 2))
        y = hvd.allreduce(x, name="x", op=op, prescale_factor=2, postscale_factor=3)
        assert_gradient(y, x, 6 * factor * mean_incoming((4, 2)))
    used, unused, plain = leaf(3), leaf(2), torch.ones(2, dtype=torch.int32)
    outputs = hvd.grouped_allreduce([used, unused, plain])
    assert isinstance(outputs, list)
    assert_gradient(outputs[0], used, mean_incoming(3))
    assert not unused.grad.any()


@on_ranks(1, 3)
def test_allgather_and_broadcast_gradients():
    rank, start = hvd.rank(), sum(range(hvd.rank() + 1))
    x = leaf((rank + 1, 2))
    y = hvd.allgather(x)
    assert_gradient(y, x, mean_incoming(y.shape)[start : start + rank + 1])
    x = leaf(())
    assert_gradient(hvd.grouped_allgather([x])[0], x, mean_incoming(hvd.size())[rank])
    x, root = leaf(3), hvd.size() - 1
    assert_gradient(hvd.broadcast(x, root), x, mean_incoming(3) * (rank == root))


@on_ranks(1, 3)
def test_alltoall_and_reducescatter_gradients():
    rank, size = hvd.rank(), hvd.size()
    x = leaf((sum(range(size + 1)) + 1, 2))
    y, _ = hvd.alltoall(x, [target + 1 for target in range(size)])
    parts = [incoming((size * (r + 1), 2), r).chunk(size)[rank] for r in range(size)]
    assert_gradient(y, x, torch.cat([*parts, torch.zeros(1, 2)]))
    for op, factor in [(hvd.Average, 1), (hvd.Sum, size)]:
        x = leaf((size + 1, 2))
        y = hvd.reducescatter(x, op=op, prescale_factor=2, postscale_factor=3)
        parts = [incoming((1 + (r == 0), 2), r) for r in range(size)]
        assert_gradient(y, x, 6 * factor * torch.cat(parts))


@on_ranks(3, transports=["shm"])
def test_gradients_stay_in_their_process_set():
    ends = hvd.add_process_set([0, 2])
    if ends.included():
        x = leaf((1, 2))
        mean = (incoming((2, 2), 0) + incoming((2, 2), 2)) / 2
        assert_gradient(hvd.allgather(x, process_set=ends), x, mean[ends.rank()][None])


@on_ranks(2, transports=["shm"])
def test_parameters_in_place_and_second_derivatives():
    weight = torch.nn.Parameter(torch.full((2,), float(hvd.rank())))
    assert hvd.allreduce_(weight).tolist() == [0.5, 0.5]
    assert not hvd.synchronize(hvd.allreduce_async(weight)).requires_grad
    (slope,) = torch.autograd.grad(hvd.allreduce(weight).pow(3).sum(), weight, create_graph=True)
    slope.sum().backward()
    assert weight.grad.tolist() == [3, 3]


@on_ranks(1, 3)
def test_bfloat16_is_rounded_once():
    inputs = [torch.tensor(array).bfloat16() for array in all_inputs(5003)]
    own = inputs[hvd.rank()]
    assert torch.equal(hvd.allreduce(own, op=hvd.Sum), sum(t.float() for t in inputs).bfloat16())
    assert torch.equal(hvd.allreduce(own, op=hvd.Max), torch.stack(inputs).amax(0))
    assert torch.equal(hvd.allgather(own), torch.cat(inputs))


@on_ranks(1, 3)
def test_float64_is_compressed_on_each_rank():
    narrow = {hvd.Compression.fp16: torch.float16, hvd.Compression.bf16: torch.bfloat16}
    for compression, wire in narrow.items():
        inputs = [torch.tensor(array) for array in all_inputs(3000, "float64")]
        own = inputs[hvd.rank()]
        expected = sum(t.to(wire).float() for t in inputs).to(own.dtype)
        close = {"rtol": torch.finfo(wire).eps, "atol": 1e-7}
        result = hvd.allreduce(own, compression=compression, op=hvd.Sum)
        torch.testing.assert_close(result, expected, **close)
        share = hvd.reducescatter(own, compression=compression, op=hvd.Sum)
        torch.testing.assert_close(share, expected.chunk(hvd.size())[hvd.rank()], **close)
        small, context = compression.compress(own)
        assert (small.dtype, compression.decompress(small, context).dtype) == (wire, own.dtype)
        assert_equal(hvd.allreduce(torch.tensor(2**40 + 1), compression=compression), 2**40 + 1)


@on_ranks(2, transports=["shm"])
def test_a_custom_compressor():
    class Rounding(hvd.Compression.none):
        compress = staticmethod(lambda tensor: (tensor.round(), 10))
        decompress = staticmethod(lambda tensor, factor: tensor * factor)

    assert hvd.allreduce(torch.tensor(hvd.rank() + 0.2), compression=Rounding) == 5


@pytest.mark.slow
def test_a_pytorch_without_the_exchange_table():
    source = """
    import pytest, torch
    torch.Tensor.__dlpack_c_exchange_api__ = None
    exports = []
    to_dlpack = torch.utils.dlpack.to_dlpack
    torch.utils.dlpack.to_dlpack = lambda tensor: exports.append(1) or to_dlpack(tensor)
    import roundel.torch as hvd
    hvd.init()
    for dtype in (torch.float32, torch.bfloat16, torch.int8, torch.complex64, torch.bool):
        base = (torch.arange(12).reshape(3, 4) % 5).to(dtype)
        assert torch.equal(hvd.allreduce_(base.clone().T, op=hvd.Sum), (base + base).T)
        assert torch.equal(hvd.allgather(base[:, ::2]), base[:, ::2].repeat(2, 1))
    assert hvd.allreduce(torch.ones(0, 2)).shape == (0, 2)
    weight = torch.nn.Parameter(torch.tensor(float(hvd.rank())))
    hvd.allreduce(weight).backward()
    assert (hvd.synchronize(hvd.allreduce_async_(weight)), weight.grad) == (0.5, 1)
    pytest.raises(ValueError, hvd.allreduce_, torch.eye(2).to_sparse())
    assert exports
    """
    assert_succeeded(run_script(2, source, "--no-mpi"))
