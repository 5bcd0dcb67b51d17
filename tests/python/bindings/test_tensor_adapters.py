"""A framework that Roundel has never heard of gets the collectives through DLPack."""

import re
import weakref

import numpy as np
import pytest

import roundel.numpy as rd
from harness import ROOT, on_ranks

PAGE = ROOT / "docs/developers/adding-a-framework.md"


def toy_framework():
    """Run the developer page's example, and return its tensor type and its collectives."""
    namespace = {}
    for block in re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL):
        exec(block, namespace)
    return namespace["ToyTensor"], namespace["collectives"]


@on_ranks(2, transports=("shm",))
def test_a_registered_type_is_imported_and_exported():
    tensor_type, toy = toy_framework()
    own = tensor_type(np.full(rd.rank() + 1, rd.rank() + 1.0))

    gathered = toy.allgather(own)
    assert type(gathered) is tensor_type
    assert gathered.array.tolist() == [1, 2, 2]

    summed = toy.allreduce(gathered, op=rd.Sum)
    assert type(summed) is tensor_type
    assert summed.array.tolist() == [2, 4, 4]
    assert type(rd.allgather(own.array)) is np.ndarray


@on_ranks(2, transports=("shm",))
def test_an_import_holds_the_memory_until_the_operation_ends():
    tensor_type, toy = toy_framework()
    tensor = tensor_type(np.ones(1000))
    memory = weakref.ref(tensor.array)

    handle = toy.allreduce_async(tensor, op=rd.Sum)
    tensor.array = None
    assert memory() is not None
    assert rd.synchronize(handle).array.tolist() == [2] * 1000
    assert memory() is None


@on_ranks(2, transports=("shm",))
def test_an_unsupported_dtype_is_refused_by_the_types_name():
    tensor_type, toy = toy_framework()
    with pytest.raises(ValueError, match=r"cannot use this .*ToyTensor"):
        toy.allreduce(tensor_type(np.array(["text"])))
