"""Replicas stay equal, or all ranks learn which parameter has diverged."""

import functools
import gc

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

import roundel.torch as hvd
from loops import (
    SMALL_BUCKETS,
    assert_same_bits,
    batch,
    check,
    error_of,
    mlp,
    needs_scaler,
    sgd,
    shm,
    snapshot,
)

WRAPPERS = [
    hvd.DistributedOptimizer,
    functools.partial(hvd.DistributedOptimizer, sync="step"),
    functools.partial(hvd.DistributedOptimizer, op=hvd.Adasum),
    hvd.ShardedOptimizer,
]


def train(model, optimizer, steps=1):
    for step in range(steps):
        optimizer.zero_grad()
        error_of(model, step)(hvd.rank()).backward()
        optimizer.step()


@shm(3)
def test_weights_are_compared_at_the_first_step():
    for wrap in WRAPPERS:
        torch.manual_seed(0)
        model = mlp()
        optimizer = wrap(sgd(model), model.named_parameters())
        with torch.no_grad():
            model[0].weight[5, 3] += 1e-15 * (hvd.rank() == 2)
        before = model[2].bias.detach().clone()
        with pytest.raises(hvd.RoundelInternalError, match=r"0\.weight' differ .* 0 and 2 at the"):
            train(model, optimizer)
        assert torch.equal(model[2].bias, before)


@shm(2)
def test_weights_are_compared_if_only_another_optimizer_steps():
    model = mlp()  # Each rank has another seed.
    distributed, plain = hvd.DistributedOptimizer(sgd(model)), sgd(model)
    with pytest.raises(hvd.RoundelInternalError, match="differ between ranks 0 and 1"):
        train(model, plain, 2)
    del distributed


@shm(2)
def test_master_weights_whose_gradients_are_refilled_through_data():
    def loop(job):
        model = mlp()
        optimizer = job.wrap(sgd(model), model)
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        for step in range(4):
            own = torch.autograd.grad(job.loss(error_of(model, step)), list(model.parameters()))
            for parameter, gradient in zip(model.parameters(), own, strict=True):
                parameter.grad.data.copy_(gradient)
            optimizer.step()
        return model

    check(loop)


@shm(2)
def test_the_comparison_accepts_correct_programs():
    for wrap in WRAPPERS[:2]:
        torch.manual_seed(hvd.rank())
        model = nn.Sequential(mlp(), mlp())
        model[0].requires_grad_(False)
        model.unused = nn.Parameter(batch(hvd.rank()))
        if hvd.rank():
            model[1][0].weight.data = model[1][0].weight.data.t().contiguous().t()
        optimizer = wrap(sgd(model), model.named_parameters())
        error_of(model)(hvd.rank()).backward()
        optimizer.synchronize()
        hvd.broadcast_parameters(model[1].state_dict(), 0)
        optimizer.step()
        train(model, optimizer, 3)
        # Local steps on purpose, after which the program averages the weights.
        optimizer.zero_grad()
        with optimizer.no_sync(), optimizer.skip_synchronize():
            error_of(model)(hvd.rank()).backward()
            optimizer.step()
        hvd.grouped_allreduce_([parameter.data for parameter in model[1].parameters()])
        hvd.broadcast_optimizer_state(optimizer, 0)
        train(model, optimizer, 3)


@shm(2)
def test_drift_is_found_and_named_within_one_checksum_rotation():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 700), nn.Linear(700, 900), nn.Linear(900, 4)).double()
    optimizer = hvd.DistributedOptimizer(
        torch.optim.SGD(model.parameters(), 0), model.named_parameters()
    )
    train(model, optimizer, 2)
    model[1].weight.data[811, 3] += hvd.rank()
    with pytest.raises(hvd.RoundelInternalError, match=r"1\.weight' differ .* after step \d+"):
        train(model, optimizer, 34)


@shm(2, 3)
def test_clipping_reduces_the_named_parameters_that_no_optimizer_holds():
    def loop(job, clears):
        model = mlp()
        optimizer = job.wrap(sgd(model[2]), model)
        for step in range(4):
            (model if clears else optimizer).zero_grad()
            loss = error_of(model, step)
            if job.backward(lambda rank: None if (rank, step) == (1, 2) else loss(rank)):  # noqa: B023
                clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        return model

    for sync in "backward", "step":
        for clears in True, False:
            check(functools.partial(loop, clears=clears), sync=sync)


@shm(2)
def test_parameters_that_are_local_on_purpose_stay_local():
    for has_optimizer in True, False:
        torch.manual_seed(0)
        model = nn.Sequential(mlp(), nn.Linear(4, 2 + hvd.rank(), dtype=torch.float64))
        shared = hvd.DistributedOptimizer(sgd(model[0]), model.named_parameters())
        local = sgd(model[1]) if has_optimizer else None
        for step in range(3):
            model.zero_grad()
            (expected,) = torch.autograd.grad(error_of(model, step)(hvd.rank()), model[1].bias)
            error_of(model, step)(hvd.rank()).backward()
            for part in [model] if has_optimizer else model:
                clip_grad_norm_(part.parameters(), 1e9)
            torch.testing.assert_close(model[1].bias.grad.clone(), expected)
            shared.step()
            if local:
                local.step()


@shm(2)
def test_clipping_by_a_norm_with_local_gradients_is_found():
    torch.manual_seed(0)
    model = mlp()
    optimizer, local = (
        hvd.DistributedOptimizer(sgd(model[2]), model.named_parameters()),
        sgd(model[0]),
    )
    with pytest.raises(hvd.RoundelInternalError, match=r"2\.(bias|weight)' differ .* clipping"):
        for step in range(2):
            model.zero_grad()
            error_of(model, step)(hvd.rank()).backward()
            clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()
            local.step()


@needs_scaler
@shm(3)
def test_join_gives_every_rank_the_weights_state_scheduler_and_scaler():
    def loop(job):
        model = mlp()
        optimizer = job.wrap(torch.optim.AdamW(model.parameters(), 0.01), model)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
        gc.collect()  # A rank that has not used its scaler yet must find only that one.
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        for epoch in range(2):
            ends = [0, 4, 2][:: 1 - 2 * epoch]
            for step in range(max(ends[rank] for rank in job.ranks)):
                optimizer.zero_grad()
                for index in range(2):
                    loss = error_of(model, epoch, step, index)
                    job.backward(lambda r: scaler.scale(loss(r)) if step < ends[r] else None)  # noqa: B023
                scaler.step(optimizer)
                scaler.update()
                schedule.step()
            if job.is_distributed:
                hvd.join()
        return model

    check(loop)
    check(loop, sync="step", op=hvd.Sum)


@shm(3, settings=SMALL_BUCKETS)
def test_a_rank_may_join_between_the_passes_of_a_step():
    def loop(job):
        model = mlp()
        optimizer = job.wrap(sgd(model), model)
        for step in range(4):
            optimizer.zero_grad()
            job.backward(error_of(model, step))
            if step == 3:
                if job.ranks == [0]:
                    break
                job.backward(lambda rank: error_of(model, 9)(rank) if rank else None)
            optimizer.step()
        if job.is_distributed:
            hvd.join()
        return model

    for sync in "backward", "step":
        for op in hvd.Average, hvd.Sum:
            check(loop, sync=sync, op=op)


@shm(3)
def test_join_with_adasum_and_on_a_process_set():
    pair = hvd.add_process_set([1, 2])
    torch.manual_seed(0)
    models = mlp(), mlp()
    of_pair = hvd.DistributedOptimizer(sgd(models[0]), process_set=pair)
    adasum = hvd.DistributedOptimizer(sgd(models[1]), op=hvd.Adasum)
    for _ in range(hvd.rank() + 1):
        train(models[0], of_pair)
        train(models[1], adasum)
    hvd.join()
    train(models[1], adasum, 2)
    hvd.check_replicas(models[1])
    if pair.included():
        assert_same_bits((snapshot(models[0]), of_pair.state_dict()["state"]), pair)


def fail(_gradient):
    raise MemoryError


@shm(2, settings=SMALL_BUCKETS)
def test_a_pass_that_fails_on_one_rank_is_dropped_entirely():
    def loop(job, depth, clears):
        model = nn.Sequential(*(nn.Linear(4, 4, dtype=torch.float64) for _ in range(4)))
        optimizer = job.wrap(sgd(model), model)
        for step in range(4):
            optimizer.zero_grad()
            if step != 2:
                job.backward(error_of(model, step))
            elif job.ranks == [1]:
                hidden = model[:depth](batch(1))
                hidden.register_hook(fail)
                with pytest.raises(MemoryError):
                    checkpoint(model[depth:], hidden, use_reentrant=True).sum().backward()
                if clears:
                    optimizer.zero_grad()
            # Otherwise a bucket was already sent, and all ranks drop the pass.
            elif job.ranks == [0] or depth == 4:
                job.backward(lambda rank: None if rank else error_of(model, step)(rank))  # noqa: B023
            optimizer.step()
        return model

    for sync in "backward", "step":
        for clears in True, False:
            for depth in 1, 4:
                check(functools.partial(loop, depth=depth, clears=clears), sync=sync)


@needs_scaler
@shm(2)
def test_a_rank_without_a_pass_follows_the_others_scaler():
    def loop(job):
        model = mlp()
        optimizer = job.wrap(sgd(model), model)
        scaler = torch.amp.GradScaler("cpu", growth_interval=10**6, backoff_factor=0.5)
        for step in range(3):
            optimizer.zero_grad()
            if step and job.ranks == [1]:
                optimizer.step()
                continue
            loss = lambda rank: error_of(model, step)(rank) * (torch.inf if step == 2 else 1)  # noqa: B023, E731
            job.backward(lambda rank: None if step and rank else scaler.scale(loss(rank)))  # noqa: B023
            scaler.step(optimizer)
            scaler.update()
        model.zero_grad()
        return model

    check(loop)
