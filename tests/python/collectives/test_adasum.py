"""Adasum, as a collective and in the optimizer, against its formula."""

import copy

import numpy as np
import pytest
import torch

import roundel.numpy
import roundel.torch as hvd
from harness import on_ranks
from loops import assert_same_bits, error_of, mlp, needs_scaler, sgd, shm


def adasum(tensors):
    if len(tensors) == 1:
        return tensors[0]
    half = (len(tensors) + 1) // 2
    a, b = adasum(tensors[:half]), adasum(tensors[half:])
    dot = np.vdot(a, b).real
    return sum(x * (1 - dot / (2 * np.vdot(x, x).real)) if x.any() else x for x in (a, b))


@on_ranks(2, 3)
def test_the_collective():
    rank, size = hvd.rank(), hvd.size()
    random = np.random.default_rng(0)
    for shape in (), (0, 2), (7, 5), (200_001,):
        inputs = (random.normal(size=(size, *shape)) + 0.5).astype(np.float32)
        result = roundel.numpy.allreduce(np.array(inputs[rank]), op=hvd.Adasum)
        np.testing.assert_allclose(result, adasum(inputs.astype(np.float64)), rtol=1e-6, atol=1e-9)
        assert len(set(hvd.allgather_object(result.tobytes()))) == 1

    inputs = random.normal(size=(size, 9)) + 1j * random.normal(size=(size, 9))
    np.testing.assert_allclose(roundel.numpy.allreduce(inputs[rank], op=hvd.Adasum), adasum(inputs))
    orthogonal = hvd.allreduce(torch.eye(size)[rank], op=hvd.Adasum)
    assert orthogonal.tolist() == [1] * size
    # Their squares overflow float16 and float32.
    for equal in torch.full((300,), 6e4).half(), torch.full((300,), 1e30):
        assert torch.equal(hvd.allreduce(equal, op=hvd.Adasum), equal)

    ends = hvd.add_process_set([0, size - 1]) if size > 2 else hvd.global_process_set
    if rank in ends.ranks:
        result = roundel.numpy.allreduce(inputs[rank], op=hvd.Adasum, process_set=ends)
        np.testing.assert_allclose(result, adasum(inputs[ends.ranks]))


def simulate_ranks(make_optimizer, steps, idle=()):
    """Simulate all ranks' steps in one process. `idle` holds the (step, rank) pairs that skip."""
    torch.manual_seed(0)
    models = [copy.deepcopy(model) for model in [mlp()] * hvd.size()]
    optimizers = [make_optimizer(model) for model in models]
    for step in range(steps):
        starts = [parameter.detach().clone() for parameter in models[0].parameters()]
        for rank, (model, optimizer) in enumerate(zip(models, optimizers, strict=True)):
            optimizer.zero_grad()
            error_of(model, step)(rank).backward()
            if (step, rank) not in idle:
                optimizer.step()
        for start, *copies in zip(starts, *(model.parameters() for model in models), strict=True):
            change = adasum([(parameter.detach() - start).numpy() for parameter in copies])
            for parameter in copies:
                parameter.data = start + torch.from_numpy(change)
    return models[0].state_dict()


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.01)


@shm(1, 2, 3)
def test_the_optimizer_combines_the_ranks_steps():
    cases = (sgd, hvd.Compression.none, 1e-12), (adam, hvd.Compression.fp16, 1e-3)
    for make_optimizer, compression, tolerance in cases:
        torch.manual_seed(0)
        model = mlp()
        optimizer = make_optimizer(model)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)
        hvd.DistributedOptimizer(optimizer)  # Wrapping it again replaces this.
        hvd.DistributedOptimizer(optimizer, model.named_parameters(), compression, op=hvd.Adasum)
        for step in range(3):
            optimizer.zero_grad()
            error_of(model, step)(hvd.rank()).backward()
            optimizer.synchronize()
            optimizer.step()
            scheduler.step()
        expected = simulate_ranks(make_optimizer, 3)
        torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=tolerance)
        assert_same_bits(model.state_dict())
    assert type(copy.deepcopy(optimizer)) is torch.optim.Adam
    if hvd.size() > 1:
        with pytest.raises(AssertionError, match="Adasum"), optimizer.skip_synchronize():
            pass


@needs_scaler
@shm(2, settings={"ROUNDEL_CHECK_FINITE": "raise"})
def test_a_rank_that_overflows_adds_no_step():
    torch.manual_seed(0)
    model = mlp()
    optimizer = hvd.DistributedOptimizer(sgd(model), op=hvd.Adasum)
    scaler = torch.amp.GradScaler("cpu")
    for step in range(3):
        optimizer.zero_grad()
        loss = error_of(model, step)(hvd.rank())
        scaler.scale(loss * (torch.inf if step == hvd.rank() == 1 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    expected = simulate_ranks(sgd, 3, idle={(1, 1)})
    torch.testing.assert_close(model.state_dict(), expected)

    model[2].bias.grad.fill_(torch.nan if hvd.rank() else 0)
    with pytest.raises(hvd.NonFiniteError, match="the input of rank 1"):
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), expected)
