"""The optimizer under PyTorch's less usual modes, and with its less usual gradients."""

import functools
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

import roundel.torch as hvd
import sharding
from loops import SMALL_BUCKETS, batch, check, error_of, mlp, sgd, shm


def clipped_step(job, model, optimizer, loss):
    optimizer.zero_grad()
    job.backward(loss)
    clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()


@pytest.mark.skipif(torch.__version__ < "2.4", reason="this PyTorch cannot swap parameters")
@shm(2, settings=SMALL_BUCKETS)
def test_parameters_that_are_swapped_keep_their_hooks():
    def loop(job):
        model = mlp(torch.float32)
        optimizer = job.wrap(torch.optim.SGD(model.parameters(), 0.1), model)
        model.double()
        for step in range(3):
            model.load_state_dict({key: value * 0.9 for key, value in model.state_dict().items()})
            clipped_step(job, model, optimizer, error_of(model, step))
            if isinstance(job, sharding.Sharded):
                optimizer.zero_grad()
            model.float().double()
        return model, optimizer

    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        check(lambda job: loop(job)[0], 1e-6)
        sharding.check(loop, 1e-6)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


@shm(2)
def test_a_lazy_module_is_reduced_in_its_first_pass():
    def loop(job):
        model = nn.Sequential(nn.LazyLinear(3, dtype=torch.float64))
        optimizer = job.wrap(sgd(model), model)
        for step in range(2):
            clipped_step(job, model, optimizer, error_of(model, step))
        return model, optimizer

    check(lambda job: loop(job)[0])
    sharding.check(loop)


@pytest.mark.skipif(torch.__version__ < "2.10", reason="this PyTorch lacks these modes")
@pytest.mark.parametrize("mode", [None, "compiled_autograd", "trace_autograd_ops"])
@shm(2, settings=SMALL_BUCKETS)
def test_gradients_are_reduced_when_a_compiled_backward_returns(mode):
    def loop(job):
        model = mlp()
        optimizer = job.wrap(sgd(model), model)
        ranks = job.ranks

        def backward(inputs):
            (model(inputs) - 1).square().mean().backward()
            return model[0].bias.grad * 1

        if job.is_distributed:
            backward = torch.compile(backward, backend="aot_eager")
        for step in range(3):
            optimizer.zero_grad()
            seen = backward(torch.cat([batch(rank, step) for rank in ranks]))
            assert torch.equal(seen, model[0].bias.grad)
            clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        return model

    torch._dynamo.reset()
    with torch._dynamo.config.patch({mode: True} if mode else {}), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About the graph breaks.
        check(loop)


@shm(2)
def test_any_gradient_that_one_process_can_step_with():
    uses = [
        (torch.complex128, lambda x, w: x.to(w.dtype) @ w.conj()),
        (torch.complex128, lambda x, w: x.to(w.dtype) @ w.mH),
        (torch.complex128, lambda x, w: (x[:, None] * w.conj()).sum(-1) * 1j),
        (torch.complex128, lambda x, w: x @ w.conj().imag),
        (torch.float64, lambda x, w: x @ torch._neg_view(w)),
        (torch.float64, lambda x, w: x.sum() * w.sum()),
    ]

    def loop(job, dtype, use):
        model = nn.ParameterList([batch(0, shape=(4, 4), dtype=dtype)])
        optimizer = job.wrap(torch.optim.SGD(model.parameters(), 0.01), model)
        for step in range(4):
            optimizer.zero_grad()
            loss = lambda rank: (use(batch(rank, step), model[0]) - 1).abs().square().mean()  # noqa: B023, E731
            if step % 2:
                (model[0].grad,) = torch.autograd.grad(job.loss(loss), model[0])
            else:
                job.backward(loss)
            optimizer.step()
        optimizer.zero_grad()
        return model, optimizer

    for dtype, use in uses:
        own = functools.partial(loop, dtype=dtype, use=use)
        check(lambda job, own=own: own(job)[0])
        sharding.check(own)


@shm(2)
def test_sparse_parameters_and_complex32():
    eye = torch.eye(3, dtype=torch.float64)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About their being experimental.
        for convert in torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr, torch.Tensor.chalf:
            parameter = nn.Parameter(convert(eye))
            optimizer = hvd.DistributedOptimizer(torch.optim.SGD([parameter], 1))
            parameter.grad = convert(eye * hvd.rank())
            optimizer.synchronize()
            assert (parameter.grad.layout, parameter.grad.dtype) == (
                parameter.layout,
                parameter.dtype,
            )
            assert torch.equal(parameter.grad.to_dense().cdouble().real, eye / 2)
