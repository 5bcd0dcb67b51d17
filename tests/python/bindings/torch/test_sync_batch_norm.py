"""SyncBatchNorm on shards of a batch equals BatchNorm on the whole batch."""

import copy
import pickle

import pytest
import torch
from torch import nn

import roundel.torch as hvd
from batch_norms import compare
from harness import on_ranks

on_three = on_ranks(3, transports=("shm",))
convert = hvd.SyncBatchNorm.convert_sync_batchnorm


@on_three
def test_equal_unequal_and_empty_batches():
    for rows in [2, 2, 2], [5, 1, 2], [0, 3, 1], [1, 0, 1], [0, 0, 4]:
        for shape in (3,), (1, 4), (2, 3, 2), (2, 2, 1, 3):
            compare(rows, shape)


@on_three
def test_options():
    for options in (
        {"affine": False},
        {"momentum": None},
        {"momentum": 0.0},
        {"track_running_stats": False},
        {"eps": 0.5, "momentum": 0.7},
        {"memory_format": torch.channels_last},
    ):
        compare([3, 0, 2], (4, 3, 2), **options)


@on_three
def test_narrow_floats():
    compare([4, 1, 3], (3, 5), torch.float32, tolerance=1e-5)
    compare([4, 1, 3], (3, 5), torch.bfloat16, tolerance=0.06)
    compare([4, 0, 3], (3, 5), torch.bfloat16, tolerance=0.03, parameter_dtype=torch.float32)


@on_three
def test_a_large_mean_does_not_cost_the_variance_its_precision():
    # The squares are near 1e8, where neighbouring float32 values are 8 apart.
    compare([9, 2, 5], (3, 4), torch.float32, tolerance=0.02, offset=1e4)


@on_three
def test_process_sets():
    pair = hvd.add_process_set([0, 2])
    if pair.included():
        compare([3, 2], (2, 3), process_set=pair)
    else:
        batch = torch.randn(4, 2)
        assert torch.equal(hvd.SyncBatchNorm(2, process_set=pair)(batch), nn.BatchNorm1d(2)(batch))
    layer = copy.deepcopy(hvd.SyncBatchNorm(2, process_set=pair))
    hvd.remove_process_set(pair)
    with pytest.raises(ValueError, match="not registered"):
        layer(torch.ones(2, 2))


@on_three
def test_a_rank_that_has_joined_adds_nothing():
    if hvd.rank() > 0:
        batch = torch.arange(8.0).view(4, 2).square().requires_grad_()
        own = slice(2 * hvd.rank() - 2, 2 * hvd.rank())
        share = batch.detach()[own].requires_grad_()
        nn.BatchNorm1d(2)(batch).pow(3).sum().backward()
        hvd.SyncBatchNorm(2)(share).pow(3).sum().backward()
        torch.testing.assert_close(share.grad, batch.grad[own])
    hvd.join()


@on_three
def test_too_few_values_and_bad_shapes():
    layer = hvd.SyncBatchNorm(2)
    nothing = torch.empty(0, 2, requires_grad=True)
    layer(nothing).sum().backward()
    assert layer.running_var.tolist() == [1, 1]
    assert layer.weight.grad.tolist() == [0, 0]
    with pytest.raises(ValueError, match="more than 1 value"):
        layer(torch.ones(int(hvd.rank() == 1), 2))
    with pytest.raises(ValueError, match=r"shape \(N, C"):
        layer(torch.ones(2))
    with pytest.raises(hvd.RoundelInternalError, match="sync_batch_norm"):
        layer(torch.ones(2, 2 + hvd.rank()))


@on_three
def test_a_converted_model_trains_as_one_process_does():
    torch.manual_seed(0)
    twice = nn.BatchNorm2d(4)
    stem = nn.Sequential(nn.Conv2d(2, 4, 2), twice, nn.ReLU(inplace=True), twice)
    frozen = nn.BatchNorm1d(16).eval()
    alone = nn.Sequential(stem, nn.Flatten(), frozen, nn.Linear(16, 3), nn.BatchNorm1d(3)).double()
    shared = copy.deepcopy(alone)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(shared.parameters(), 0.1))
    assert convert(shared) is shared
    batches = torch.randn(3, 6, 2, 3, 3, dtype=torch.float64)
    for model, steps, data in (
        (alone, torch.optim.SGD(alone.parameters(), 0.1), batches),
        (shared, optimizer, batches[:, hvd.rank() :: 3]),
    ):
        for batch in data:
            steps.zero_grad()
            model(batch).sin().mean().backward()
            steps.step()
    torch.testing.assert_close(shared.state_dict(), alone.state_dict())


def test_conversion_refuses_what_it_would_break():
    class WithActivation(nn.BatchNorm2d):
        def forward(self, batch):
            return super().forward(batch).relu()

    for layer, cause in (WithActivation(2), "forward.. of its own"), (nn.LazyBatchNorm1d(), "lazy"):
        model = nn.Sequential(nn.BatchNorm1d(2), layer)
        with pytest.raises(ValueError, match=f"'1' .*{cause}"):
            convert(model)
        assert type(model[0]) is nn.BatchNorm1d


def test_a_saved_model_infers_without_a_job():
    layer = pickle.loads(pickle.dumps(convert(nn.SyncBatchNorm(2)).eval()))
    assert type(layer) is hvd.SyncBatchNorm
    assert layer.process_set is hvd.global_process_set
    torch.testing.assert_close(layer(torch.ones(1, 2)), torch.ones(1, 2))
