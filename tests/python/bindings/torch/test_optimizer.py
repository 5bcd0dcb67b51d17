"""DistributedOptimizer's options, and when it communicates."""

import functools

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

import roundel.torch as hvd
from compressed import SEPARATE_HOSTS
from harness import on_ranks
from loops import assert_same_bits, batch, check, error_of, mlp, plain_loop, sgd, shm


def rounds():
    return hvd.stats()["rounds"]


@shm(2)
def test_accumulating_passes_do_not_communicate():
    torch.manual_seed(0)
    model = mlp()
    optimizer = hvd.DistributedOptimizer(sgd(model), backward_passes_per_step=3)
    for passes in 3, 2:
        optimizer.set_backward_passes_per_step(passes)
        assert optimizer.backward_passes_per_step == passes
        optimizer.zero_grad()
        before = rounds()
        for _ in range(passes - 1):
            error_of(model)(hvd.rank()).backward()
        with optimizer.no_sync():
            error_of(model)(hvd.rank()).backward()
        (own,) = torch.autograd.grad(error_of(model)(hvd.rank()), model[0].bias)
        torch.testing.assert_close(model[0].bias.grad, own * passes)
        assert rounds() == before
        error_of(model)(hvd.rank()).backward()
        assert_same_bits([parameter.grad for parameter in model.parameters()])
        optimizer.step()


@shm(2)
def test_explicit_synchronize():
    def loop(job):
        model = mlp()
        optimizer = job.wrap(sgd(model), model)
        for step in range(3):
            optimizer.zero_grad()
            job.backward(error_of(model, step))
            getattr(optimizer, "synchronize", bool)()
            clip_grad_norm_(model.parameters(), 0.1)
            if step and hasattr(optimizer, "skip_synchronize"):
                with optimizer.skip_synchronize():
                    optimizer.step()
            else:
                optimizer.step()
        return model

    for sync in "backward", "step":
        check(loop, sync=sync, op=hvd.Sum)


@shm(2)
def test_sync_at_step_allows_a_collective_after_a_skipped_pass():
    def loop(job):
        model = mlp()
        optimizer = job.wrap(sgd(model), model)
        job.backward(lambda rank: error_of(model)(rank) if rank else None)
        hvd.barrier()
        optimizer.step()
        return model

    check(loop, sync="step")


class Doubling:
    @staticmethod
    def compress(tensor):
        return tensor.flatten() * 2, tensor.shape

    @staticmethod
    def decompress(tensor, shape):
        return tensor.view(shape) / 2


@shm(3, settings=SEPARATE_HOSTS)
def test_compression_and_predivide():
    check(plain_loop, compression=Doubling)
    check(plain_loop, gradient_predivide_factor=4.0)
    for compression in hvd.Compression.fp16, hvd.Compression.bf16:
        for dtype in torch.float32, torch.float64:
            loop = functools.partial(plain_loop, dtype=dtype)
            check(loop, 0.02, compression=compression)
            with pytest.raises(AssertionError, match="not close"):
                check(loop, 1e-6, compression=compression)


@shm(2)
def test_groups():
    check(plain_loop, groups=3)
    with pytest.warns(DeprecationWarning, match="num_groups"):
        check(plain_loop, num_groups=2)


@shm(1, 2)
def test_sparse_as_dense():
    def loop(job):
        model = nn.Embedding(9, 3, sparse=job.is_distributed, dtype=torch.float64)
        optimizer = job.wrap(sgd(model), model)
        for step in range(2):
            optimizer.zero_grad()
            job.backward(lambda rank: model(torch.tensor([rank, step])).square().sum())  # noqa: B023
            optimizer.step()
        return model

    check(loop, sparse_as_dense=True)


@on_ranks(3)
def test_sparse_allreduce():
    parts = [batch(rank).relu() * rank for rank in range(hvd.size())]
    for op, divisor in (hvd.Sum, 1), (hvd.Average, hvd.size()):
        for sparse_dim in 1, 2:
            result = hvd.sparse_allreduce_async(parts[hvd.rank()].to_sparse(sparse_dim), "s", op)
            torch.testing.assert_close(result().to_dense(), sum(parts) / divisor)
    with pytest.raises(ValueError, match="sparse COO"):
        hvd.sparse_allreduce_async(parts[0], "s", hvd.Sum)
    with pytest.raises(ValueError, match="Average or Sum"):
        hvd.sparse_allreduce_async(parts[0].to_sparse(), "s", hvd.Max)


@shm(3)
def test_process_sets():
    pair = hvd.add_process_set([1, 2])
    if pair.included():
        check(plain_loop, process_set=pair, op=hvd.Sum)
    else:
        model = mlp()
        optimizer = hvd.DistributedOptimizer(sgd(model), process_set=pair)
        error_of(model)(0).backward()
        optimizer.step()
    check(plain_loop)


@on_ranks(3)
def test_join():
    def loop(job):
        model = mlp()
        optimizer = job.wrap(sgd(model), model)
        for step in range(max(job.ranks) + 1):
            optimizer.zero_grad()
            loss = error_of(model[: 3 - step % 2], step)
            job.backward(lambda rank: loss(rank) if step <= rank else None)  # noqa: B023
            optimizer.step()
        if job.is_distributed:
            hvd.join()
        model.zero_grad()
        return model

    check(loop)
    check(loop, sync="step")
