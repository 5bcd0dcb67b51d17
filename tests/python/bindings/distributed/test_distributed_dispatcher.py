"""What rests on the dispatcher: tensor subclasses, the profiler, hooks and the recorder."""

import json
import os

import pytest
import torch
import torch.distributed as dist

from backends import default_group, in_group, needs_c10d_backend
from harness import on_ranks


@in_group(2)
def test_the_profiler_shows_collectives_with_their_shapes():
    rank = dist.get_rank()
    with torch.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(torch.ones(2, 3))
        work = dist.all_gather([torch.ones(4), torch.ones(4)], torch.ones(4), async_op=True)
        dist.broadcast(torch.ones(5), 0, async_op=True).get_future().wait()
        work.wait()
        dist.send(torch.ones(6), 1) if rank == 0 else dist.recv(torch.ones(6), 0)
    shapes = {e.name: e.input_shapes for e in profile.events() if e.name.startswith("roundel:")}
    assert shapes == {
        "roundel:all_reduce": [[2, 3]],
        "roundel:all_gather": [[4]],
        "roundel:broadcast": [[5]],
        "roundel:recv" if rank else "roundel:send": [[6]],
    }


@needs_c10d_backend
@in_group(2)
def test_comm_debug_mode_counts_collectives():
    from torch.distributed.tensor.debug import CommDebugMode

    with CommDebugMode() as mode:
        for _ in range(2):
            dist.all_reduce(torch.ones(1))
        dist.broadcast(torch.ones(1), 0)
    counts = {str(operator): count for operator, count in mode.get_comm_counts().items()}
    assert counts == {"c10d.allreduce_": 2, "c10d.broadcast_": 1}


@needs_c10d_backend
@in_group(2)
def test_the_result_of_a_functional_collective_is_an_input():
    from torch.distributed import _functional_collectives as functional

    for part in (slice(None), slice(1, 3)):
        pending = functional.all_reduce(torch.arange(4.0), "sum", dist.group.WORLD)[part]
        dist.all_reduce(pending)
        assert pending.tolist() == [0, 4, 8, 12][part]


@in_group(2)
def test_reducing_a_saved_tensor_is_an_error_in_backward():
    loss = torch.ones((), requires_grad=True).exp()
    dist.all_reduce(loss)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@needs_c10d_backend
@in_group(2)
def test_hooks_and_sequence_numbers():
    group, seen = dist.new_group(), []
    group.register_pre_hook(1, lambda call: seen.append(("pre", call.name.name)))
    group.register_post_hook(1, lambda call: seen.append(("post", call.name.name)))
    dist.all_reduce(torch.ones(1), group=group)
    dist.barrier(group)
    assert seen == [(when, name) for name in ("ALLREDUCE", "BARRIER") for when in ("pre", "post")]
    assert group._get_sequence_number_for_group() == 2


@needs_c10d_backend
@in_group(2)
def test_pytorchs_flight_recorder_tells_finished_from_waiting():
    def last_states():
        trace = torch._C._distributed_c10d._dump_fr_trace_json(backend="roundel")
        return [(e["profiling_name"], e["state"]) for e in json.loads(trace)["entries"][-2:]]

    dist.all_reduce(torch.ones(1))
    if dist.get_rank() == 0:
        work = dist.irecv(torch.ones(1), 1)
        (name, state), (_, waiting) = last_states()
        assert (name, state, waiting) == ("roundel:all_reduce", "completed", "scheduled")
    dist.barrier()
    (work if dist.get_rank() == 0 else dist.isend(torch.ones(1), 0)).wait()
    assert [state for _, state in last_states()] == ["completed"] * 2


@needs_c10d_backend
@on_ranks(2, transports=("shm",))
def test_pytorchs_nan_check():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(os.environ, "TORCH_DIST_NAN_CHECK", "1")
        with default_group(), pytest.raises(RuntimeError, match="NaN"):
            dist.all_reduce(torch.tensor([float("nan")]))
