"""References into an optimizer stay valid after its state is replaced."""

import copy

import horovod.torch
import torch
from torch import nn

import roundel.torch as hvd
from loops import shm


def trained(seed, steps=2, lr=None):
    torch.manual_seed(seed)
    model = nn.Linear(3, 2)
    groups = [{"params": [model.weight], "lr": torch.tensor(0.1 + seed)}, {"params": [model.bias]}]
    if lr is not None:
        groups[0]["lr"] = lr
    optimizer = torch.optim.Adam(groups, lr=0.5 + seed if lr is None else lr, foreach=False)
    for _ in range(steps + seed):
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        optimizer.step()
    return optimizer


def objects_of(optimizer):
    groups, states = optimizer.param_groups, list(optimizer.state.values())
    tensors = [tensor for state in states for tensor in state.values()]
    lists = [group["params"] for group in groups]
    return [groups, *groups, *lists, groups[0]["lr"], optimizer.state, *states, *tensors]


def assert_holds(optimizer, objects, expected):
    assert list(map(id, objects_of(optimizer))) == list(map(id, objects))
    torch.testing.assert_close(optimizer.state_dict()["state"], expected["state"], rtol=0, atol=0)
    assert optimizer.state_dict()["param_groups"] == expected["param_groups"]


class Wrapper(torch.optim.Optimizer):
    """Like Lookahead, it shares the inner optimizer's objects, and takes them again on loading."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.state = inner, inner.param_groups, inner.state

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)
        self.param_groups, self.state = self.inner.param_groups, self.inner.state


@shm(2)
def test_a_broadcast_keeps_groups_state_and_tensors():
    for wrap in lambda plain: plain, hvd.DistributedOptimizer, Wrapper:
        plain = trained(hvd.rank())
        objects, optimizer = objects_of(plain), wrap(plain)
        hvd.broadcast_optimizer_state(optimizer, 0)
        for each in plain, optimizer:
            assert_holds(each, objects, trained(0).state_dict())


@shm(2)
def test_the_alias_keeps_sharing_state_with_the_optimizer_that_it_wrapped():
    plain = trained(hvd.rank())
    objects, optimizer = objects_of(plain), horovod.torch.DistributedOptimizer(plain)
    horovod.torch.broadcast_optimizer_state(optimizer, 0)
    for each in plain, optimizer:
        assert_holds(each, objects, trained(0).state_dict())


@shm(2)
def test_an_elastic_state_keeps_the_objects_through_sync_and_restore():
    optimizer = trained(hvd.rank())
    objects, state = objects_of(optimizer), hvd.elastic.TorchState(optimizer=optimizer)
    state.sync()
    assert_holds(optimizer, objects, trained(0).state_dict())
    state.save()
    for _ in range(2):
        optimizer.step()
        optimizer.param_groups[0]["lr"].fill_(9)
        optimizer.param_groups[1].update(lr=9, added_since=True)
        state.restore()
        assert_holds(optimizer, objects, trained(0).state_dict())


@shm(2)
def test_tensors_that_cannot_hold_the_roots_values_are_replaced():
    expected = copy.deepcopy(trained(0).state_dict())
    optimizer = trained(0) if hvd.rank() == 0 else trained(1, lr=torch.tensor(0.7))
    weight, bias = (group["params"][0] for group in optimizer.param_groups)
    if hvd.rank() == 0:
        optimizer.param_groups[1]["lr"] = torch.tensor(0.5)
    else:
        optimizer.state[weight].update(
            exp_avg=torch.zeros(1).expand(2, 3), exp_avg_sq=torch.zeros(2, 3).double()
        )
        optimizer.state[bias].update(exp_avg=torch.zeros(5), exp_avg_sq=bias, extra=1)
    before = bias.detach().clone()
    hvd.broadcast_optimizer_state(optimizer, 0)
    assert_holds(optimizer, objects_of(optimizer), expected)
    assert torch.equal(bias, before)
