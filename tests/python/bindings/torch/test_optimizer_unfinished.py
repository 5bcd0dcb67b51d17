"""Using gradients that are still in flight, or still local after a partial accumulation."""

import io
import time

import horovod.torch
import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import roundel.torch as hvd
from loops import SMALL_BUCKETS, batch, check, error_of, mlp, needs_scaler, sgd, shm


def clip_by_hand(model):
    norm = sum(p.grad.square().sum() for p in model.parameters()).sqrt()
    for parameter in model.parameters():
        parameter.grad.mul_(0.1 / norm)


def each_gradient(use):
    return lambda model: [use(p.grad) for p in model.parameters() if p.grad is not None]


def write_through_numpy(gradient):
    gradient.numpy()[...] **= 2


def assigning(compute):
    def use(model):
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.grad = compute(parameter.grad)

    return use


CLIPPING = [
    lambda model: clip_grad_norm_(model.parameters(), 0.1),
    lambda model: clip_grad_norm_(model.parameters(), 0.1, foreach=False),
    lambda model: clip_grad_value_(model.parameters(), 0.05),
    each_gradient(lambda gradient: gradient.data.clamp_(-0.05, 0.05)),
    each_gradient(lambda gradient: gradient.div_(3 + 0 * int(gradient.norm()))),
    each_gradient(lambda gradient: gradient.tanh_()),
    assigning(lambda gradient: gradient / 3),
]
OTHER_USES = [
    clip_by_hand,
    each_gradient(lambda gradient: gradient.view(-1).tanh_()),
    each_gradient(lambda gradient: torch.tanh(gradient, out=gradient)),
    each_gradient(write_through_numpy),
    lambda model: model.zero_grad(set_to_none=False),
    lambda model: torch.optim.Adam(model.parameters()).step(),
]


@shm(2, settings=SMALL_BUCKETS)
def test_any_use_of_a_gradient_in_flight_waits_for_it():
    for use in CLIPPING + OTHER_USES:

        def loop(job, use=use):
            model = mlp()
            optimizer = job.wrap(sgd(model), model)
            for step in range(3):
                optimizer.zero_grad(set_to_none=step != 2)
                time.sleep(0.002 * hvd.rank())
                job.backward(error_of(model, step))
                use(model)
                optimizer.step()
            return model

        check(loop, sync="step")
        check(loop, sync="step", op=hvd.Sum)


@needs_scaler
@shm(2, settings=SMALL_BUCKETS)
def test_the_alias_needs_no_synchronize_before_a_scaler_or_the_wrapped_optimizer():
    def loop(job):
        model = mlp()
        optimizer = plain = sgd(model)
        if job.is_distributed:
            optimizer = horovod.torch.DistributedOptimizer(plain, model.named_parameters())
        scaler = torch.amp.GradScaler("cpu")
        for step in range(5):
            model.zero_grad()
            error = error_of(model, step)
            loss = job.loss(lambda r: error(r) * (torch.inf if step == r == 1 else 1))  # noqa: B023
            scaler.scale(loss).backward()
            if step > 2:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        model.zero_grad()
        job.backward(error_of(model))
        plain.step()
        return model

    check(loop)


@shm(2, 3, settings=SMALL_BUCKETS)
def test_clipping_after_a_partial_accumulation_sees_the_reduced_gradients():
    for use in CLIPPING:
        for uses_no_sync in False, True:

            def loop(job, use=use, uses_no_sync=uses_no_sync):
                model = mlp()
                model.unused = nn.Parameter(batch(0))
                optimizer = job.wrap(sgd(model), model)
                for step, passes in enumerate([2, 3, 1]):
                    optimizer.zero_grad()
                    for index in range(passes):
                        # The last layer is unused on rank 0.
                        loss = lambda rank: error_of(model[: 3 if rank else 2], step, index)(rank)  # noqa: B023, E731
                        if uses_no_sync and index < 2:
                            with job.no_sync(optimizer):
                                job.backward(loss)
                        else:
                            job.backward(loss)
                    use(model)
                    optimizer.step()
                return model

            check(loop, backward_passes_per_step=1 if uses_no_sync else 3)


@shm(2)
def test_one_rank_alone_can_read_its_local_gradients():
    def loop(job):
        model = mlp()
        optimizer = job.wrap(sgd(model), model)
        for step in range(3):
            if hvd.rank() == 0:
                model.zero_grad()
                with job.no_sync(optimizer):
                    error_of(model, 9)(0).backward()
                (expected,) = torch.autograd.grad(error_of(model, 9)(0), model[0].weight)
                torch.save(model[0].weight.grad, file := io.BytesIO())
                saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
                torch.testing.assert_close(saved, expected)
                torch.testing.assert_close(model[0].weight.grad.norm(), expected.norm())
                assert repr(model[0].weight.grad) == repr(expected)
            hvd.barrier()
            model.zero_grad(set_to_none=step != 1)
            job.backward(error_of(model, step))
            optimizer.step()
        return model

    check(loop)


@shm(2)
def test_clipping_local_gradients_by_hand_is_refused_except_in_no_sync():
    torch.manual_seed(0)
    model = mlp()
    optimizer = hvd.DistributedOptimizer(sgd(model), backward_passes_per_step=2)
    for clip in (
        clip_by_hand,
        assigning(lambda gradient: gradient * (0.1 / gradient.norm().item())),
        assigning(lambda gradient: gradient.clamp(-0.1, 0.1)),
        each_gradient(lambda gradient: gradient.detach().copy_(gradient / gradient.norm())),
        each_gradient(lambda gradient: setattr(gradient, "data", gradient.data.sign())),
    ):
        error_of(model)(hvd.rank()).backward()
        with pytest.raises(RuntimeError, match=r"this rank's own.*synchronize\(\) first"):
            clip(model)
            optimizer.step()
        optimizer.zero_grad()
    error_of(model)(hvd.rank()).backward()
    with optimizer.no_sync():
        clip_by_hand(model)
    own = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    assert own.norm().item() == pytest.approx(0.1)
    optimizer.step()
    reduced = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    torch.testing.assert_close(reduced, hvd.allreduce(own))


@shm(2, settings=SMALL_BUCKETS)
def test_a_local_pass_after_a_reduced_one_shows_their_sum():
    def loop(job):
        model = mlp()
        optimizer = job.wrap(sgd(model), model)
        job.backward(error_of(model, 0))
        reduced = model[0].weight.grad.clone()
        with job.no_sync(optimizer):
            job.backward(error_of(model[:2], 1))
        if job.ranks == [0] or getattr(job, "options", {}).get("op") == hvd.Average:
            (own,) = torch.autograd.grad(error_of(model[:2], 1)(hvd.rank()), model[0].weight)
            torch.testing.assert_close(model[0].weight.grad.clone(), reduced + own)
        assigning(lambda gradient: gradient / 2)(model)
        optimizer.step()
        return model

    for op in hvd.Average, hvd.Sum:
        check(loop, op=op)


@shm(2, settings=SMALL_BUCKETS)
def test_gradients_that_are_cleared_in_flight_do_not_count():
    def loop(job):
        model = nn.Sequential(mlp(), mlp())
        optimizer = job.wrap(sgd(model), model)
        for step in range(6):
            job.backward(error_of(model, step, 9))
            (model if step % 2 else optimizer).zero_grad(set_to_none=step % 3 > 0)
            job.backward(error_of(model, step))
            model[1][2].weight.grad = None
            optimizer.step()
            model.zero_grad()
        return model

    check(loop, sync="step")


@shm(2)
def test_a_step_inside_a_hook_is_refused():
    model = mlp()
    optimizer = hvd.DistributedOptimizer(sgd(model))
    model[0].weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    with pytest.raises(RuntimeError, match=r"cannot step .* during backward\(\)"):
        model(batch(hvd.rank())).sum().backward()
