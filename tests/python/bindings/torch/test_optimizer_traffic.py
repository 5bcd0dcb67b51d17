"""The cost of an optimizer's step, in negotiation rounds, transfers and lines of Python."""

import gc
import sys
import time

import horovod.torch
import pytest
import torch
from torch import nn

import roundel.torch as hvd
from compressed import move_to_hosts
from loops import SMALL_BUCKETS, batch, error_of, mlp, sgd, shm, snapshot

WRAPPERS = {
    "backward": hvd.DistributedOptimizer,
    "step": lambda *arguments: hvd.DistributedOptimizer(*arguments, sync="step"),
    "horovod": horovod.torch.DistributedOptimizer,
    "sharded": hvd.ShardedOptimizer,
}


def trainer(kind, layers=2, is_weighted=False):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(4, 4, dtype=torch.float64) for _ in range(layers)))
    plain = torch.optim.SGD(model.parameters(), 0.01, foreach=True)
    optimizer = WRAPPERS[kind](plain, model.named_parameters())

    def step():
        optimizer.zero_grad()
        if is_weighted:
            optimizer.set_batch_weight(hvd.rank() + 1)
        error_of(model)(hvd.rank()).backward()
        optimizer.step()

    for _ in range(2):
        step()
    return model, optimizer, step


def counted(function):
    before = hvd.stats()
    function()
    return {key: hvd.stats()[key] - before[key] for key in ("rounds", "transfers")}


@shm(2, 3)
def test_a_steady_step_transfers_only_its_buckets():
    for kind in WRAPPERS:
        for is_weighted in False, True:
            *_, step = trainer(kind, is_weighted=is_weighted)
            counts = [counted(step) for _ in range(20)]
            expected = 2 if kind == "sharded" else 1  # It also gathers the weights.
            assert {count["transfers"] for count in counts} == {expected}
            # Another rank's background thread can begin a round between two submissions.
            assert min(count["rounds"] for count in counts) == expected


@shm(2)
def test_a_steady_step_runs_no_python_for_each_parameter():
    def lines_of_roundel(step):
        count = 0

        def trace(frame, _event, _argument):
            nonlocal count
            if "/bindings/" not in frame.f_code.co_filename:
                return None
            count += 1
            return trace

        gc.collect()  # Or an earlier test's optimizer may be released during the step.
        sys.settrace(trace)
        step()
        sys.settrace(None)
        return count

    for kind in WRAPPERS:
        counts = []
        for layers in 2, 30:
            *_, step = trainer(kind, layers)
            counts.append(lines_of_roundel(step))
            del step, _
        assert 0 < counts[1] < counts[0] + 56, kind


@shm(2, settings=SMALL_BUCKETS)
def test_buckets_are_reduced_in_place_while_the_backward_pass_runs():
    model, optimizer, _ = trainer("backward", 3)
    optimizer.zero_grad()
    made, before = [], hvd.stats()["transfers"]

    def await_a_bucket(_gradient):
        deadline = time.monotonic() + 30
        while hvd.stats()["transfers"] == before:
            assert time.monotonic() < deadline
            time.sleep(0.001)

    for parameter in model.parameters():
        parameter.register_hook(lambda gradient: made.append(gradient.data_ptr()))
    hidden = model[0](batch(hvd.rank()))
    hidden.register_hook(await_a_bucket)
    model[1:](hidden).sum().backward()
    results = [parameter.grad.data_ptr() for parameter in model.parameters()]
    assert sorted(results) == sorted(made) or torch.__version__ < "2.2"  # Older releases copy them.


@shm(2)
def test_a_group_is_one_bucket():
    model = nn.Sequential(mlp(), mlp())
    hvd.broadcast_parameters(model.state_dict(), 0)
    groups = [[model[0][0].bias, model[1][2].bias], [model[0][2].bias]]
    optimizer = hvd.DistributedOptimizer(sgd(model), groups=groups)
    for _ in range(2):
        optimizer.zero_grad()
        assert counted(error_of(model)(hvd.rank()).backward)["transfers"] == 3


@shm(3)
def test_bits_do_not_depend_on_buckets_or_timing():
    def train(bucket_bytes, sync, pause):
        move_to_hosts("aab", ROUNDEL_TRANSPORT="auto", ROUNDEL_FUSION_BYTES=bucket_bytes)
        torch.manual_seed(0)
        model = nn.Sequential(mlp(torch.float32), mlp(torch.float32))
        optimizer = hvd.DistributedOptimizer(sgd(model), sync=sync)
        for step in range(4):
            optimizer.zero_grad()
            hidden = model[0](batch(hvd.rank(), step, dtype=torch.float32))
            hidden.register_hook(lambda _: time.sleep(pause * hvd.rank()))
            model[1](hidden).square().mean().backward()
            optimizer.step()
        return snapshot(model)

    expected = train("64M", "backward", 0)
    for options in ("0", "backward", 0.003), ("100", "step", 0), ("200", "step", 0.003):
        torch.testing.assert_close(train(*options), expected, rtol=0, atol=0)


@shm(2)
def test_an_extra_pass_on_one_rank_is_an_error_unless_all_synchronize():
    def train(synchronizes):
        model, optimizer, step = trainer("backward")
        step()
        optimizer.zero_grad()
        for _ in range(hvd.rank() + 1):
            error_of(model)(hvd.rank()).backward()
        if synchronizes:
            optimizer.synchronize()
        optimizer.step()
        step()
        return model

    hvd.check_replicas(train(synchronizes=True))
    with pytest.raises(hvd.RoundelInternalError, match=r"rank 1 ran an extra .*synchronize"):
        train(synchronizes=False)
