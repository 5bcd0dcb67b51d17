"""Distributed training matches one process, whatever the parameters and optimizers are."""

import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

from loops import batch, error_of, in_every_mode, mlp, sgd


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
        job.finish_gradients(optimizer)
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
