"""DistributedOptimizer from wrapping to discarding: earlier state, copies and restarts."""

import copy
import gc
import pickle
import warnings
import weakref

import pytest
import torch
from torch import nn

import roundel.torch as hvd
from loops import check, error_of, mlp, plain_loop, sgd, shm


@shm(2)
def test_schedulers_and_earlier_state():
    class Demanding(torch.optim.Adam):
        def __init__(self, parameters, required):
            super().__init__(parameters, lr=required)

    def loop(job):
        model, steps = mlp(), []
        optimizer = Demanding(model.parameters(), 0.1)
        before = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        error_of(model)(0).backward()
        optimizer.step()
        optimizer = job.wrap(optimizer, model)
        assert isinstance(optimizer, Demanding) and type(optimizer).__name__ == "Demanding"
        after = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        optimizer.register_step_post_hook(lambda *_: steps.append(1))
        for step in range(3):
            optimizer.load_state_dict(optimizer.state_dict())
            optimizer.zero_grad()
            job.backward(error_of(model, step))
            optimizer.step()
            before.step()
            after.step()
        assert len(steps) == 3
        return model

    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        check(loop, sync="step")


@shm(2)
def test_copies_are_plain_optimizers():
    torch.manual_seed(0)
    model = mlp()
    optimizer = hvd.DistributedOptimizer(sgd(model), model.named_parameters(), op=hvd.Sum)
    error_of(model)(hvd.rank()).backward()
    optimizer.step()
    if hvd.rank() == 0:
        for duplicate in copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair)):
            other_model, other = duplicate((model, optimizer))
            assert type(other) is torch.optim.SGD
            torch.testing.assert_close(other.state_dict()["state"], optimizer.state_dict()["state"])
            error_of(other_model)(0).backward()
            with pytest.raises(RuntimeError, match="copy of a distributed one"):
                other.step()
            alone = sgd(other_model)
            alone.load_state_dict(other.state_dict())
            alone.step()


@shm(2)
def test_a_copy_trains_once_it_is_wrapped():
    def loop(job):
        model = mlp()
        optimizer = job.wrap(sgd(model), model)
        for step in range(3):
            model, optimizer = pickle.loads(pickle.dumps((model, optimizer)))
            job.wrap(optimizer, model)
            job.backward(error_of(model, step))
            optimizer.step()
        return model

    check(loop)


@shm(2)
def test_a_discarded_optimizer_leaves_nothing_behind():
    torch.manual_seed(0)
    model = mlp()
    optimizer = hvd.DistributedOptimizer(sgd(model), op=hvd.Sum)
    error_of(model)(hvd.rank()).backward()
    optimizer.step()
    del optimizer
    gc.collect()
    if hvd.rank() == 0:
        error_of(model)(0).backward()
    weight = weakref.ref(model[0].weight)
    del model
    assert weight() is None
    check(plain_loop)


@shm(2)
def test_ranks_may_discard_an_optimizer_at_different_times():
    def loop(job):
        model = nn.Sequential(mlp(), mlp())
        earlier = [job.wrap(sgd(model))]
        if hvd.rank() == 0:
            earlier.clear()
        optimizer = job.wrap(sgd(model[1]))
        for step in range(2):
            model.zero_grad()
            job.backward(error_of(model, step))
            optimizer.step()
        return model[1]

    check(loop)


@shm(2)
def test_an_optimizer_outlives_shutdown():
    def loop(job):
        model = mlp()
        optimizer = job.wrap(sgd(model), model)
        for step in range(2):
            job.backward(error_of(model, 7))
            hvd.barrier()
            hvd.shutdown()
            error_of(model)(0).backward()
            if job.is_distributed:
                with pytest.raises(ValueError, match="not been initialized"):
                    optimizer.step()
            hvd.init()
            optimizer.zero_grad()
            job.backward(error_of(model, step))
            optimizer.step()
        return model

    check(loop)
    check(loop, sync="step")
