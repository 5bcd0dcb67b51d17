"""Scaling or clipping gradients that have not been reduced yet."""

import warnings

import pytest
import torch
from torch.nn.utils import clip_grad_norm_

import roundel.torch as hvd
from loops import assert_same_bits, error_of, mlp, needs_scaler, sgd, shm, snapshot

pytestmark = needs_scaler


@pytest.mark.parametrize("fused", [False, True])
@shm(2)
def test_grad_scaler_needs_gradients_that_have_landed(fused):
    torch.manual_seed(0)
    model = mlp(torch.float32)
    plain = torch.optim.AdamW(model.parameters(), fused=fused)
    optimizer = hvd.DistributedOptimizer(plain, sync="step")
    assert optimizer._step_supports_amp_scaling == fused
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(error_of(model, dtype=torch.float32)(hvd.rank())).backward()
    with pytest.raises(RuntimeError, match=r"GradScaler.*synchronize"):
        scaler.step(optimizer)
    optimizer.synchronize()
    scaler.unscale_(optimizer)
    with optimizer.skip_synchronize():
        scaler.step(optimizer)
    assert_same_bits(snapshot(model))


@pytest.mark.parametrize("use", ["clip", "scaler", "nothing"])
@shm(2)
def test_using_the_gradients_of_a_short_group_warns_once(use):
    for synchronizes in True, False:
        model = mlp(torch.float32)
        optimizer = hvd.DistributedOptimizer(sgd(model), backward_passes_per_step=2)
        scaler = torch.amp.GradScaler("cpu", enabled=use == "scaler")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for passes in 2, 1, 1:
                optimizer.zero_grad()
                for _ in range(passes):
                    scaler.scale(error_of(model, dtype=torch.float32)(hvd.rank())).backward()
                if synchronizes:
                    optimizer.synchronize()
                if use == "clip":
                    clip_grad_norm_(model.parameters(), 0.01)
                scaler.step(optimizer)
                scaler.update()
        count = sum("before they are reduced" in str(warning.message) for warning in caught)
        assert count == (use != "nothing" and not synchronizes)
