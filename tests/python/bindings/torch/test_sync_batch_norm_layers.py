"""Different SyncBatchNorm layers never mix statistics, and correct programs are accepted."""

import copy
import gc
import json
import pickle
import random
from pathlib import Path

import pytest
import torch
from torch import nn

import roundel.torch as hvd
from compressed import SEPARATE_HOSTS
from loops import shm

WIDTH = 3


class Block(nn.Module):
    def __init__(self, norm=hvd.SyncBatchNorm):
        super().__init__()
        self.norm = norm(WIDTH, dtype=torch.float64)

    def forward(self, batch):
        return self.norm(batch).exp()


def network(norm=hvd.SyncBatchNorm):
    """One block runs twice, and one is a deep copy."""
    block = Block(norm)
    return nn.Sequential(block, copy.deepcopy(block), block, norm(WIDTH, dtype=torch.float64))


def batches(ranks):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(ranks, 4, WIDTH, dtype=torch.float64, generator=generator)


def assert_trains(model, ranks=None):
    """The first `ranks` ranks run a pass, whose gradient must match one process."""
    whole = batches(ranks or hvd.size()).requires_grad_()
    own = whole[hvd.rank()].detach().requires_grad_()
    network(nn.BatchNorm1d)(whole.flatten(0, 1)).sin().sum().backward()
    model(own).sin().sum().backward()
    torch.testing.assert_close(own.grad, whole.grad[hvd.rank()])


def refused(message):
    return pytest.raises(hvd.RoundelInternalError, match=message)


@shm(3)
def test_different_layers_are_an_error_that_names_them():
    batch, is_odd = batches(3)[hvd.rank()], hvd.rank() == 2
    model = nn.ModuleDict({"image": Block()})
    model["text"] = copy.deepcopy(model["image"])
    extra = copy.deepcopy(model) if hvd.rank() == 1 else None
    for steps in 0, 1:
        with refused("rank 0 runs the layer 'image.norm', but rank 2 runs the layer 'text.norm'"):
            model["text" if is_odd else "image"](batch)
        assert [block.norm.num_batches_tracked for block in model.values()] == [steps] * 2
        for block in model.values():
            block(batch)
    del extra


@shm(2)
def test_layers_with_the_same_path_are_told_apart_by_their_order_of_creation():
    batch, rank = batches(2)[hvd.rank()].float(), hvd.rank()
    layers = [hvd.SyncBatchNorm(WIDTH) for _ in range(2)]
    with refused(r"outside any module \(number 1 of .* rank 1 runs .*\(number 2 of"):
        layers[rank](batch)
    student = nn.ModuleDict({"only_here": hvd.SyncBatchNorm(WIDTH)})
    models = student, copy.deepcopy(student)
    for model in models:
        model["only_here"](batch)
    with refused(r"'only_here' \(number 1 of 2 .* rank 1 runs .*\(number 2 of 2"):
        models[rank]["only_here"](batch)


@shm(2)
def test_extra_models_and_wrappers_on_some_ranks():
    rank = hvd.rank()
    for make in network, lambda: copy.deepcopy(network()):
        extras = [make()] if rank == 0 else []
        model = hvd.SyncBatchNorm.convert_sync_batchnorm(network(nn.BatchNorm1d))
        extras += [make()] if rank == 1 else []
        extras += [nn.ModuleDict({f"online{rank}": model, "ema": copy.deepcopy(model)})]
        assert_trains(model)
        extras += [copy.deepcopy(model)] if rank == 0 else []
        assert_trains(model)


@shm(2)
def test_one_rank_replaces_its_model_between_steps():
    rank, model, teacher = hvd.rank(), network(), network()
    for replace in (
        lambda old: old,
        lambda old: old if rank == 0 else copy.deepcopy(old),
        hvd.broadcast_object,
        lambda old: pickle.loads(pickle.dumps(old)) if rank == 0 else network(),
    ):
        model = replace(model)
        gc.collect()
        assert_trains(model)
        assert_trains(teacher)


@shm(3, settings=SEPARATE_HOSTS)
def test_ranks_that_joined_before_the_first_use_and_new_workers():
    model = network()
    if hvd.rank() < 2:
        assert_trains(model, ranks=2)
    hvd.join()
    assert_trains(model)
    hvd.shutdown()
    hvd.init()
    assert_trains(network() if hvd.rank() == 0 else model)


@pytest.mark.slow
@shm(2)
def test_a_model_that_is_compiled_before_its_first_pass():
    assert_trains(torch.compile(network(), backend="eager"))


@shm(2)
def test_a_steady_step_has_one_operation_for_each_layer_and_direction(tmp_path):
    model, state = network(), random.getstate()
    assert_trains(model)
    assert random.getstate() == state

    def names():
        path = Path(hvd.dump_recorder(str(tmp_path)))
        return [operation["name"] for operation in json.loads(path.read_text())["operations"]]

    before = len(names())
    assert_trains(model)
    step = names()[before:]
    assert step[:4] == ["sync_batch_norm"] * 4
    paths = [name.removeprefix("sync_batch_norm.").rsplit(".", 2)[0] for name in step[4:]]
    assert paths == ["3", "0.norm", "1.norm", "0.norm"]
