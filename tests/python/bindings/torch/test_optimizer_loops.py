"""Distributed training matches one process, however the loop arranges its passes and steps."""

import functools
import random

import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

import roundel.torch as hvd
from harness import on_ranks
from loops import (
    SMALL_BUCKETS,
    batch,
    check,
    error_of,
    in_every_mode,
    mlp,
    needs_scaler,
    plain_loop,
    sgd,
    shm,
)


@on_ranks(1, 2, 3)
def test_plain_loop():
    check(plain_loop)
    check(plain_loop, sync="step")


@in_every_mode
def test_clipping_and_skipped_steps(job):
    model = mlp()
    optimizer = job.wrap(sgd(model), model)
    for step in range(5):
        optimizer.zero_grad(set_to_none=step % 2 == 0)
        job.backward(error_of(model, step))
        if step == 1:
            continue
        job.finish_gradients(optimizer)
        clip_grad_norm_(model.parameters(), 0.1)
        if step != 3:
            optimizer.step()
    return model


@in_every_mode
def test_any_number_of_passes(job):
    model = mlp()
    optimizer = job.wrap(sgd(model), model)
    for step, passes in enumerate([2, 0, 3, 1]):
        model.zero_grad(set_to_none=step != 2)
        for index in range(passes):
            job.backward(error_of(model, step, index))
        optimizer.step()
    return model


@in_every_mode
def test_gradients_that_are_never_cleared(job):
    model = mlp()
    optimizer = job.wrap(sgd(model), model)
    for step in range(4):
        job.backward(error_of(model if step % 2 == 0 else model[:2], step))
        optimizer.step()
    return model


@in_every_mode
def test_no_sync(job):
    model = mlp()
    optimizer = job.wrap(sgd(model), model)
    for step in range(3):
        optimizer.zero_grad()
        job.backward(error_of(model, step, 0))
        with job.no_sync(optimizer):
            job.backward(error_of(model, step, 1))
        if step:
            job.backward(error_of(model[:2], step, 2))
            job.finish_gradients(optimizer)
            clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    return model


@in_every_mode
def test_ranks_that_skip_passes(job):
    model = mlp()
    optimizer = job.wrap(sgd(model), model)
    for step in range(4):
        optimizer.zero_grad(set_to_none=step < 2)
        for index in range(2):
            loss = error_of(model, step, index)
            job.backward(lambda rank: loss(rank) if index < (rank + step) % 3 else None)  # noqa: B023
        optimizer.step()
    return model


@shm(2, 3)
def test_a_rank_that_skips_backward_gets_the_clipped_gradients():
    def loop(job):
        model = mlp()
        optimizer = job.wrap(sgd(model), model)
        for step in range(3):
            optimizer.zero_grad()
            loss = error_of(model, step)
            if job.backward(lambda rank: None if rank == step else loss(rank)):  # noqa: B023
                clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        return model

    check(loop)
    check(loop, op=hvd.Sum)


@in_every_mode
def test_closures(job):
    model = mlp()
    lbfgs = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")
    for optimizer in job.wrap(lbfgs, model), job.wrap(sgd(model), model):

        def closure(optimizer=optimizer):
            optimizer.zero_grad()
            return job.backward(error_of(model))

        loss = optimizer.step(closure)
        optimizer.step(closure=lambda: closure().item())
        model[0].bias.data += loss.detach()
    return model


@needs_scaler
@shm(2, 3)
def test_grad_scaler():
    def loop(job, fused):
        model = mlp(torch.float32)
        optimizer = job.wrap(torch.optim.AdamW(model.parameters(), lr=0.01, fused=fused), model)
        scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
        for step in range(4):
            optimizer.zero_grad()
            error = error_of(model, step, dtype=torch.float32)
            loss = job.loss(lambda r: error(r) * (torch.inf if step == r == 1 else 1))  # noqa: B023
            scaler.scale(loss).backward()
            if step == 2:
                scaler.unscale_(optimizer)
                clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 512
        return model

    check(functools.partial(loop, fused=False), 1e-4)
    check(functools.partial(loop, fused=True), 1e-4)


def random_loop(job, seed):
    models = nn.ModuleList([nn.ModuleList([mlp(), mlp()]) for _ in range(2)])
    blocks = [*models[0], *models[1]]
    optimizers = [job.wrap(sgd(model), model) for model in models]
    plan = random.Random(seed)
    for step in range(5):
        for index in range(plan.randrange(4)):
            paths = [plan.choices(blocks, k=plan.randrange(3)) for _ in range(hvd.size())]

            def loss(rank, paths=paths, seed=(step, index)):
                values = batch(rank, *seed).requires_grad_()
                for block in paths[rank]:
                    values = checkpoint(block, values, use_reentrant=seed[1] == 1)
                return values.square().mean() if paths[rank] else None

            if plan.random() < 0.3:
                with job.no_sync(plan.choice(optimizers)):
                    job.backward(loss)
            else:
                job.backward(loss)
        for optimizer in optimizers:
            optimizer.step()
        for optimizer in optimizers:
            if plan.random() < 0.8:
                optimizer.zero_grad(set_to_none=plan.random() < 0.5)
    return models


@shm(3, settings=SMALL_BUCKETS)
def test_random_loops_of_two_optimizers():
    for seed in range(12):
        options = {
            "sync": ("backward", "step")[seed % 2],
            "op": (hvd.Average, hvd.Sum)[seed // 2 % 2],
            "backward_passes_per_step": 1 + seed % 3 // 2,
        }
        print(seed, options)
        check(functools.partial(random_loop, seed=seed), **options)
