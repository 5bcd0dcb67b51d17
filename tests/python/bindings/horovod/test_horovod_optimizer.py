"""The alias's optimizer in cases where Horovod's fails, so that there is nothing to compare."""

import copy

import horovod.torch as hvd
import pytest
import torch
from torch import nn, optim

from harness import on_ranks

on_two = on_ranks(2, transports=("shm",))


def seeded_model():
    torch.manual_seed(0)
    return nn.Linear(3, 2).double(), torch.randn(4, 3, dtype=torch.float64)


@on_two
def test_closures_that_call_backward():
    for kind in optim.LBFGS, optim.Adam:
        alone, batch = seeded_model()
        shared = copy.deepcopy(alone)
        wrapped = hvd.DistributedOptimizer(kind(shared.parameters(), 0.1))
        for model, optimizer, rows in (
            (alone, kind(alone.parameters(), 0.1), batch),
            (shared, wrapped, batch[hvd.rank() :: 2]),
        ):

            def closure(model=model, optimizer=optimizer, rows=rows):
                optimizer.zero_grad()
                loss = (model(rows) - 1).square().mean()
                loss.backward()
                return loss

            for _ in range(2):
                optimizer.step(closure)
        torch.testing.assert_close(shared.state_dict(), alone.state_dict())


@on_two
def test_a_checkpoint_on_the_root_keeps_the_replicas_and_their_schedulers():
    model, batch = seeded_model()
    original = optim.AdamW(model.parameters(), 0.5)
    schedule = optim.lr_scheduler.ExponentialLR(original, 0.5)
    optimizer = hvd.DistributedOptimizer(original)
    if hvd.rank() == 0:
        earlier = optim.AdamW(copy.deepcopy(model).parameters(), 0.25)
        for parameter in earlier.param_groups[0]["params"]:
            parameter.grad = torch.ones_like(parameter)
        earlier.step()
        optimizer.load_state_dict(earlier.state_dict())
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    assert torch.equal(model.weight, seeded_model()[0].weight)

    model(batch[hvd.rank()]).sum().backward()
    optimizer.step()
    with pytest.warns(UserWarning, match="before `optimizer.step"):
        schedule.step()
    assert optimizer.param_groups[0]["lr"] == 0.125
    assert optimizer.state[model.weight]["step"] == 2
    first, second = hvd.allgather(model.weight.detach()[None])
    assert torch.equal(first, second)


@on_two
def test_a_parameter_that_is_unfrozen_later_is_reduced():
    model, _ = seeded_model()
    model.bias.requires_grad_(False)
    optimizer = hvd.DistributedOptimizer(optim.SGD(model.parameters(), 0.1))
    model.bias.requires_grad_(True)
    (model.bias.sum() * hvd.rank()).backward()
    optimizer.synchronize()
    assert model.bias.grad.tolist() == [0.5, 0.5]
    assert not model.weight.grad.any()
