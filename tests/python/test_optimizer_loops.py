"""A single-process loop keeps its meaning, whatever it does between forward and step."""

import functools
import random
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

import roundel.torch as hvd
from harness import on_ranks
from loops import batch, check, error_of, mlp, plain_loop, sgd

shm = functools.partial(on_ranks, transports=("shm",))


def in_every_mode(loop):
    """Make a test of a loop, for both timings and for both averages and sums."""

    def test():
        for sync in "backward", "step":
            for op in hvd.Average, hvd.Sum:
                print(f"sync={sync} op={op}")
                check(loop, sync=sync, op=op)

    return shm(2, 3)(test)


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
        job.settle(optimizer)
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
            job.settle(optimizer)
            clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    return model


@in_every_mode
def test_unused_parameters(job):
    model = nn.ModuleList(mlp() for _ in range(4))
    optimizer = job.wrap(sgd(model), model)
    for step in range(4):
        optimizer.zero_grad()
        for index in range(2):
            job.backward(lambda rank: error_of(model[(rank * step + index) % 3], step)(rank))  # noqa: B023
        optimizer.step()
        assert all(parameter.grad is None for parameter in model[3].parameters())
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
def test_gan(job):
    generator, critic = mlp(), mlp()
    for_generator, for_critic = job.wrap(sgd(generator), generator), job.wrap(sgd(critic), critic)

    def fooled(rank):
        return error_of(nn.Sequential(generator, critic[: 3 - rank % 2]), 9)(rank)

    for step in range(4):
        (critic if step % 2 else for_critic).zero_grad()
        job.backward(error_of(critic, step))
        job.backward(lambda rank: critic(generator(batch(rank)).detach()).square().mean())
        for_critic.step()
        generator.zero_grad()
        job.backward(fooled)
        for_generator.step()
    critic.zero_grad()
    return nn.ModuleList([generator, critic])


@in_every_mode
def test_ranks_that_reach_different_optimizers(job):
    models = nn.ModuleList([mlp(), mlp()])
    optimizers = [job.wrap(sgd(model), model) for model in models]
    for step in range(3):
        models.zero_grad()
        job.backward(lambda rank: error_of(models[(rank + step) % 2], step)(rank))  # noqa: B023
        for optimizer in optimizers:
            optimizer.step()
    return models


@in_every_mode
def test_a_parameter_in_two_optimizers(job):
    model = mlp()
    optimizers = [job.wrap(sgd(model), model), job.wrap(sgd(model[0]))]
    for step in range(4):
        optimizers[0].zero_grad()
        job.backward(error_of(model, step))
        for optimizer in optimizers:
            optimizer.step()
        if step == 1:
            del optimizer, optimizers[1]
    return model


@in_every_mode
def test_unfreezing_and_new_groups(job):
    model = nn.Sequential(mlp(), mlp())
    model[0][0].requires_grad_(False)
    optimizer = job.wrap(sgd(model[0]), model[0])
    for step in range(4):
        model[0][0].requires_grad_(step in (1, 3))
        if step == 2:
            optimizer.add_param_group({"params": model[1].parameters(), "lr": 0.01})
        model.zero_grad()
        job.backward(error_of(model, step))
        job.settle(optimizer)
        clip_grad_norm_([p for group in optimizer.param_groups for p in group["params"]], 0.1)
        optimizer.step()
    return model


@in_every_mode
def test_channels_last_and_tied_weights(job):
    model = nn.Sequential(*(nn.Conv2d(3, 3, 3, padding=1) for _ in range(3)))
    model[2].weight = model[0].weight
    optimizer = job.wrap(sgd(model), model)
    model.to(torch.float64, memory_format=torch.channels_last)
    for step in range(2):
        optimizer.zero_grad()
        job.backward(lambda rank: error_of(model[: rank + 1], shape=(2, 3, 4, 4))(rank))
        optimizer.step()
        assert model[1].weight.grad.is_contiguous(memory_format=torch.channels_last), step
    return model


@in_every_mode
def test_checkpointing(job):
    model = nn.ModuleList([mlp(), mlp()])
    optimizer = job.wrap(sgd(model), model)

    def loss(rank, reentrant):
        # Every parameter is inside a checkpoint, and the ranks have different numbers of them.
        run = functools.partial(checkpoint, use_reentrant=reentrant)
        values = run(lambda x: run(model[0], x).tanh(), batch(rank).requires_grad_())
        for _ in range(rank + 1):
            values = run(model[1], values)
        return values.square().mean()

    for reentrant in True, True, False:
        optimizer.zero_grad()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About nested checkpoints.
            job.backward(functools.partial(loss, reentrant=reentrant))
        job.settle(optimizer)
        clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    return model


@in_every_mode
def test_gradient_penalty_and_backward_inputs(job):
    model = mlp()
    optimizer = job.wrap(sgd(model), model)

    def penalty(rank):
        loss = error_of(model)(rank)
        gradients = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        return loss + sum(gradient.square().sum() for gradient in gradients)

    for step in range(2):
        optimizer.zero_grad()
        job.backward(error_of(model, step))
        job.backward(penalty, inputs=list(model[0].parameters()))
        penalty(0)
        optimizer.step()
    return model


@in_every_mode
def test_create_graph(job):
    model = mlp()
    optimizer = job.wrap(sgd(model), model)
    for step in range(2):
        optimizer.zero_grad()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About the cycle that it makes.
            job.backward(error_of(model, step), create_graph=True)
        job.settle(optimizer)
        penalty = sum(parameter.grad.square().sum() for parameter in model.parameters())
        optimizer.zero_grad()
        penalty.backward()
        optimizer.step()
    return model


@in_every_mode
def test_gradients_assigned_by_the_program(job):
    model = mlp()
    optimizer = job.wrap(sgd(model), model)
    parameters = list(model.parameters())
    for step in range(4):
        gradients = torch.autograd.grad(job.loss(error_of(model, step)), parameters)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = parameter.grad.copy_(gradient) if step % 2 else gradient
        optimizer.step()
    return model


@in_every_mode
def test_gradients_that_share_memory(job):
    model = mlp()
    model.first, model.second, model.total = (nn.Parameter(batch(seed)) for seed in range(3))
    optimizer = job.wrap(sgd(model), model)
    parameters = list(model.parameters())

    def loss(rank):
        # Autograd gives one piece of memory to both offsets and to the layers under them.
        hidden = model(batch(rank, shape=(1, 5, 4)))
        hidden.register_hook(lambda _: hvd.barrier() if hasattr(job, "options") else None)
        shifted = hidden + model.first.unsqueeze(0) + model.second.unsqueeze(0)
        return shifted.square().mean() + model.total.sum() * rank

    job.backward(loss)
    optimizer.step()
    gradients = torch.autograd.grad(job.loss(loss), parameters)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    optimizer.step()
    return model


@in_every_mode
def test_gradients_in_a_flat_buffer(job):
    model = mlp()
    optimizer = job.wrap(sgd(model), model)
    sizes = [parameter.numel() for parameter in model.parameters()]
    flat = torch.zeros(sum(sizes), dtype=torch.float64)
    for parameter, part in zip(model.parameters(), flat.split(sizes), strict=True):
        parameter.grad = part.view_as(parameter)
    for step in range(2):
        flat.zero_()
        job.backward(error_of(model, step))
        job.settle(optimizer)
        flat /= flat.norm()
        optimizer.step()
    return model


@in_every_mode
def test_hooks_of_the_program(job):
    model = mlp()
    optimizer = job.wrap(sgd(model), model)

    def halve(parameter):
        parameter.grad.mul_(0.5)

    model[0].weight.register_post_accumulate_grad_hook(halve)
    model[2].weight.register_hook(lambda gradient: gradient * 3)
    for step in range(2):
        optimizer.zero_grad()
        job.backward(error_of(model, step))
        optimizer.step()
    return model


def failing(model):
    def fail(_gradient):
        raise MemoryError("half way")

    def loss(rank):
        hidden = model[:2](batch(rank))
        hidden.register_hook(fail)
        return model[2](hidden).sum()

    return loss


@in_every_mode
def test_an_exception_in_backward(job):
    model = mlp()
    optimizer = job.wrap(sgd(model), model)
    for step in range(3):
        with pytest.raises(MemoryError):
            job.backward(failing(model))
        (optimizer if step else model).zero_grad(set_to_none=step < 2)
        job.backward(error_of(model, step))
        job.settle(optimizer)
        clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    return model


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


@in_every_mode
def test_sparse_gradients(job):
    model = nn.ModuleList(nn.Embedding(9, 3, sparse=True, dtype=torch.float64) for _ in range(3))
    optimizer = job.wrap(torch.optim.SGD(model.parameters(), lr=0.1), model)

    def loss(rank):
        rows = torch.tensor([rank, 4, 4, 8 - rank])
        # The second table's gradient is dense on one rank, and the third is unused on it.
        other = model[1](rows) * model[2](rows) if rank else model[1].weight
        return model[0](rows).square().sum() + other.sin().sum()

    for passes in 1, 2:
        optimizer.zero_grad()
        for _ in range(passes):
            job.backward(loss)
        optimizer.step()
        assert model[0].weight.grad.is_sparse
    return model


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

    if torch.__version__ >= "2.4":  # Earlier ones scale and fuse only on GPUs.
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


@shm(3)
def test_random_loops():
    for seed in range(12):
        options = {
            "sync": ("backward", "step")[seed % 2],
            "op": (hvd.Average, hvd.Sum)[seed // 2 % 2],
            "backward_passes_per_step": 1 + seed % 3 // 2,
        }
        print(seed, options)
        check(functools.partial(random_loop, seed=seed), **options)
