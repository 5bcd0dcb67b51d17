"""Collectives and the reducer's buckets in torch.profiler."""

import pytest
import torch

import roundel.torch as hvd
from harness import on_ranks


def profile():
    activities = [torch.profiler.ProfilerActivity.CPU]
    return torch.profiler.profile(activities=activities, record_shapes=True)


def events_of(profiler):
    """Roundel's events in order, each as its name without the prefix and its inputs' shapes."""
    own = [event for event in profiler.events() if event.name.startswith("roundel:")]
    own.sort(key=lambda event: event.time_range.start)
    return [(event.name.removeprefix("roundel:"), event.input_shapes) for event in own]


@on_ranks(2, transports=["shm"])
def test_each_collective_is_one_event():
    matrix, vector = torch.ones(4, 3), torch.ones(2, requires_grad=True)
    hvd.allreduce(matrix)
    with profile() as profiler:
        hvd.allreduce_(matrix)
        hvd.grouped_allreduce([matrix, matrix[0]], prescale_factor=2)
        hvd.synchronize(hvd.broadcast_async(matrix, 0))
        hvd.allgather(vector).sum().backward()
        hvd.alltoall(matrix, [1, 3])
        hvd.reducescatter(matrix)
        hvd.reduce(matrix, 0)
        hvd.gather(matrix, 0)
        hvd.scatter(matrix, 0)
        hvd.send(matrix, 1) if hvd.rank() == 0 else hvd.receive(matrix, 0)
        with pytest.raises(ValueError, match="cannot use this str"):
            hvd.allreduce_("text")
        hvd.barrier()
    hvd.allreduce(matrix)
    assert events_of(profiler) == [
        ("allreduce", [[4, 3]]),
        ("allreduce", [[4, 3], [3]]),
        ("broadcast", [[4, 3]]),
        ("wait", []),
        ("allgather", [[2]]),
        ("allreduce", [[4]]),
        *(
            (name, [[4, 3]])
            for name in ("alltoall", "reducescatter", "reduce", "gather", "scatter")
        ),
        (["send", "receive"][hvd.rank()], [[4, 3]]),
        ("allreduce", []),
        ("barrier", []),
    ]


@pytest.mark.parametrize("is_sharded", [False, True])
@on_ranks(2, transports=["shm"], settings={"ROUNDEL_FUSION_BYTES": "1000"})
def test_each_bucket_is_one_event_in_every_step(is_sharded):
    model = torch.nn.Sequential(torch.nn.Linear(10, 30), torch.nn.Linear(30, 14))
    hvd.broadcast_parameters(model.state_dict(), 0)
    wrap = hvd.ShardedOptimizer if is_sharded else hvd.DistributedOptimizer
    optimizer = wrap(torch.optim.SGD(model.parameters(), lr=0.1), model.named_parameters())
    for _ in range(3):
        optimizer.zero_grad()
        with profile() as profiler:
            model(torch.ones(1, 10)).sum().backward()
            optimizer.step()
        events = events_of(profiler)
        collective = "reducescatter" if is_sharded else "allreduce"
        buckets = [sorted(shapes) for name, shapes in events if name == collective]
        assert buckets == [[[14], [14, 30]], [[30], [30, 10]]]
        assert ("wait", []) in events
