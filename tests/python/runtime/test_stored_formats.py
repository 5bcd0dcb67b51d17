"""Files that Roundel 0.1.0 wrote still open and take effect. Never regenerate the samples."""

import numpy as np
import torch
from torch import nn

import roundel.numpy as rd
import roundel.torch as hvd
from answers import assert_equal
from compressed import F32, SEPARATE_HOSTS, Int8
from harness import DATA, on_ranks, run_on_ranks

RESIDUALS = DATA / "residuals-version-1"
TUNING = DATA / "tuning-version-1/roundel-tuning.txt"

# Each rank's `state_dict()` was saved on a host of its own, after two steps of SGD with these
# values, `Compression.int8` and the gradients below.
COUNTS = 700, 3
SAVED_STEPS, RATE, MOMENTUM, SAVED_LOSS_SCALE = 2, 0.5, 0.5, 4


def gradient(rank, step, count):
    """From integers, since NumPy's random streams may change between its releases."""
    integers = (np.arange(count, dtype=np.int64) + 1) * (7919 + 104729 * rank + 1299709 * step)
    return (integers % 2003 - 1001).astype(F32) / F32(997)


class ExpectedParameter:
    """One parameter's momentum and residuals, in NumPy. Loss scales are exact powers of two."""

    def __init__(self, count):
        self.int8, self.momentum = Int8("ab", count), np.zeros(count, F32)

    def step(self, step):
        inputs = [gradient(rank, step, len(self.momentum)) for rank in range(2)]
        self.momentum = F32(MOMENTUM) * self.momentum + self.int8.reduce(inputs, 1 / 2)
        return -F32(RATE) * self.momentum


@on_ranks(2, transports=["shm"], settings=SEPARATE_HOSTS)
def test_training_continues_from_version_1_residuals():
    rank = hvd.rank()
    expected = [ExpectedParameter(count) for count in COUNTS]
    values = [sum(each.step(step) for step in range(SAVED_STEPS)) for each in expected]
    weights = nn.ParameterList(torch.tensor(each) for each in values)
    optimizer = hvd.DistributedOptimizer(
        torch.optim.SGD(weights, lr=1), compression=hvd.Compression.int8
    )
    optimizer.load_state_dict(torch.load(RESIDUALS / f"rank-{rank}.pt", weights_only=True))

    loaded = optimizer.state_dict()["roundel_residuals"]["residuals"]
    assert list(loaded) == [0, 1]
    for residual, each in zip(loaded.values(), expected, strict=True):
        assert residual["scale"] == SAVED_LOSS_SCALE
        assert residual["values"].any()
        assert_equal(residual["values"].float() / SAVED_LOSS_SCALE, each.int8.residuals[rank])

    # Without a loss scale, so the stored one has to be divided out.
    for step in range(SAVED_STEPS, SAVED_STEPS + 3):
        optimizer.zero_grad()
        sum(w @ torch.tensor(gradient(rank, step, len(w))) for w in weights).backward()
        optimizer.step()
        for weight, value, each in zip(weights, values, expected, strict=True):
            value += each.step(step)
            assert_equal(weight.detach(), value)


def test_a_version_1_tuning_file_decides_the_algorithm():
    def body():
        for count in 2048, 2049:
            assert (rd.allreduce(np.ones(count), op=rd.Sum) == 3).all()

    # The file's threshold is 16 KiB, and the built-in one is lower.
    tracing = {"ROUNDEL_LOG_LEVEL": "trace", "ROUNDEL_TRANSPORT": "shm"}
    built_in = run_on_ranks(3, body, settings=tracing)
    assert built_in.count("16384 bytes of float64 by two_shot") == 3
    tuned = run_on_ranks(3, body, settings=tracing | {"ROUNDEL_TUNING_FILE": str(TUNING)})
    assert tuned.count("16384 bytes of float64 by one_shot") == 3
    assert tuned.count("16392 bytes of float64 by two_shot") == 3
