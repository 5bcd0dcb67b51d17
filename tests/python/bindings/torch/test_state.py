"""Broadcasts of weights and of optimizer state."""

import copy
import functools
import threading

import pytest
import torch
from torch import nn

import roundel.torch as hvd
from harness import on_ranks
from loops import batch, check, error_of, mlp, sgd, shm

assert_equal = functools.partial(torch.testing.assert_close, rtol=0, atol=0)


def varied_model(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv2d(2, 2, 3), nn.BatchNorm2d(2), nn.Conv2d(2, 2, 3))
    model[2].weight = model[0].weight
    model.register_buffer("mask", torch.rand(9) < 0.5)
    for _ in range(seed):
        model(torch.randn(2, 2, 6, 6))
    return model.to(memory_format=torch.channels_last)


@on_ranks(3)
def test_broadcast_parameters():
    expected, model = varied_model(1), varied_model(hvd.rank())
    hvd.broadcast_parameters(model.state_dict() | {"_extra_state": {}}, root_rank=1)
    assert_equal(model.state_dict(), expected.state_dict())
    for form in nn.Module.named_parameters, nn.Module.parameters, lambda m: list(m.parameters()):
        model = varied_model(hvd.rank())
        hvd.broadcast_parameters(form(model), 1)
        assert_equal(list(model.parameters()), list(expected.parameters()))


def trained(make, steps):
    torch.manual_seed(0)
    model = mlp()
    optimizer = make(model.parameters())

    def closure():
        optimizer.zero_grad()
        loss = error_of(model)(0)
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)
    return model, optimizer, closure


@shm(3)
def test_optimizers_continue_from_the_roots_state():
    for name in "Adadelta", "Adagrad", "AdamW", "ASGD", "LBFGS", "NAdam", "RMSprop", "Rprop":
        make = functools.partial(getattr(torch.optim, name), lr=0.01)
        expected = trained(make, 3)[0]
        is_root = hvd.rank() == 2
        model, optimizer, closure = trained(
            make if is_root else functools.partial(make, lr=0.5), hvd.rank()
        )
        hvd.broadcast_parameters(model.state_dict(), 2)
        hvd.broadcast_optimizer_state(optimizer, 2)
        optimizer.step(closure)
        assert_equal(model.state_dict(), expected.state_dict(), msg=name)


@on_ranks(2)
def test_a_checkpoint_on_the_root_only():
    def loop(job):
        make = functools.partial(torch.optim.AdamW, weight_decay=0.3)
        saved_model, saved_optimizer, _ = trained(make, 2)
        model = mlp()
        optimizer = job.wrap(torch.optim.AdamW(model.parameters()), model)
        if 0 in job.ranks:
            model.load_state_dict(saved_model.state_dict())
            optimizer.load_state_dict(saved_optimizer.state_dict())
        if job.is_distributed:
            hvd.broadcast_parameters(model.state_dict(), 0)
            hvd.broadcast_optimizer_state(optimizer, 0)
        for step in range(2):
            job.backward(error_of(model, step))
            optimizer.step()
            optimizer.zero_grad()
        return model

    check(loop)


@shm(2)
def test_a_fresh_optimizer():
    model = nn.ModuleList([mlp(), nn.Embedding(3, 2, sparse=True)])
    model[0][0].requires_grad_(False)
    weights = copy.deepcopy(model.state_dict())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1 + hvd.rank())
    hvd.broadcast_optimizer_state(optimizer, 0, model)
    assert optimizer.param_groups[0]["lr"] == 0.1 and not optimizer.state
    assert all((p.grad is not None) == p.requires_grad for p in model.parameters())
    assert model[1].weight.grad.is_sparse
    assert_equal(model.state_dict(), weights)


@shm(1, 2)
def test_placeholder_gradients_do_not_make_a_parameter_used():
    def loop(job):
        model = nn.ModuleList([mlp(), mlp(), mlp()])
        optimizer = job.wrap(sgd(model), model)
        if job.is_distributed:
            hvd.broadcast_optimizer_state(optimizer, 0)
        job.backward(lambda rank: error_of(model[rank])(rank))
        optimizer.step()
        return model

    check(loop)
    check(loop, sync="step", op=hvd.Sum)


@shm(2)
def test_unusual_state_keeps_its_types():
    model = mlp(torch.bfloat16)
    optimizer, weight = sgd(model), model[0].weight
    state = {
        "master": batch(1, dtype=torch.float32).t(),
        "count": torch.tensor(3),
        "sparse": torch.eye(3).bfloat16().to_sparse(),
        "nested": [1, 2.5, None, (True,)],
    }
    if hvd.rank() == 0:
        optimizer.state[weight] = state
        optimizer.param_groups[0] |= {"label": "all", "lr": torch.tensor(0.25)}
    hvd.broadcast_optimizer_state(optimizer, 0)
    assert_equal(optimizer.state[weight], state)
    assert optimizer.param_groups[0]["label"] == "all"
    assert_equal(optimizer.param_groups[0]["lr"], torch.tensor(0.25))


@shm(2)
def test_mistakes_are_errors_on_every_rank():
    model, rank = mlp(), hvd.rank()
    for params in 3, model, model[0].weight, [("name", 3)]:
        with pytest.raises(ValueError, match="params must"):
            hvd.broadcast_parameters(params, 0)
    with pytest.raises(hvd.RoundelInternalError, match=r"rank 0 has 2\.bias where rank 1 has noth"):
        hvd.broadcast_parameters(model[: 3 - rank].state_dict(), 0)
    with pytest.raises(hvd.RoundelInternalError, match="bias"):
        hvd.broadcast_parameters(nn.Linear(2, 2 + rank).state_dict(), 0)
    with pytest.raises(hvd.RoundelInternalError, match=r"4 parameters.*2 parameters"):
        hvd.broadcast_optimizer_state(sgd(model[: 3 - rank]), 0)
    with pytest.raises(ValueError, match="root"):
        hvd.broadcast_optimizer_state(sgd(model), 2)
    optimizer = sgd(model)
    optimizer.param_groups[0]["lock"] = threading.Lock()
    with pytest.raises((TypeError, hvd.RoundelInternalError), match="pickle"):
        hvd.broadcast_optimizer_state(optimizer, 0)
    hvd.broadcast_parameters(model.state_dict(), 0)


@shm(2)
def test_a_dict_without_tensors_is_refused():
    with pytest.raises(ValueError, match=r"no tensors.*'model'"):
        hvd.broadcast_parameters({"model": mlp().state_dict()}, 0)
    hvd.broadcast_parameters(nn.Tanh().state_dict(), 0)


@shm(2)
def test_broadcast_expanded_buffers():
    ids = (torch.arange(4) + hvd.rank()).expand(2, -1)
    state = {"everywhere": ids, "on the root": ids.clone() if hvd.rank() else ids}
    hvd.broadcast_parameters(state, 0)
    assert_equal(list(state.values()), [torch.arange(4).expand(2, -1)] * 2)
    if hvd.rank() == 0:
        hvd.broadcast_parameters([torch.arange(8).view(2, 4)], 0)
    else:
        with pytest.raises(ValueError, match="cannot hold the root's values"):
            hvd.broadcast_parameters([ids], 0)
