"""Allreduce, reduce and reducescatter: every form, dtype, op and scale."""

import numpy as np
import pytest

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
from harness import on_ranks


@on_ranks(1, 2, 3, 4, 5)
def test_every_dtype_and_op():
    rank, root = rd.rank(), rd.size() - 1
    for dtype in DTYPES:
        for shape in [(7, 3), (4099,)]:
            inputs = all_inputs(shape, dtype)
            for op in ops_for(dtype):
                expected = reduction(inputs, op)
                check = assert_close if op == rd.Average else assert_equal
                name = f"{dtype} {shape} {op}"
                handles = [
                    rd.allreduce_async(inputs[rank], name=name, op=op),
                    rd.reducescatter_async(inputs[rank], name, op),
                    rd.reduce_async(inputs[rank], root, name, op),
                ]
                whole, share, at_root = map(rd.synchronize, handles)
                check(whole, expected)
                check(share, np.array_split(expected, rd.size())[rank])
                if rank == root:
                    check(at_root, expected)


@each_framework
@on_ranks(1, 2, 3)
def test_every_form_of_allreduce(framework):
    api, make = interface(framework)
    inputs = [all_inputs((5, 2)), all_inputs(3, "int64"), all_inputs((), "float64")]
    own, expected = [i[api.rank()] for i in inputs], [reduction(i) for i in inputs]
    for form in ["allreduce", "allreduce_", "allreduce_async", "allreduce_async_"]:
        finish = api.synchronize if "async" in form else lambda result: result
        singles, group = [make(a) for a in own], [make(a) for a in own]
        results = [finish(getattr(api, form)(tensor)) for tensor in singles]
        results += finish(getattr(api, "grouped_" + form)(group))
        for i, (tensor, result) in enumerate(zip(singles + group, results, strict=True)):
            assert type(result) is type(tensor)
            assert_close(result, expected[i % 3])
            if form.endswith("_"):
                assert result is tensor
            else:
                assert_equal(tensor, own[i % 3])


@each_framework
@on_ranks(1, 3)
def test_every_form_of_reduce_and_reducescatter(framework):
    api, make = interface(framework)
    rank, root = api.rank(), api.size() // 2
    inputs = all_inputs((5, 2))
    own, mean = inputs[rank], reduction(inputs)
    for suffix, finish in [("", lambda result: result), ("_async", api.synchronize)]:
        result = finish(getattr(api, f"reduce{suffix}")(make(own), root))
        tensor = make(own)
        assert finish(getattr(api, f"reduce{suffix}_")(tensor, root)) is tensor
        assert_close(tensor, mean if rank == root else own)
        assert_close(result, mean) if rank == root else np.testing.assert_equal(result, None)

        share = np.array_split(mean, api.size())[rank]
        assert_close(finish(getattr(api, f"reducescatter{suffix}")(make(own))), share)
        grouped = getattr(api, f"grouped_reducescatter{suffix}")
        first, second = finish(grouped([make(own), make(own[:1])]))
        assert_close(first, share)
        assert_close(second, mean[: int(rank == 0)])


@on_ranks(1, 2, 3)
def test_scale_factors():
    scales = {"prescale_factor": 0.5, "postscale_factor": -4.0}
    for dtype in ["float16", "float32", "float64", "complex64"]:
        inputs = all_inputs(100, dtype)
        for op in ops_for(dtype):
            wide = [a.astype("float32" if dtype == "float16" else dtype) / 2 for a in inputs]
            expected = (reduction(wide, op) * -4).astype(dtype)
            assert_close(rd.allreduce(inputs[rd.rank()], op=op, **scales), expected)
            share = rd.reducescatter(inputs[rd.rank()], op=op, **scales)
            assert_close(share, np.array_split(expected, rd.size())[rd.rank()])


@on_ranks(1, 3)
def test_integers_are_truncated_after_each_scaling():
    inputs = [np.arange(-20, 20, dtype="int32") * (rank + 1) for rank in range(rd.size())]
    expected = np.trunc(sum(np.trunc(a * 0.3) for a in inputs) * 1.7).astype("int32")
    result = rd.allreduce(inputs[rd.rank()], op=rd.Sum, prescale_factor=0.3, postscale_factor=1.7)
    assert_equal(result, expected)


@on_ranks(3)
def test_extreme_floats():
    largest = np.full(100, 65504, "float16")
    assert_equal(rd.allreduce(largest), largest)
    for dtype in ["float16", "float32", "float64"]:
        own = np.where(np.arange(99) % 3 == rd.rank(), np.nan, 1).astype(dtype)
        for op in (rd.Min, rd.Max):
            assert np.isnan(rd.allreduce(own, op=op)).all()


@on_ranks(2, 5)
def test_bits_depend_on_neither_size_nor_fusion():
    inputs = all_inputs(700_001)
    own, expected = inputs[rd.rank()], reduction(inputs, rd.Sum)
    assert_equal(rd.allreduce(own, op=rd.Sum), expected)
    pieces = np.split(own, [1, 4, 100, 1025, 70_000, 70_003])
    handles = [rd.allreduce_async(piece, op=rd.Sum) for piece in pieces]
    assert_equal(np.concatenate([rd.synchronize(handle) for handle in handles]), expected)


@each_framework
@on_ranks(2, transports=["shm"])
def test_the_average_argument(framework):
    api, make = interface(framework)
    with pytest.warns(DeprecationWarning, match="op"):
        assert api.allreduce(make(1.0), False) == 2
    with pytest.warns(DeprecationWarning, match="op"):
        assert api.allreduce_(make(1.0), True) == 1
    with pytest.raises(ValueError, match="not both"):
        api.allreduce(make(data(0, 1)), average=True, op=api.Sum)


@on_ranks(2, 3)
def test_a_tensor_that_is_twice_in_a_group_is_reduced_once():
    for count in (2, 300_000):
        tied = np.arange(count) + rd.rank()
        rd.grouped_allreduce_([tied, np.ones(5, tied.dtype), tied], op=rd.Sum)
        assert np.array_equal(tied, np.arange(count) * rd.size() + sum(range(rd.size())))
