"""Errors and NaN reports under DDP and FSDP2 name the parameters."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from backends import default_group, in_group, needs_torch
from harness import on_ranks
from roundel import RoundelInternalError

raising_on_nans = on_ranks(2, transports=("shm",), settings={"ROUNDEL_CHECK_FINITE": "raise"})


def three_layers():
    layers = {name: nn.Linear(8, 8) for name in ("first", "middle", "last")}
    model = nn.Sequential()
    for name, layer in layers.items():
        model.add_module(name, layer)
    return model


def spoil_on_rank_1(parameter):
    if dist.get_rank() == 1:
        parameter.register_hook(lambda gradient: gradient * float("nan"))


@needs_torch("2.6", "a first bucket below 1 MiB")
@raising_on_nans
def test_a_nan_under_ddp_names_its_bucket():
    with default_group():
        model = three_layers()
        one_layer = 4 * (8 * 8 + 8) / 2**20
        replica = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=one_layer)
        for _ in range(3):
            replica(torch.ones(8)).sum().backward()
        spoil_on_rank_1(model.middle.weight)
        names = r"gradients of middle\.(bias|weight) to middle\.(bias|weight)"
        with pytest.raises(RoundelInternalError, match=rf"{names}.*rank 1"):
            replica(torch.ones(8)).sum().backward()


@needs_torch("2.6", "FSDP2")
@raising_on_nans
def test_a_nan_under_fsdp2_names_its_parameters():
    from torch.distributed.fsdp import fully_shard

    with default_group():
        model = three_layers()
        fully_shard(model.middle)
        fully_shard(model)
        model.middle.register_forward_pre_hook(lambda layer, _: spoil_on_rank_1(layer.weight))
        names = r"gradients of middle\.weight to middle\.bias"
        with pytest.raises(RoundelInternalError, match=rf"{names}.*rank 1"):
            model(torch.ones(8)).sum().backward()


@in_group(2)
def test_a_mismatch_in_the_first_step_names_the_parameters():
    replica = nn.parallel.DistributedDataParallel(module=three_layers())
    loss = replica(torch.ones(8)).sum()
    expected = "shape" if dist.get_rank() else r"gradients of last\.\w+ to first\.\w+"
    with pytest.raises(RoundelInternalError, match=expected):
        dist.all_reduce(torch.ones(1)) if dist.get_rank() else loss.backward()
