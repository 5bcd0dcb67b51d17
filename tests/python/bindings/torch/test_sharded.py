"""ShardedOptimizer gives the same weights and state as one process on the combined batch."""

import functools
import inspect

import pytest
import torch
from torch import nn, optim
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.utils.checkpoint import checkpoint

import roundel.torch as hvd
from compressed import SEPARATE_HOSTS
from loops import SMALL_BUCKETS, batch, error_of, mlp, sgd, shm
from sharding import Sharded, check, train

OPTIMIZERS = [
    *(optim.Adadelta, optim.Adagrad, optim.Adam, optim.Adamax, optim.ASGD),
    *(optim.NAdam, optim.RAdam, optim.Rprop),
    functools.partial(optim.AdamW, amsgrad=True, foreach=True),
    functools.partial(optim.RMSprop, centered=True, momentum=0.5),
    functools.partial(optim.SGD, lr=0.1),
]


def in_both_ops(loop):
    """Make a test of a loop. On three ranks, the shards of some parameters differ in size."""

    def test():
        for op in hvd.Average, hvd.Sum:
            print(f"op={op}")
            check(loop, op=op)

    return shm(3, settings=SMALL_BUCKETS)(test)


def wrapped(job, model, make=None):
    return model, job.wrap(make(model.parameters()) if make else sgd(model), model)


@shm(1, 2, 3)
def test_pytorchs_optimizers():
    for make in OPTIMIZERS:
        print(make)
        check(lambda job, make=make: train(job, *wrapped(job, mlp(), make)))


class Lion(optim.Optimizer):
    """A third-party optimizer in an old style: it assigns to `.data`, and counts in an int."""

    def __init__(self, params, lr=0.01):
        super().__init__(params, {"lr": lr})

    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p]
                state["count"] = state.get("count", 0) + 1
                state["mean"] = 0.9 * state.get("mean", 0) + 0.1 * p.grad.data
                p.data = p.data - group["lr"] * state["mean"].sign()


class Subclass(optim.Adam):
    def step(self, closure=None):
        return super().step(closure)


@shm(2)
def test_other_optimizers():
    optim.Adam(mlp().parameters())  # From now on, its step runs the hooks too.
    for make in Lion, Subclass:
        check(lambda job, make=make: train(job, *wrapped(job, mlp(), make)))


@in_both_ops
def test_groups_schedulers_and_hooks(job):
    model = mlp()
    groups = [{"params": model[0].weight, "weight_decay": 0.5}, {"params": model[0].bias}]
    optimizer = optim.AdamW(groups, lr=0.1)
    before = optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 2)
    seen = []
    optimizer.register_step_pre_hook(lambda *_: seen.append(model[0].weight.detach().clone()))
    optimizer = job.wrap(optimizer)
    optimizer.register_step_post_hook(lambda *_: seen.append(model[0].weight.detach().clone()))
    for step in range(2):
        train(job, model, optimizer, [step])
        before.step()
    model.zero_grad()
    optimizer.add_param_group({"params": model[2].parameters(), "lr": 0.2})
    after = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for step in range(2):
        train(job, model, optimizer, [step])
        after.step()
    model.register_buffer("seen", torch.stack(seen))
    return model, optimizer


@in_both_ops
def test_clipping(job):
    model, optimizer = wrapped(job, nn.Sequential(mlp(), nn.Linear(4, 1).double()))
    norms = []
    for step, order in enumerate([2, 1, torch.inf, 3.5]):
        model.zero_grad(set_to_none=step % 2)
        job.backward(error_of(model, step))
        norms.append(clip_grad_norm_(model.parameters(), 0.1, order))
        clip_grad_value_(model.parameters(), 0.02)
        optimizer.step()
    model.register_buffer("norms", torch.stack(norms))
    return model, optimizer


@in_both_ops
def test_accumulation(job):
    model, optimizer = wrapped(job, mlp())
    for step in range(3):
        optimizer.zero_grad(set_to_none=step % 2)
        job.backward(error_of(model, step, 0))
        clip_grad_norm_(model.parameters(), 0.1)
        torch.autograd.grad(error_of(model)(0), list(model.parameters()))
        with job.no_sync(optimizer):
            job.backward(error_of(model, step, 1))
        if step:  # The first step has to reduce what is left.
            job.backward(
                lambda rank: error_of(
                    model[2] if rank else model[0], 2, shape=(5, 6 if rank else 4)
                )(rank)
            )
        optimizer.step()
    return model, optimizer


@shm(2)
def test_backward_passes_per_step():
    def loop(job):
        model, optimizer = wrapped(job, mlp())
        for step in range(6):
            job.backward(error_of(model, step))
            if step % 3 == 2:
                optimizer.step()
                model.zero_grad()
        return model, optimizer

    check(loop, backward_passes_per_step=3)


@in_both_ops
def test_unused_frozen_and_tied_parameters(job):
    layers = nn.ModuleList(nn.Linear(4, 4).double() for _ in range(5))
    layers[1].weight = layers[0].weight
    layers[2].requires_grad_(False)
    model, optimizer = wrapped(job, layers)
    for step in range(4):
        layers[2].requires_grad_(step > 1)
        optimizer.zero_grad()
        used = nn.Sequential(*layers[:3]), nn.Sequential(*layers[:4])
        job.backward(lambda rank, step=step, used=used: error_of(used[rank == step], step)(rank))
        optimizer.step()
    return model, optimizer


@in_both_ops
def test_a_rank_that_skips_backward(job):
    model, optimizer = wrapped(job, mlp())
    for step in range(3):
        optimizer.zero_grad()
        job.backward(lambda rank, step=step: None if rank == step else error_of(model, step)(rank))
        if step:
            getattr(optimizer, "synchronize", list)()
            clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    return model, optimizer


@in_both_ops
def test_closures_and_checkpoints(job):
    model, optimizer = wrapped(job, mlp())

    def twice(x):
        x = checkpoint(model, x.requires_grad_(), use_reentrant=True)
        return checkpoint(model, x, use_reentrant=True)

    def closure():
        optimizer.zero_grad()
        return job.backward(error_of(twice))

    losses = [optimizer.step(closure), optimizer.step(closure=closure)]
    model.register_buffer("losses", torch.stack(losses).detach())
    return model, optimizer


class Odd(nn.Module):
    """Parameters of every layout, with fewer elements than ranks, and of several dtypes."""

    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(2, 5, 2).to(torch.float64, memory_format=torch.channels_last)
        self.others = nn.ParameterList(
            [
                batch(1, shape=(5, 4)).t(),
                batch(2, shape=(5, 8))[:, ::2],
                *(batch(3, shape=shape) for shape in [(), (1,), (2, 1), (0, 3)]),
                batch(4, dtype=torch.complex128),
                batch(5, dtype=torch.float32),
            ]
        )

    def forward(self, x):
        factor = sum((other * x.mean()).abs().sum() for other in self.others)
        return self.convolution(x) * factor / 50


@shm(3)
def test_layouts_and_dtypes():
    def loop(job):
        model, optimizer = wrapped(job, Odd(), optim.AdamW)
        places = [(p.data_ptr(), p.stride()) for p in model.parameters()]
        train(job, model, optimizer, shape=(3, 2, 4, 4))
        assert places == [(p.data_ptr(), p.stride()) for p in model.parameters()]
        optimizer.zero_grad()
        model.convolution.to(memory_format=torch.contiguous_format)
        optimizer.load_state_dict(optimizer.state_dict())
        return train(job, model, optimizer, shape=(3, 2, 4, 4))

    check(loop, tolerance=1e-6)


@shm(2, settings=SEPARATE_HOSTS)
def test_half_precision():
    def loop(job, dtype):
        return train(job, *wrapped(job, mlp(dtype)), dtype=dtype)

    check(functools.partial(loop, dtype=torch.bfloat16), tolerance=0.03)
    for compression in hvd.Compression.fp16, hvd.Compression.bf16:
        check(functools.partial(loop, dtype=torch.float32), 0.01, compression=compression)


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="no GradScaler for CPUs")
@shm(3)
def test_an_overflow_in_one_shard_is_seen_by_all_scalers():
    def loop(job, fused):
        make = functools.partial(optim.AdamW, lr=0.01, fused=fused)
        model, optimizer = wrapped(job, mlp(torch.float32), make)
        scaler = torch.amp.GradScaler("cpu")
        for step in range(6):

            def loss(rank, step=step):
                spike = torch.inf if (rank, step % 3) == (1, 1) else 0
                error = error_of(model, step, dtype=torch.float32)(rank)
                return scaler.scale(error + model[0].bias[0] * spike)

            optimizer.zero_grad()
            job.backward(loss)
            if step < 3:
                scaler.unscale_(optimizer)
                clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2**14
        return model, optimizer

    for fused in {False, "fused" in inspect.signature(optim.SGD).parameters}:
        check(functools.partial(loop, fused=fused), tolerance=1e-5)


@shm(2)
def test_skip_nonfinite():
    torch.manual_seed(0)
    model, optimizer = wrapped(Sharded({"skip_nonfinite": 3}), mlp())
    before = [p.detach().clone() for p in model.parameters()]
    (error_of(model)(hvd.rank()) + model[0].bias[0] * (torch.nan if hvd.rank() else 0)).backward()
    with pytest.warns(RuntimeWarning, match="0.bias' is not finite: the input of rank 1"):
        optimizer.step()
    assert optimizer.skipped_steps == 1
    assert all(map(torch.equal, before, model.parameters()))


@shm(3)
def test_process_sets():
    pair = hvd.add_process_set([0, 2])

    def loop(job):
        return train(job, *wrapped(job, mlp(), optim.Adam))

    if pair.included():
        check(loop, process_set=pair)
    else:
        _, optimizer = loop(Sharded({"process_set": pair}))
        assert optimizer.shard_state_dict()["size"] == 1
    hvd.barrier()


@shm(2)
def test_sparse_gradients_as_dense():
    def loop(job):
        model = nn.Embedding(5, 3, sparse=isinstance(job, Sharded)).double()
        optimizer = job.wrap(sgd(model))
        for step in range(2):
            job.backward(lambda rank, step=step: model(torch.tensor([rank, step])).square().sum())
            optimizer.step()
        return model, optimizer

    check(loop, sparse_as_dense=True)


@shm(3)
def test_a_gradient_acts_as_the_whole_or_raises():
    weights = nn.Parameter(batch(0, shape=(2, 2)).t())
    lone = nn.Parameter(batch(1, shape=(1,)))
    optimizer = hvd.ShardedOptimizer(optim.SGD([weights, lone], lr=1))
    ((weights.square().sum() + lone.square().sum()) * hvd.rank() / 2).backward()
    uses = [
        *(torch.norm, torch.sum, torch.mean, torch.min, torch.max),
        lambda g: g.data.norm(1),
        lambda g: g.isfinite().all(),
        lambda g: g.isnan().any(),
        lambda g: (g.float() * 2 + g).abs().max(),
        lambda g: g.clone().add_(torch.ones(g.shape[-1]), alpha=2).sum(),
    ]
    for parameter in weights, lone:
        torch.testing.assert_close(parameter.grad.gather(), parameter.detach())
        for use in uses:
            torch.testing.assert_close(use(parameter.grad), use(parameter.detach()))
    for misuse in torch.flatten, weights.data.add_, lambda g: g[0], lambda g: g.norm(dim=0):
        with pytest.raises(RuntimeError, match="divided among the ranks"):
            misuse(weights.grad)
    optimizer.step()
    assert weights.abs().max() < 1e-15
