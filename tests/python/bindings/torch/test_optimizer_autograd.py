"""Distributed training matches one process, however the loop makes and handles its gradients."""

import functools
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

import roundel.torch as hvd
from loops import batch, error_of, in_every_mode, mlp, sgd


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
        job.finish_gradients(optimizer)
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
        job.finish_gradients(optimizer)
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
        # Autograd gives the same memory to both offsets and to the layers below them.
        hidden = model(batch(rank, shape=(1, 5, 4)))
        hidden.register_hook(lambda _: hvd.barrier() if job.is_distributed else None)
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
        job.finish_gradients(optimizer)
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
        job.finish_gradients(optimizer)
        clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    return model
