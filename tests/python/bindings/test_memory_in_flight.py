"""An operation keeps its memory for as long as it needs it, and no longer."""

import gc
import time
import weakref

import numpy as np
import pytest
import torch

import roundel.torch as hvd
from harness import on_ranks
from roundel import numpy as rd

REPLACEMENTS = {
    "data": lambda tensor: setattr(tensor, "data", tensor.data.double()),
    "set_": lambda tensor: tensor.set_(torch.zeros(3)),
    "swap": lambda tensor: torch.utils.swap_tensors(tensor, torch.zeros(3)),
    "resize_": lambda tensor: tensor.resize_(1 << 24),
    "out": lambda tensor: torch.ones(1 << 24, out=tensor),
    "storage": lambda tensor: tensor.untyped_storage().resize_(0),
    "share": lambda tensor: tensor.share_memory_(),
}


@on_ranks(2, transports=("shm",))
def test_no_change_to_a_tensor_in_flight_frees_its_memory():
    for name, replace in REPLACEMENTS.items():
        if name == "swap" and not hasattr(torch.utils, "swap_tensors"):
            continue
        for submit in hvd.allreduce_async_, hvd.allreduce_async:
            tensor = torch.ones(4096)
            if hvd.rank() == 0:
                handle = submit(tensor, name="x", op=hvd.Sum)
                if name in ("data", "set_", "swap"):
                    replace(tensor)
                else:
                    with pytest.raises(RuntimeError, match=r"not resizable|in flight"):
                        replace(tensor)
            # If the memory had been freed, one of these would most likely reuse it.
            others = [torch.full((4096,), 7.0) for _ in range(200)]
            hvd.barrier()
            if hvd.rank() == 1:
                assert hvd.synchronize(submit(tensor, name="x", op=hvd.Sum)).eq(2).all(), name
            else:
                hvd.synchronize(handle)
            assert all(other.eq(7).all() for other in others), name


@on_ranks(2, transports=("shm",))
def test_a_tensor_can_be_resized_once_its_last_operation_has_completed():
    tensor = torch.ones(8)
    handles = [hvd.allreduce_async_(half) for half in tensor.chunk(2)]
    hvd.synchronize(handles[0])
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.untyped_storage().resize_(1000)
    while not hvd.poll(handles[1]):
        pass
    hvd.allreduce_(tensor.resize_(1000).zero_()).resize_(2000)

    borrowed = torch.from_numpy(np.ones(4))
    hvd.allreduce_(borrowed)
    with pytest.raises(RuntimeError, match="not resizable"):
        borrowed.untyped_storage().resize_(1000)


@on_ranks(2, transports=("shm",))
def test_a_dropped_handle_releases_its_tensor():
    for is_polled in True, False:
        arrays = []
        for _ in range(300):
            handle = rd.allreduce_async_(array := np.ones(4))
            while is_polled and not rd.poll(handle):
                time.sleep(0.0001)
            arrays.append(weakref.ref(array))
        del array, handle
        for _ in range(100):
            rd.barrier()
        gc.collect()
        assert not any(array() is not None for array in arrays)


@on_ranks(2, transports=("shm",))
def test_a_handle_that_is_kept_keeps_its_result_and_a_copy_gets_an_error():
    kept = [rd.allreduce_async(np.full(2, index), op=rd.Sum) for index in range(100)]
    copy = np.array([rd.allreduce_async(np.ones(2))])
    for _ in range(100):
        rd.barrier()
    assert [rd.synchronize(handle)[0] for handle in kept] == list(range(0, 200, 2))
    with pytest.raises(ValueError, match="its handle was dropped"):
        rd.synchronize(copy.item())


@on_ranks(2, transports=("shm",), settings={"ROUNDEL_FUSION_BYTES": "0"})
def test_a_hook_cannot_free_a_gradient_that_is_being_reduced():
    first, last = (torch.nn.Parameter(torch.ones(4096)) for _ in range(2))
    optimizer = torch.optim.SGD([first, last], lr=0)
    optimizer = hvd.DistributedOptimizer(optimizer, [("first", first), ("last", last)])
    others, kept = [], []
    last.register_post_accumulate_grad_hook(lambda parameter: kept.append(parameter.grad))

    def replace_the_others_gradient(_):
        if hvd.rank() == 0:
            kept[-1].data = kept[-1].data.clone()
            others.extend(torch.full((4096,), 7.0) for _ in range(200))

    for step in range(3):
        optimizer.zero_grad()
        hidden = first * 2
        if step == 2:
            hidden.register_hook(replace_the_others_gradient)
            time.sleep(0.2 * hvd.rank())
        (last * hidden).sum().backward()
        if step < 2:
            optimizer.step()
    assert all(other.eq(7).all() for other in others)
    assert hvd.rank() == 0 or last.grad.eq(2).all()
