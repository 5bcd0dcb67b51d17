"""Seeded inputs that every rank can reproduce, and the expected results from NumPy."""

import importlib

import numpy as np
import pytest

import roundel.numpy as rd

FLOATS = ["float16", "float32", "float64"]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = [*FLOATS, *INTEGERS, "bool", "complex64", "complex128"]
OPS = [rd.Sum, rd.Average, rd.Min, rd.Max, rd.Product]

each_framework = pytest.mark.parametrize("framework", ["numpy", "torch"])


def interface(framework):
    """A framework's Roundel module, and a function that copies an array into its tensor type."""
    module = importlib.import_module(f"roundel.{framework}")
    return module, np.array if framework == "numpy" else importlib.import_module("torch").tensor


def data(rank, shape, dtype="float32", seed=0):
    random = np.random.default_rng([rank, seed])
    dtype = np.dtype(dtype)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return random.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    values = random.standard_normal(shape)
    if dtype.kind == "c":
        values = values + 1j * random.standard_normal(shape)
    return np.asarray(values > 0 if dtype.kind == "b" else values, dtype)


def all_inputs(shape, dtype="float32", seed=0):
    return [data(rank, shape, dtype, seed) for rank in range(rd.size())]


def ops_for(dtype):
    return {"b": [rd.Sum, rd.Min, rd.Max, rd.Product], "c": OPS[:2]}.get(np.dtype(dtype).kind, OPS)


def reduction(arrays, op=rd.Average):
    """Reduce in rank order. Integers wrap, but their average is exact and rounds toward zero."""
    dtype = arrays[0].dtype
    if op == rd.Average and dtype.kind in "iu":
        total = np.asarray(sum(array.astype(object) for array in arrays), object)
        return np.asarray(np.sign(total) * (abs(total) // len(arrays)), dtype)
    combine = {rd.Min: np.minimum, rd.Max: np.maximum, rd.Product: np.multiply}.get(op, np.add)
    total = arrays[0].astype("float32" if dtype == "float16" else dtype)
    for array in arrays[1:]:
        total = combine(total, array)
    return np.asarray(total / len(arrays) if op == rd.Average else total, dtype)


def assert_equal(actual, expected):
    np.testing.assert_array_equal(np.asarray(actual), expected, strict=True)


def assert_close(actual, expected):
    """Compare floats except for their last bits, since an average may multiply or divide."""
    actual = np.asarray(actual)
    if expected.dtype.kind not in "fc":
        return assert_equal(actual, expected)
    limits = np.finfo(expected.dtype)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    return np.testing.assert_allclose(actual, expected, 2 * limits.eps, limits.tiny)
