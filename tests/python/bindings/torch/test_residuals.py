"""Error feedback in DistributedOptimizer, compared with a NumPy model of the int8 format."""

import copy
import io

import numpy as np
import pytest
import torch
from torch import nn

import roundel.torch as hvd
from answers import all_inputs, assert_equal
from compressed import F32, Int8, move_to_hosts
from loops import assert_same_bits, shm

COUNTS = 700, 3, 5000
KEY = "roundel_residuals"
GradScaler = getattr(torch.amp, "GradScaler", None)


class Trainer:
    """A model with given gradients, and the reduced gradients to expect."""

    def __init__(self, layout="ab", *, fused=None, **options):
        self.layout = layout
        self.weights = nn.ParameterList(torch.zeros(count) for count in COUNTS)
        plain = torch.optim.SGD(self.weights, lr=1, **({"fused": fused} if fused else {}))
        self.optimizer = hvd.DistributedOptimizer(plain, None, hvd.Compression.int8, **options)
        self.forget()

    def forget(self):
        self.models = [Int8(self.layout, count) for count in COUNTS]

    def loss(self, seed):
        inputs = (torch.tensor(all_inputs(count, seed=seed)[hvd.rank()]) for count in COUNTS)
        return sum((w * given).sum() for w, given in zip(self.weights, inputs, strict=True))

    def expect(self, seed, scale=1):
        """The model works without a loss scale, and powers of two are exact."""
        for weight, model in zip(self.weights, self.models, strict=True):
            expected = model.reduce(all_inputs(len(weight), seed=seed), 1 / hvd.size())
            assert_equal(weight.grad, expected * F32(scale))

    def step(self, seed):
        self.optimizer.zero_grad()
        self.loss(seed).backward()
        self.optimizer.step()
        self.expect(seed)

    def overflowing_loss(self):
        """A loss whose gradients are huge everywhere, and infinite in one block of one rank."""
        return self.loss(99) * 1e30 + self.weights[0][0] * (torch.inf if hvd.rank() else 1)


def start(layout="ab", **options):
    move_to_hosts(layout, ROUNDEL_TRANSPORT="auto", ROUNDEL_CHUNK_BYTES="8K")
    return Trainer(layout, **options)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@shm(2, 3, 4)
def test_residuals_follow_the_model_however_gradients_are_fused():
    layout = {2: "ab", 3: "abc", 4: "aabb"}[hvd.size()]
    for options in {"groups": 1}, {"sync": "step"}:
        trainer = start(layout, **options)
        for seed in range(3):
            trainer.step(seed)
        assert_same_bits(list(trainer.weights))
    move_to_hosts(layout, ROUNDEL_FUSION_BYTES="1")
    trainer = Trainer(layout)
    for seed in range(3):
        trainer.step(seed)


@shm(2)
def test_rounding_errors_do_not_accumulate_even_over_several_passes():
    trainer, steps = start(), 20
    for _ in range(steps):
        trainer.optimizer.zero_grad()
        trainer.loss(0).backward()
        trainer.loss(0).backward()
        trainer.optimizer.step()
    inputs = all_inputs(COUNTS[2], seed=0)
    exact = -steps * sum(inputs)
    once = np.abs(Int8("ab", COUNTS[2]).reduce(inputs) - sum(inputs)).max()
    assert np.abs(trainer.weights[2].detach().numpy() - exact).max() < 3 * once


@shm(2)
def test_gradients_that_no_step_uses_leave_no_trace():
    trainer = start(skip_nonfinite=2)
    trainer.step(0)
    trainer.optimizer.zero_grad()
    trainer.overflowing_loss().backward()
    with pytest.warns(RuntimeWarning, match="the input of rank 1 holds a NaN or Inf"):
        trainer.optimizer.step()
    trainer.step(1)
    for owner in trainer.optimizer, trainer.weights:
        owner.zero_grad()
        (trainer.loss(99) * 1e30).backward()
        owner.zero_grad()
        trainer.loss(2).backward()
        trainer.optimizer.step()
        trainer.expect(2)


@shm(2)
def test_a_block_that_is_not_finite_keeps_its_residual():
    trainer = start()
    trainer.step(0)
    before = copy.deepcopy(trainer.optimizer.state_dict()[KEY]["residuals"])
    trainer.optimizer.zero_grad()
    (trainer.loss(1) * torch.nan).backward()
    trainer.optimizer.step()
    torch.testing.assert_close(
        trainer.optimizer.state_dict()[KEY]["residuals"], before, rtol=0, atol=0
    )


@pytest.mark.skipif(GradScaler is None, reason="this PyTorch has no GradScaler for the CPU")
@shm(2)
def test_residuals_follow_a_grad_scaler_and_its_skips():
    for fused in None, True:
        trainer = start(fused=fused)
        scaler = GradScaler("cpu", init_scale=16.0, growth_factor=4, growth_interval=2)
        scales = set()
        for seed in range(7):
            trainer.weights.zero_grad(set_to_none=False)
            scaler.scale(trainer.overflowing_loss() if seed == 3 else trainer.loss(seed)).backward()
            if seed != 3:
                trainer.expect(seed, scaler.get_scale())
            scales.add(scaler.get_scale())
            scaler.step(trainer.optimizer)
            scaler.update()
        assert scales == {16, 64, 32, 128}

        resumed = Trainer(fused=fused)
        resumed.optimizer.load_state_dict(through_a_file(trainer.optimizer.state_dict()))
        resumed.optimizer.set_loss_scale(scaler)
        scaler.scale(resumed.loss(7)).backward()
        resumed.models = trainer.models
        resumed.expect(7, scaler.get_scale())


@shm(2)
def test_residuals_follow_a_scale_that_the_program_sets():
    trainer = start()
    for seed, scale in enumerate([1024, 2, 1, 0.25]):
        trainer.optimizer.set_loss_scale(scale)
        trainer.optimizer.zero_grad()
        (trainer.loss(seed) * scale).backward()
        trainer.optimizer.step()
        trainer.expect(seed, scale)
    with pytest.raises(ValueError, match="must be positive, or a GradScaler, not 0"):
        trainer.optimizer.set_loss_scale(0)


@shm(2)
def test_a_checkpoint_gives_residuals_back_only_to_the_rank_that_saved_them():
    first = start()
    first.step(0)
    state = through_a_file(first.optimizer.state_dict())

    def resume(saved):
        trainer = start()
        trainer.optimizer.load_state_dict(saved)
        trainer.models = copy.deepcopy(first.models)
        return trainer

    trainer = resume(state)
    hvd.broadcast_optimizer_state(trainer.optimizer, 0)
    trainer.step(1)
    trainer.step(2)

    trainer = resume(hvd.broadcast_object(state, 0))
    for model in trainer.models:
        model.residuals[1] = 0
    trainer.step(1)

    plain = torch.optim.SGD(nn.ParameterList(torch.zeros(count) for count in COUNTS), lr=1)
    plain.load_state_dict(state)
    trainer.optimizer.load_state_dict(plain.state_dict())
    trainer.forget()
    trainer.step(1)

    state[KEY]["version"] = 2
    with pytest.raises(ValueError, match="has version 2, but this Roundel reads version 1"):
        trainer.optimizer.load_state_dict(state)


@shm(3)
def test_residuals_reset_when_the_job_restarts():
    trainer = start("abc")
    trainer.step(0)
    state = through_a_file(trainer.optimizer.state_dict())
    for trainer.layout in "abc", "aab":
        move_to_hosts(trainer.layout)
        if trainer.layout == "aab":
            trainer.optimizer.load_state_dict(state)
        trainer.forget()
        trainer.step(1)


@shm(2)
def test_one_host_keeps_no_residuals_and_other_ops_are_refused():
    trainer = Trainer()
    trainer.loss(0).backward()
    trainer.optimizer.step()
    assert trainer.optimizer.state_dict()[KEY]["residuals"] == {}
    with pytest.raises(ValueError, match="int8 needs op=Average or op=Sum"):
        Trainer(op=hvd.Adasum)
