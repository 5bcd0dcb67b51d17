"""NaNs and Infs in reductions and in training, and replicas that have diverged."""

import itertools
import re
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import roundel.numpy
import roundel.torch as hvd
from compressed import SEPARATE_HOSTS
from harness import on_ranks, run_on_ranks, shares_pools
from loops import assert_same_bits, check, error_of, mlp, needs_scaler, sgd, shm, snapshot

pytestmark = shares_pools


@on_ranks(3, settings={"ROUNDEL_CHECK_FINITE": "raise"})
def test_all_ranks_learn_the_cause_and_continue():
    for count in 1, 300_000:
        values = np.ones(count, np.float32)
        values[-1] = np.nan if hvd.rank() == 2 else 1
        with pytest.raises(hvd.NonFiniteError, match=r"'loss' .* the input of rank 2 holds a NaN"):
            roundel.numpy.allreduce_(values, name="loss")
        with pytest.raises(hvd.NonFiniteError, match="their sum overflowed float16"):
            roundel.numpy.allreduce(np.full(count, 3e4, np.float16), op=hvd.Sum)
        assert (roundel.numpy.allreduce(np.ones(count), name="loss", op=hvd.Sum) == 3).all()

    torch.manual_seed(0)
    model = mlp()
    optimizer = hvd.DistributedOptimizer(sgd(model), model.named_parameters())
    with pytest.raises(hvd.NonFiniteError, match=r"2\.(bias|weight)' .* of rank 1 holds"):
        with_nan(error_of(model), on=1)(hvd.rank()).backward()
    optimizer.zero_grad()
    error_of(model)(hvd.rank()).backward()
    optimizer.step()
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_warnings_do_not_flood_the_log():
    def body():
        for step in range(200):
            roundel.numpy.allreduce(np.array([np.inf if hvd.rank() else 0.0]), name=f"step{step}")

    output = run_on_ranks(2, body, settings={"ROUNDEL_CHECK_FINITE": "warn"})
    assert output.count("is not finite") == 2
    assert output.count("'step0' is not finite: the input of rank 1 holds") == 2


def with_nan(of_rank, on):
    return lambda rank: of_rank(rank) * (torch.nan if rank == on else 1)


class Signs(hvd.Compression.none):
    """A compressor that hides NaNs."""

    @staticmethod
    def compress(tensor):
        return (tensor > 0).int() * 6 - 3, None


@shm(1, 2, 3)
def test_a_skipped_step_leaves_no_trace():
    def loop(job):
        model = mlp()
        optimizer = job.wrap(sgd(model), model)
        is_plain = not hasattr(optimizer, "skipped_steps")

        def passes(step):
            (model if step % 2 else optimizer).zero_grad()
            is_bad = step in (1, 2, 4, 5)
            job.backward(with_nan(error_of(model, step), on=hvd.size() - 1 if is_bad else None))
            return job.backward(error_of(model, step, 1))

        for step in (0, 3, 6) if is_plain else range(7):
            if step < 5:
                passes(step)
                optimizer.step()
            else:
                assert optimizer.step(lambda step=step: passes(step)).isfinite()
        assert is_plain or optimizer.skipped_steps == 4
        return model

    for sync, passes in itertools.product(("backward", "step"), (1, 2)):
        check(loop, skip_nonfinite=3, sync=sync, backward_passes_per_step=passes)


@shm(3, settings=SEPARATE_HOSTS)
def test_too_many_skips_stop_all_ranks_with_the_diagnosis():
    def diagnosis(model, loss, **options):
        hvd.broadcast_parameters(model.state_dict(), 0)
        before = snapshot(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        hvd.DistributedOptimizer(optimizer, model.named_parameters(), skip_nonfinite=3, **options)

        def step():
            optimizer.zero_grad()
            # The second pass spreads the first one's NaN to every rank's input.
            for is_bad in hvd.rank() == 1, False:
                loss(is_bad).backward()
            optimizer.step()

        with pytest.warns(RuntimeWarning, match="skipping a step") as seen:
            step(), step()
        assert len(seen) == 1
        with pytest.raises(hvd.NonFiniteError, match="3 skipped in a row") as raised:
            step()
        optimizer.zero_grad()
        torch.testing.assert_close(snapshot(model), before, rtol=0, atol=0)
        assert len(set(hvd.allgather_object(str(raised.value)))) == 1
        return str(raised.value)

    def of_dense(factor, dtype=torch.float32, **options):
        model = mlp(dtype)
        return diagnosis(model, lambda bad: model[2].bias.sum() * (factor if bad else 1), **options)

    for options in {}, {"sync": "step"}, {"op": hvd.Sum}:
        assert "2.bias' is not finite: the input of rank 1 holds" in of_dense(torch.nan, **options)
    assert "the input of rank 1 holds" in of_dense(torch.nan, compression=Signs)
    fp16 = hvd.Compression.fp16
    assert "rank 1 is finite, but overflowed when it was compr" in of_dense(1e6, compression=fp16)
    assert "finite before they were compressed" in of_dense(1e6, torch.float64, compression=fp16)

    table = nn.Embedding(5, 2, sparse=True)
    row = torch.tensor([hvd.rank()])
    text = diagnosis(table, lambda bad: table(row).sum() * (torch.inf if bad else 1))
    assert "weight" in text and "is not finite: the input of rank 1 holds" in text


@needs_scaler
@shm(1, 2)
def test_the_steps_that_a_scaler_skips_count_once():
    for fused in False, True:
        torch.manual_seed(0)
        model = mlp(torch.float32)
        optimizer = torch.optim.Adam(model.parameters(), fused=fused)
        hvd.DistributedOptimizer(optimizer, model.named_parameters(), skip_nonfinite=3)
        scaler = torch.amp.GradScaler("cpu")
        with pytest.raises(hvd.NonFiniteError, match=r"2\.bias' .*rank 0"):
            for step in range(9):
                model.zero_grad()
                loss = with_nan(error_of(model, dtype=torch.float32), on=None if step == 2 else 0)
                scaler.scale(loss(hvd.rank())).backward()
                scaler.step(optimizer)
                scaler.update()
        assert (step, optimizer.skipped_steps, scaler.get_scale()) == (5, 5, 2.0**12)
        assert all(parameter.isfinite().all() for parameter in model.parameters())


@shm(3)
def test_a_rank_without_a_backward_pass_skips_too():
    torch.manual_seed(0)
    model = mlp()
    optimizer = hvd.DistributedOptimizer(sgd(model), model.named_parameters(), skip_nonfinite=5)
    if hvd.rank() != 0:
        with_nan(error_of(model), on=2)(hvd.rank()).backward()
    with pytest.warns(RuntimeWarning, match="rank 2 holds"):
        optimizer.step()

    optimizer.zero_grad()
    with_nan(error_of(model), on=2)(hvd.rank()).backward()
    for parameter in model.parameters():
        parameter.grad.nan_to_num_(nan=1)
    optimizer.step()
    assert optimizer.skipped_steps == 1, "a gradient that the program has repaired is used"
    assert_same_bits(snapshot(model))


def warnings_of(action):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        action()
    return [str(each.message) for each in seen if "not finite" in str(each.message)]


@shm(3)
def test_by_default_the_first_non_finite_step_names_its_rank_and_parameter():
    for wrap, options in [
        (hvd.DistributedOptimizer, {}),
        (hvd.DistributedOptimizer, {"sync": "step"}),
        (hvd.DistributedOptimizer, {"op": hvd.Adasum}),
        (hvd.ShardedOptimizer, {}),
    ]:
        torch.manual_seed(0)
        model = mlp()
        optimizer = wrap(sgd(model), model.named_parameters(), **options)

        def train(model=model, optimizer=optimizer):
            for step in range(5):
                optimizer.zero_grad()
                factor = torch.nan if (step, hvd.rank()) == (2, 1) else 1
                (error_of(model, step)(hvd.rank()) + factor * model[0].bias.sum()).backward()
                optimizer.step()

        (text,) = warnings_of(train)
        assert re.search(r"step 3 used .*\.0\.bias' is not finite: the input of rank 1 ", text)


@shm(3)
def test_gradients_that_the_runtime_cannot_check_are_traced_by_their_own_rank():
    """Sparse gradients take the same path as gradients on a GPU."""
    torch.manual_seed(0)
    table = nn.Embedding(5, 2, sparse=True)
    optimizer = hvd.DistributedOptimizer(
        torch.optim.SGD(table.parameters(), 1), [("t", table.weight)]
    )

    def train():
        for step in range(4):
            optimizer.zero_grad()
            loss = table(torch.arange(5)).square().sum()
            (loss * (torch.nan if (step, hvd.rank()) == (1, 2) else 1)).backward()
            optimizer.step()

    (text,) = warnings_of(train)
    assert text.startswith("step 2 used")
    assert (".t' of rank 2 holds a NaN" if hvd.rank() == 2 else "own were finite") in text


@needs_scaler
@shm(2)
def test_gradients_that_a_scaler_or_the_program_handles_are_not_reported():
    torch.manual_seed(0)
    model = mlp(torch.float32)
    optimizer = hvd.DistributedOptimizer(sgd(model), model.named_parameters())
    loss, scaler = with_nan(error_of(model, dtype=torch.float32), on=1), torch.amp.GradScaler("cpu")

    def train():
        scaler.scale(loss(hvd.rank())).backward()
        scaler.step(optimizer)
        optimizer.zero_grad()
        loss(hvd.rank()).backward()
        for parameter in model.parameters():
            parameter.grad.nan_to_num_()
        optimizer.step()

    assert not warnings_of(train)


@shm(3)
def test_check_replicas_names_the_first_difference():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Linear(3, 1).bfloat16())
    model.empty, model.scalar = nn.Parameter(torch.empty(0)), nn.Parameter(torch.tensor(torch.nan))
    if hvd.rank() == 1:
        model.to(memory_format=torch.channels_last)
        model[1].running_mean += 1
    hvd.check_replicas(model)

    def fails(pattern, *arguments, **options):
        with pytest.raises(hvd.RoundelInternalError, match=pattern):
            hvd.check_replicas(model, *arguments, **options)

    fails(r"buffer '1.running_mean' differs .* on ranks 0, 2; .* on rank 1\.", buffers=True)
    with torch.no_grad():
        if hvd.rank() == 0:
            model[1].bias[2] = -0.0
            model[2].weight.copy_(model[2].weight.flip(1))
    fails(r"parameter '1.bias' differs .* on ranks 1, 2; .* on rank 0\. It is the first of 2 ")
    pair = hvd.add_process_set([1, 2])
    if hvd.rank() != 0:
        hvd.check_replicas(model, pair)
        model[2].bias = None if hvd.rank() == 2 else model[2].bias
        fails(r"'2.bias' .* bfloat16 \[1\] .* on rank 1; missing on rank 2", pair)
    with pytest.raises(ValueError, match="not OrderedDict"):
        hvd.check_replicas(model.state_dict())
