"""Runs a training loop twice: on the job's ranks, and in one process on their combined batch."""

import contextlib
import functools

import pytest
import torch
from torch import nn

import roundel.torch as hvd
from harness import on_ranks

shm = functools.partial(on_ranks, transports=("shm",))
# Each of a small model's layers then has a bucket, which starts while the backward pass runs.
SMALL_BUCKETS = {"ROUNDEL_FUSION_BYTES": "100"}
needs_scaler = pytest.mark.skipif(
    torch.__version__ < "2.4", reason="before PyTorch 2.4, scaling and fusing need a GPU"
)


class SingleProcess:
    """Plain PyTorch. It supplies the expected result, and never communicates."""

    is_distributed = False

    def __init__(self, ranks, options):
        self.ranks = ranks
        self.divisor = 1 if options.get("op") == hvd.Sum else len(ranks)

    def wrap(self, optimizer, model=None):
        return optimizer

    def loss(self, of_rank):
        """`of_rank(rank)` is the loss on that rank's shard, or None if the rank has none."""
        losses = [loss for loss in map(of_rank, self.ranks) if loss is not None]
        return sum(losses) / self.divisor if losses else None

    def backward(self, of_rank, **options):
        loss = self.loss(of_rank)
        if loss is not None:
            loss.backward(**options)
        return loss

    def finish_gradients(self, optimizer):
        """Do what a loop must do before it reads its gradients."""

    def no_sync(self, optimizer):
        return contextlib.nullcontext()


class Distributed(SingleProcess):
    is_distributed = True

    def __init__(self, options):
        self.ranks, self.divisor, self.options = [hvd.rank()], 1, options

    def wrap(self, optimizer, model=None):
        names = model.named_parameters() if model else None
        return hvd.DistributedOptimizer(optimizer, names, **self.options)

    def finish_gradients(self, optimizer):
        if self.options.get("sync") == "step":
            optimizer.synchronize()

    def no_sync(self, optimizer):
        return optimizer.no_sync()


def check(loop, tolerance=1e-9, **options):
    """`loop(job)` returns its model. Both runs must give the same weights and gradients."""
    process_set = options.get("process_set", hvd.global_process_set)
    outcomes = []
    for job in Distributed(options), SingleProcess(process_set.ranks, options):
        torch.manual_seed(0)
        outcomes.append(snapshot(loop(job)))
    actual, expected = outcomes
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    assert_same_bits(actual, process_set)


def snapshot(model):
    values = {name: p.detach().clone() for name, p in model.named_parameters()}
    for name, parameter in model.named_parameters():
        if parameter.grad is not None:
            values[f"{name}.grad"] = parameter.grad.detach().to_dense().clone()
    return values


def assert_same_bits(value, process_set=hvd.global_process_set):
    for other in hvd.allgather_object(value, process_set=process_set):
        torch.testing.assert_close(value, other, rtol=0, atol=0)


def batch(*seed, shape=(5, 4), dtype=torch.float64):
    generator = torch.Generator().manual_seed(hash(seed) % 2**31)
    return torch.randn(shape, generator=generator, dtype=dtype)


def mlp(dtype=torch.float64):
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4)).to(dtype)


def sgd(model):
    """Unlike Adam, SGD is sensitive to scale. Weight decay tells a zero gradient from None."""
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.1)


def error_of(model, *seed, **options):
    """A function from a rank to the loss of `model` on that rank's batch."""
    return lambda rank: (model(batch(rank, *seed, **options)) - 1).square().mean()


def plain_loop(job, dtype=torch.float64):
    model = mlp(dtype)
    optimizer = job.wrap(sgd(model), model)
    for step in range(3):
        optimizer.zero_grad()
        job.backward(error_of(model, step, dtype=dtype))
        optimizer.step()
    return model


def in_every_mode(loop):
    """Turn a loop into a test, for both values of `sync` and for both Average and Sum."""

    def test():
        for sync in "backward", "step":
            for op in hvd.Average, hvd.Sum:
                print(f"sync={sync} op={op}")
                check(loop, sync=sync, op=op)

    return shm(2, 3, settings=SMALL_BUCKETS)(test)
