"""The gradients through Min, Max and Product are those of one process that holds all inputs."""

import functools
import itertools

import pytest
import torch

import roundel.torch as hvd
from loops import shm

ALONE = {hvd.Min: torch.amin, hvd.Max: torch.amax, hvd.Product: torch.prod}
assert_close = functools.partial(torch.testing.assert_close, equal_nan=True)


def every_combination(size, values=(-2.0, 0.0, 0.5, 3.0)):
    """One input for each rank. Across ranks they have every pattern of ties and of zeros."""
    columns = torch.tensor([*itertools.product(values, repeat=size)], dtype=torch.float64)
    return columns.T.reshape(size, -1, 2).clone()


def loss_of(output, rank):
    """Different on each rank, and not linear, so that it has a second derivative."""
    return (output.double() + rank).sin().sum()


def total_loss(inputs, op, scatters=False, prescale_factor=1.0, postscale_factor=1.0):
    result = ALONE[op](inputs * prescale_factor, 0) * postscale_factor
    outputs = result.tensor_split(len(inputs)) if scatters else [result] * len(inputs)
    return sum(loss_of(output, rank) for rank, output in enumerate(outputs))


def compare(function, op, process_set=hvd.global_process_set, **factors):
    rank, inputs = process_set.rank(), every_combination(process_set.size()).requires_grad_()
    own = inputs[rank].detach().requires_grad_()
    output = function(own, op=op, process_set=process_set, **factors)
    alone = total_loss(inputs, op, function is hvd.reducescatter, **factors)
    (first,) = torch.autograd.grad(loss_of(output, rank), own, create_graph=True)
    (expected,) = torch.autograd.grad(alone, inputs, create_graph=True)
    assert_close(first, expected[rank])
    first.square().sum().backward()
    expected.square().sum().backward()
    assert_close(own.grad, inputs.grad[rank])


@shm(1, 3)
def test_first_and_second_derivatives_with_ties_zeros_and_factors():
    for function, op in itertools.product([hvd.allreduce, hvd.reducescatter], ALONE):
        for before, after in (1.0, 1.0), (0.3, -0.7), (-0.5, 3), (0.0, 1.0), (1.0, 0.0):
            compare(function, op, prescale_factor=before, postscale_factor=after)


@shm(3)
def test_a_process_set():
    ends = hvd.add_process_set([0, 2])
    for function, op in itertools.product([hvd.allreduce, hvd.reducescatter], ALONE):
        if ends.included():
            compare(function, op, ends)


@shm(3)
def test_groups_of_mixed_dtypes_with_unused_outputs():
    rank = hvd.rank()
    for function, op in itertools.product(
        [hvd.grouped_allreduce, hvd.grouped_reducescatter], ALONE
    ):
        inputs = every_combination(3).requires_grad_()
        total_loss(inputs, op, function is hvd.grouped_reducescatter).backward()
        wide, narrow = (inputs[rank].detach().to(t) for t in (torch.float64, torch.bfloat16))
        unused = torch.ones(2, requires_grad=rank == 0)
        group = [wide.requires_grad_(), torch.arange(4), narrow.requires_grad_(), unused]
        outputs = function(group, name="group", op=op)
        (loss_of(outputs[0], rank) + loss_of(outputs[2], rank)).backward()
        assert_close(wide.grad, inputs.grad[rank])
        assert_close(narrow.grad, inputs.grad[rank].bfloat16(), rtol=0.02, atol=0.05)
        assert rank > 0 or not unused.grad.any()


@shm(3)
def test_a_rank_that_has_joined_neither_ties_nor_adds_a_factor():
    for op in ALONE if hvd.rank() < 2 else ():
        inputs = every_combination(2).requires_grad_()
        own = inputs[hvd.rank()].detach().requires_grad_()
        loss_of(hvd.allreduce(own, op=op, prescale_factor=-2.0), hvd.rank()).backward()
        total_loss(inputs, op, prescale_factor=-2.0).backward()
        assert_close(own.grad, inputs.grad[hvd.rank()])
    hvd.join()


@shm(2)
def test_infinities_nans_scalars_and_writes_in_place():
    rank = hvd.rank()
    for op in hvd.Min, hvd.Max:
        inputs = every_combination(2, (-torch.inf, 1.0, torch.inf, torch.nan)).requires_grad_()
        own = inputs[rank].detach().requires_grad_()
        hvd.allreduce(own, op=op).mul_(3).sum().backward()
        (ALONE[op](inputs, 0) * 3 * 2).sum().backward()
        assert_close(own.grad, inputs.grad[rank])
    scalar = torch.tensor(2.0 + rank, dtype=torch.float64, requires_grad=True)
    hvd.allreduce(scalar, compression=hvd.Compression.fp16, op=hvd.Product).backward()
    assert scalar.grad == 2 * (3 - rank)
    changed = scalar.clone()
    output = hvd.allreduce(changed, op=hvd.Max)
    changed.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.backward()
