"""DistributedOptimizer's options, its life cycle, and its answers to mistakes."""

import copy
import functools
import gc
import pickle
import warnings
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

import roundel.torch as hvd
from compressed import APART
from harness import on_ranks
from loops import assert_same_bits, batch, check, error_of, mlp, plain_loop, sgd, snapshot
from roundel.torch import _ballot, _hooks, _policy

shm = functools.partial(on_ranks, transports=("shm",))


def spy_on(module):
    return mock.patch.object(module, "submit", wraps=module.submit)


@shm(2)
def test_gradients_start_in_place_during_backward():
    model = mlp()
    optimizer = hvd.DistributedOptimizer(sgd(model), model.named_parameters())
    gc.collect()
    optimizer.step()
    started, made = [], []
    for parameter in model.parameters():
        parameter.register_hook(lambda gradient: made.append(gradient.data_ptr()))
    with spy_on(_policy) as gradients, spy_on(_ballot) as votes:
        hidden = model[0](batch(hvd.rank()))
        hidden.register_hook(lambda _: started.append(gradients.call_count))
        model[1:](hidden).sum().backward()
        assert votes.call_count == 1
        optimizer.step()
    assert started == [2]
    sent = sorted(call.args[1].data_ptr() for call in gradients.call_args_list)
    assert sent == sorted(parameter.grad.data_ptr() for parameter in model.parameters())
    assert sent == sorted(made) or torch.__version__ < "2.2"  # There they are copied first.


@shm(2)
def test_passes_that_are_put_off_do_not_communicate():
    model = mlp()
    optimizer = hvd.DistributedOptimizer(sgd(model), backward_passes_per_step=3)
    for passes in 3, 2:
        optimizer.set_backward_passes_per_step(passes)
        assert optimizer.backward_passes_per_step == passes
        optimizer.zero_grad()
        with spy_on(_policy) as gradients, spy_on(_ballot) as votes:
            for _ in range(passes - 1):
                error_of(model)(hvd.rank()).backward()
            with optimizer.no_sync():
                error_of(model)(hvd.rank()).backward()
            assert gradients.call_count == votes.call_count == 0
            error_of(model)(hvd.rank()).backward()
            assert_same_bits([parameter.grad for parameter in model.parameters()])
            optimizer.step()
            assert gradients.call_count == 4


@shm(2)
def test_explicit_synchronize():
    def loop(job):
        model = mlp()
        optimizer = job.wrap(sgd(model), model)
        for step in range(3):
            optimizer.zero_grad()
            job.backward(error_of(model, step))
            getattr(optimizer, "synchronize", bool)()
            clip_grad_norm_(model.parameters(), 0.1)
            if step and hasattr(optimizer, "skip_synchronize"):
                with optimizer.skip_synchronize():
                    optimizer.step()
            else:
                optimizer.step()
        return model

    for sync in "backward", "step":
        check(loop, sync=sync, op=hvd.Sum)


@shm(2)
def test_step_timing_allows_a_collective_after_a_skipped_pass():
    def loop(job):
        model = mlp()
        optimizer = job.wrap(sgd(model), model)
        job.backward(lambda rank: error_of(model)(rank) if rank else None)
        hvd.barrier()
        optimizer.step()
        return model

    check(loop, sync="step")


class Doubling:
    @staticmethod
    def compress(tensor):
        return tensor.flatten() * 2, tensor.shape

    @staticmethod
    def decompress(tensor, shape):
        return tensor.view(shape) / 2


@shm(3, settings=APART)
def test_compression_and_predivide():
    check(plain_loop, compression=Doubling)
    check(plain_loop, gradient_predivide_factor=4.0)
    for compression in hvd.Compression.fp16, hvd.Compression.bf16:
        for dtype in torch.float32, torch.float64:
            loop = functools.partial(plain_loop, dtype=dtype)
            check(loop, 0.02, compression=compression)
            with pytest.raises(AssertionError, match="not close"):
                check(loop, 1e-6, compression=compression)


@shm(2)
def test_groups():
    check(plain_loop, groups=3)
    with pytest.warns(DeprecationWarning, match="num_groups"):
        check(plain_loop, num_groups=2)
    model = mlp()
    optimizer = hvd.DistributedOptimizer(sgd(model), groups=[[model[0].bias, model[2].bias]])
    with spy_on(_policy) as gradients:
        hidden = model[0](batch(hvd.rank()))
        hidden.register_hook(lambda _: started.append(gradients.call_count))
        started = []
        model[1:](hidden).sum().backward()
    assert started == [1]
    optimizer.step()


@shm(1, 2)
def test_sparse_as_dense():
    def loop(job):
        model = nn.Embedding(9, 3, sparse=hasattr(job, "options"), dtype=torch.float64)
        optimizer = job.wrap(sgd(model), model)
        for step in range(2):
            optimizer.zero_grad()
            job.backward(lambda rank: model(torch.tensor([rank, step])).square().sum())  # noqa: B023
            optimizer.step()
        return model

    check(loop, sparse_as_dense=True)


@on_ranks(3)
def test_sparse_allreduce():
    parts = [batch(rank).relu() * rank for rank in range(hvd.size())]
    for op, divisor in (hvd.Sum, 1), (hvd.Average, hvd.size()):
        for sparse_dim in 1, 2:
            result = hvd.sparse_allreduce_async(parts[hvd.rank()].to_sparse(sparse_dim), "s", op)
            torch.testing.assert_close(result().to_dense(), sum(parts) / divisor)
    with pytest.raises(ValueError, match="sparse COO"):
        hvd.sparse_allreduce_async(parts[0], "s", hvd.Sum)
    with pytest.raises(ValueError, match="Average or Sum"):
        hvd.sparse_allreduce_async(parts[0].to_sparse(), "s", hvd.Max)


@shm(3)
def test_process_sets():
    pair = hvd.add_process_set([1, 2])
    if pair.included():
        check(plain_loop, process_set=pair, op=hvd.Sum)
    else:
        model = mlp()
        optimizer = hvd.DistributedOptimizer(sgd(model), process_set=pair)
        error_of(model)(0).backward()
        optimizer.step()
    check(plain_loop)


@on_ranks(3)
def test_join():
    def loop(job):
        model = mlp()
        optimizer = job.wrap(sgd(model), model)
        for step in range(max(job.ranks) + 1):
            optimizer.zero_grad()
            loss = error_of(model[: 3 - step % 2], step)
            job.backward(lambda rank: loss(rank) if step <= rank else None)  # noqa: B023
            optimizer.step()
        if hasattr(job, "options"):
            hvd.broadcast_parameters(model.state_dict(), root_rank=hvd.join())
        model.zero_grad()
        return model

    check(loop)
    check(loop, sync="step")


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
def test_lazy_modules():
    def loop(job):
        model = nn.LazyLinear(3, dtype=torch.float64)
        optimizer = job.wrap(sgd(model), model)
        for step in range(2):
            optimizer.zero_grad()
            job.backward(error_of(model, step))
            optimizer.step()
        return model

    check(loop)


@shm(2)
def test_copies_are_plain_optimizers():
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
            other.step()


@shm(2)
def test_a_discarded_optimizer_leaves_nothing_behind():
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
    optimizer = hvd.DistributedOptimizer(sgd(mlp()))
    optimizer.step()
    assert len(_hooks.reducer_of(hvd.global_process_set)._slots) == 4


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
            if hasattr(job, "options"):
                with pytest.raises(ValueError, match="not been initialized"):
                    optimizer.step()
            hvd.init()
            optimizer.zero_grad()
            job.backward(error_of(model, step))
            optimizer.step()
        return model

    check(loop)
    check(loop, sync="step")


@shm(2)
def test_an_exception_on_one_rank_keeps_the_replicas_equal():
    torch.manual_seed(0)
    model = mlp()
    optimizer = hvd.DistributedOptimizer(sgd(model))
    for step in range(3):
        optimizer.zero_grad()
        hidden = model[0](batch(hvd.rank()))
        if step == hvd.rank():
            hidden.register_hook(lambda _: 1 / 0)
        try:
            model[1:](hidden).sum().backward()
        except ZeroDivisionError:
            optimizer.zero_grad()
        optimizer.step()
        assert_same_bits(snapshot(model))


@shm(2)
def test_changing_a_gradient_in_flight_is_an_error():
    model = mlp()
    optimizer = hvd.DistributedOptimizer(sgd(model), model.named_parameters(), sync="step")
    error_of(model)(hvd.rank()).backward()
    model[2].bias.grad.mul_(2)
    with pytest.raises(RuntimeError, match=r"2\.bias.*synchronize\(\)"):
        optimizer.step()
    optimizer.zero_grad()
    optimizer.step()


@shm(2)
def test_ranks_that_disagree_get_errors():
    model = nn.Linear(4, 2 + hvd.rank(), dtype=torch.float64)
    first, second = (hvd.DistributedOptimizer(sgd(m), m.named_parameters()) for m in (model, mlp()))
    with pytest.raises(hvd.RoundelInternalError, match=r"bias|weight"):
        error_of(model)(0).backward()
    with pytest.raises(hvd.RoundelInternalError, match="steps optimizer"):
        (second if hvd.rank() else first).step()
    second.step()


@shm(3)
def test_wrapping_different_parameters_is_an_error():
    pair = hvd.add_process_set([0, 1])
    model = mlp()[: 3 - hvd.rank()]
    optimizer = hvd.DistributedOptimizer(sgd(model), process_set=pair)
    if pair.included():
        with pytest.raises(hvd.RoundelInternalError, match="wrapped different parameters"):
            optimizer.step()
    hvd.barrier()


@shm(2)
def test_bad_arguments():
    model = mlp()
    named, weight = list(model.named_parameters()), model[0].weight
    for message, options in [
        ("tuples", {"named_parameters": model.parameters()}),
        ("repeats", {"named_parameters": [("same", p) for _, p in named]}),
        ("lacks parameter 0", {"named_parameters": named[1:]}),
        ("backward_passes_per_step", {"backward_passes_per_step": 0}),
        ("backward_passes_per_step", {"backward_passes_per_step": 1.5}),
        ("needs op=Average", {"gradient_predivide_factor": 2, "op": hvd.Sum}),
        ("must be positive", {"gradient_predivide_factor": 0}),
        ("op must be", {"op": 6}),
        ("skip_nonfinite must be", {"skip_nonfinite": True}),
        ("skip_nonfinite must be", {"skip_nonfinite": -1}),
        ("cannot be used with op=Adasum", {"skip_nonfinite": 3, "op": hvd.Adasum}),
        ("compression", {"compression": "fp16"}),
        ("groups must be", {"groups": -1}),
        ("groups must be", {"groups": [weight]}),
        ("more than once", {"groups": [[weight], [weight]]}),
        ("sync must be", {"sync": "never"}),
        ("not registered", {"process_set": hvd.ProcessSet([0])}),
    ]:
        with pytest.raises(ValueError, match=message):
            hvd.DistributedOptimizer(sgd(model), **options)
    with pytest.raises(ValueError, match="not Sequential"):
        hvd.DistributedOptimizer(model)


@pytest.mark.parametrize("noticed_by", ["step", "backward"])
@shm(2)
def test_changing_gradients_in_flight_raises_once(noticed_by):
    model = mlp()
    optimizer = hvd.DistributedOptimizer(sgd(model), sync="step")
    loss = error_of(model)
    loss(hvd.rank()).backward()
    clip_grad_norm_(model.parameters(), 0.01)
    with pytest.raises(RuntimeError, match="changed in place"):
        optimizer.step() if noticed_by == "step" else loss(hvd.rank()).backward()
    check(plain_loop)
