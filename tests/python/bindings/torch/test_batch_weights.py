"""With set_batch_weight, the gradient is the mean over all items. See also the random loops."""

import functools
import math
from unittest import mock

import pytest
import torch
from torch import nn

import roundel.torch as hvd
import sharding
from compressed import SEPARATE_HOSTS
from loops import SMALL_BUCKETS, batch, check, error_of, mlp, sgd, shm
from roundel.torch._reducer import batch_weights


def weighted_loop(job, weigh=int, dtype=torch.float64, tokens_per_row=1):
    """Rank r has 2r + step rows in its first pass, and 1 or 0 in its second."""
    model = mlp(dtype)
    optimizer = job.wrap(sgd(model), model)
    for step in range(4):
        optimizer.zero_grad(set_to_none=step != 2)
        parts = [
            batch(rank, step, rows, shape=(rows, 4), dtype=dtype)
            for rank in job.ranks
            for rows in (2 * rank + step, rank % 2)
        ]
        for part in parts if job.is_distributed else [torch.cat(parts)]:
            if job.is_distributed:
                optimizer.set_batch_weight(weigh(len(part) * tokens_per_row))
            if len(part) or job.is_distributed:
                # Over no rows, the gradient of the last bias is NaN.
                total = (model(part) - 1).square().sum() + 0 * model[2].bias.sum()
                (total / len(part)).backward()
        optimizer.step()
    return model, optimizer


@shm(1, 2, 3, settings=SMALL_BUCKETS)
def test_the_mean_is_over_all_items_of_all_ranks_and_passes():
    if hvd.size() == 1:
        return check_one_rank()
    for passes in 1, 2:
        for weigh in int, float, torch.tensor:
            loop = functools.partial(weighted_loop, weigh=weigh)
            for sync in "backward", "step":
                check(
                    lambda job, loop=loop: loop(job)[0], sync=sync, backward_passes_per_step=passes
                )
            sharding.check(loop, backward_passes_per_step=passes)
    return None


def check_one_rank():
    model = mlp()
    optimizer = hvd.DistributedOptimizer(sgd(model))
    parts = batch(0, shape=(1, 4)), batch(1, shape=(6, 4))
    (expected,) = torch.autograd.grad(model(torch.cat(parts)).mean(), model[0].weight)
    for part in parts:
        optimizer.set_batch_weight(len(part))
        model(part).mean().backward()
    torch.testing.assert_close(model[0].weight.grad, expected)


@shm(2)
def test_a_weight_on_a_device_is_never_read_before_it_is_reduced():
    """A CPU tensor simulates a GPU tensor."""

    class Unreadable(torch.Tensor):
        def __float__(self):
            raise AssertionError("the host waits")

        __bool__ = __int__ = item = tolist = __float__

    def weigh(items):
        return torch.tensor(items).as_subclass(Unreadable)

    def reduced_as_plain(self, count, prepare=batch_weights.BatchWeights._prepare_on_device):
        return tuple(each.as_subclass(torch.Tensor) for each in prepare(self, count))

    with (
        mock.patch.object(batch_weights, "is_on_device", lambda *_: True),
        mock.patch.object(batch_weights.BatchWeights, "_prepare_on_device", reduced_as_plain),
    ):
        check(lambda job: weighted_loop(job, weigh)[0])
        model = mlp()
        hvd.broadcast_parameters(model.state_dict(), 0)
        optimizer = hvd.DistributedOptimizer(sgd(model))
        optimizer.set_batch_weight(weigh(-hvd.rank()))
        error_of(model)(hvd.rank()).backward()
        with pytest.raises(ValueError, match="must be finite and not negative"):
            optimizer.step()


@shm(2, settings=SEPARATE_HOSTS)
def test_many_tokens_do_not_overflow_float16():
    def loop(job):
        return weighted_loop(job, dtype=torch.float32, tokens_per_row=10**6)[0]

    for compression in hvd.Compression.fp16, hvd.Compression.int8:
        check(loop, 0.02, compression=compression)


@shm(2)
def test_sparse_gradients_a_gradient_penalty_and_cleared_passes():
    def loop(job):
        model = nn.Embedding(9, 3, sparse=True, dtype=torch.float64)
        optimizer = job.wrap(torch.optim.SGD(model.parameters(), 0.1), model)
        weigh = getattr(optimizer, "set_batch_weight", int)
        for step in range(3):
            weigh(50)
            model(torch.tensor([1])).sum().backward()
            model.zero_grad(set_to_none=step != 1)
            rows = torch.cat([torch.arange(step, step + 1 + 4 * rank) for rank in job.ranks])
            weigh(len(rows))
            torch.autograd.grad(model(rows).sum(), model.weight)
            model(rows).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return model

    check(loop)


def rows_of(job, step):
    return torch.cat([batch(rank, step, shape=(1 + 5 * rank, 4)) for rank in job.ranks])


def weighted_pass(job, model, optimizer, step):
    rows = rows_of(job, step)
    getattr(optimizer, "set_batch_weight", int)(len(rows))
    loss = (model(rows) - 1).square().mean()
    loss.backward()
    return loss


@shm(2)
def test_a_closures_loss_is_weighted_too():
    def loop(job):
        model = mlp()
        lbfgs = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")
        optimizer = job.wrap(lbfgs, model)

        def closure():
            optimizer.zero_grad()
            return weighted_pass(job, model, optimizer, 0)

        model[0].bias.data += optimizer.step(closure).detach()
        return model

    check(loop)


@shm(2)
def test_clipping_beyond_the_optimizer_and_passes_that_are_zeroed_through_data():
    def loop(job):
        model = mlp()
        optimizer = job.wrap(sgd(model[2]), model)
        for step in range(3):
            model.zero_grad()
            weighted_pass(job, model, optimizer, step)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        return model

    def zeroing_loop(job):
        model = mlp()
        optimizer = job.wrap(sgd(model), model)
        weighted_pass(job, model, optimizer, 0)
        for parameter in model.parameters():
            parameter.grad.data.zero_()
        weighted_pass(job, model, optimizer, 1)
        optimizer.step()
        return model

    check(loop)
    check(zeroing_loop)


@shm(2, settings=SEPARATE_HOSTS)
def test_the_unit_for_float16_follows_the_weights():
    torch.manual_seed(0)
    model = mlp(torch.float32)
    optimizer = hvd.DistributedOptimizer(
        torch.optim.SGD(model.parameters(), 0), None, hvd.Compression.fp16
    )
    gradients = []
    for power in range(8):
        optimizer.zero_grad()
        optimizer.set_batch_weight(10**power)
        error_of(model, dtype=torch.float32)(hvd.rank()).backward()
        gradients.append(model[2].bias.grad.clone())
        optimizer.step()
    torch.testing.assert_close(gradients[-1], gradients[0], rtol=0.01, atol=0)


@shm(2)
def test_a_weight_after_the_pass_is_refused():
    for wrap in hvd.ShardedOptimizer, functools.partial(hvd.DistributedOptimizer, sync="step"):
        model = mlp()
        optimizer = wrap(sgd(model))
        error_of(model)(hvd.rank()).backward()
        optimizer.set_batch_weight(3)
        with pytest.raises(ValueError, match=r"call it before backward\(\)"):
            optimizer.step()
        optimizer.zero_grad()


@shm(2)
def test_bad_weights():
    torch.manual_seed(0)
    model = mlp()
    optimizer = hvd.DistributedOptimizer(sgd(model))
    for bad in -1, math.nan, math.inf, torch.tensor(-0.5):
        with pytest.raises(ValueError, match="must be finite and not negative, but is"):
            optimizer.set_batch_weight(bad)
    for bad in "3", None, True, torch.ones(2), 1j:
        with pytest.raises(ValueError, match="must be one real number"):
            optimizer.set_batch_weight(bad)
    for op in hvd.Sum, hvd.Adasum:
        with pytest.raises(ValueError, match="needs op=Average"):
            hvd.DistributedOptimizer(sgd(mlp()), op=op).set_batch_weight(1)

    if hvd.rank() == 1:
        optimizer.set_batch_weight(3)
    with pytest.raises(
        hvd.RoundelInternalError, match="weight on rank 1, but one had none on rank 0"
    ):
        error_of(model)(hvd.rank()).backward()
    optimizer.set_batch_weight(3)
    error_of(model)(hvd.rank()).backward()
    with pytest.raises(hvd.RoundelInternalError, match="before every pass of a step"):
        error_of(model)(hvd.rank()).backward()

    optimizer.zero_grad()
    optimizer.set_batch_weight(3)
    (model[0].bias.grad,) = torch.autograd.grad(error_of(model)(hvd.rank()), model[0].bias)
    with pytest.raises(ValueError, match="applies only to the next backward"):
        optimizer.step()
