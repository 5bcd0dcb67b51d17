"""Strides, empty tensors, scalars and sizes beyond 32 bits."""

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import roundel.numpy as rd
from answers import (
    DTYPES,
    all_inputs,
    assert_close,
    assert_equal,
    data,
    each_framework,
    interface,
    ops_for,
    reduction,
)
from harness import on_ranks, run_on_ranks


def laid_out(array, order, steps):
    """Return the same values with permuted and strided axes, and their underlying buffer."""
    sizes = [array.shape[axis] * abs(steps[axis]) for axis in order]
    buffer = np.zeros(sizes, array.dtype)
    view = buffer.transpose(np.argsort(order))[(*(slice(None, None, step) for step in steps), ...)]
    view[...] = array
    return view, buffer


def check_layout(inputs, op, order, steps):
    view, buffer = laid_out(inputs[rd.rank()], order, steps)
    expected = reduction(inputs, op)
    assert_close(rd.allreduce(view, op=op), expected)
    assert_close(rd.reducescatter(view, op=op), np.array_split(expected, rd.size())[rd.rank()])
    assert_equal(rd.allgather(view), np.concatenate(inputs))
    assert_equal(rd.broadcast(view, 1), inputs[1])
    assert_close(rd.allreduce_(view, op=op), expected)
    view[...] = inputs[rd.rank()]
    assert_equal(rd.broadcast_(view, 0), inputs[0])
    view[...] = 0
    assert not buffer.any(), "the gaps between the elements were written"


@on_ranks(2, 3)
def test_numpy_layouts():
    layouts = [
        ((0, 1, 2), (1, 1, 1)),
        ((2, 1, 0), (1, 1, 1)),
        ((0, 1, 2), (-1, -1, -1)),
        ((1, 2, 0), (2, -3, 1)),
    ]
    for shape in [(4, 3, 5), (31, 50, 67)]:
        for index, layout in enumerate(layouts):
            check_layout(all_inputs(shape), rd.Sum, *layout)
            check_layout(all_inputs(shape), rd.Sum, *layouts[(index + rd.rank()) % len(layouts)])


@st.composite
def cases(draw):
    shape = draw(st.lists(st.integers(0, 6), min_size=1, max_size=5))
    dtype = draw(st.sampled_from(DTYPES))
    steps = st.tuples(*[st.sampled_from([1, 1, -1, 2, -2])] * len(shape))
    layouts = st.tuples(st.permutations(range(len(shape))), steps)
    return shape, dtype, draw(st.sampled_from(ops_for(dtype))), [draw(layouts) for _ in range(3)]


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(cases())
def test_any_layout_on_each_rank(case):
    shape, dtype, op, layouts = case
    run_on_ranks(3, lambda: check_layout(all_inputs(shape, dtype), op, *layouts[rd.rank()]))


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(0, 40), min_size=9, max_size=9), st.sampled_from([1, 7, 3001]))
def test_alltoall_undoes_itself(counts, width):
    def body():
        splits = counts[3 * rd.rank() : 3 * rd.rank() + 3]
        own = data(rd.rank(), (sum(splits), width))
        there, received = rd.alltoall(own, splits)
        assert received.tolist() == counts[rd.rank() :: 3]
        assert_equal(rd.alltoall(there, received)[0], own)

    run_on_ranks(3, body)


@on_ranks(2, transports=["shm"])
def test_unusual_numpy_inputs():
    inputs = all_inputs(5, "float64")
    own, expected = inputs[rd.rank()], reduction(inputs)
    record = np.zeros(5, [("pad", "u1"), ("value", "f8")])
    record["value"] = own
    unaligned = np.frombuffer(b"\0" + own.tobytes(), offset=1)
    for form in [own.tolist(), tuple(own), own.astype(">f8"), record["value"], unaligned]:
        assert_close(rd.allreduce(form), expected)
    assert rd.allgather((rd.rank(), 7)).tolist() == [0, 7, 1, 7]
    assert rd.allreduce(float(rd.rank())) == 0.5
    assert_close(rd.allreduce(np.broadcast_to(own, (3, 5))), np.tile(expected, (3, 1)))
    # An in-place collective cannot convert them by copying.
    for form in [own.tolist(), tuple(own), own.astype(">f8"), record["value"], unaligned]:
        with pytest.raises(ValueError, match="cannot use"):
            rd.allreduce_(form)


@on_ranks(2, 3)
def test_torch_layouts():
    import torch

    import roundel.torch as hvd

    inputs = all_inputs((2, 3, 4, 5))
    own, expected = torch.tensor(inputs[hvd.rank()]), reduction(inputs)
    for is_last in (True, hvd.rank() == 0):
        layout = torch.channels_last if is_last else torch.contiguous_format
        tensor = own.clone(memory_format=layout)
        assert_equal(hvd.allgather(tensor), np.concatenate(inputs))
        for result in (hvd.allreduce(tensor), hvd.allreduce_(tensor)):
            assert_close(result, expected)
            assert result.is_contiguous(memory_format=layout)
    assert_close(hvd.allreduce(own[:1].expand(6, 3, 4, 5)), np.repeat(expected[:1], 6, 0))
    assert_close(hvd.allreduce_(own.clone()[1:, ::2].mT), expected[1:, ::2].swapaxes(2, 3))

    inputs = all_inputs(4, "complex64")
    own, expected = torch.tensor(inputs[hvd.rank()]), reduction(inputs)
    assert_close(hvd.allreduce(own.conj()), expected.conj())
    assert_close(hvd.allreduce(own.conj().imag), -expected.imag)


@each_framework
@on_ranks(1, 3)
def test_empty_tensors_and_scalars(framework):
    api, make = interface(framework)
    for shape in [(0,), (0, 3), (3, 0), (), (1,) * 9]:
        inputs = all_inputs(shape)
        own = make(inputs[api.rank()])
        assert_close(api.allreduce(own), reduction(inputs))
        assert_equal(api.broadcast(own, 0), inputs[0])
        assert_equal(api.allgather(own), np.concatenate(np.atleast_1d(*inputs, 0)[:-1]))
        assert_close(api.allreduce_(own), reduction(inputs))


@pytest.mark.slow
@pytest.mark.skipif(psutil.virtual_memory().available < 6 << 30, reason="needs 6 GiB of memory")
@on_ranks(2, transports=["shm"])
def test_more_than_2_to_the_31_elements():
    row = data(rd.rank(), 1_000_003, "int8")
    tensor = np.tile(row, 2148)
    assert tensor.size > 2**31
    rd.allreduce_(tensor, op=rd.Sum)
    expected = reduction(all_inputs(row.size, "int8"), rd.Sum)
    assert all(np.array_equal(part, expected) for part in tensor.reshape(-1, row.size))
