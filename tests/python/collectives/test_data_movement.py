"""The collectives that move data without reducing it."""

import numpy as np

import roundel.numpy as rd
from answers import DTYPES, assert_equal, data, each_framework, interface
from harness import on_ranks


def blocking_and_async(api, name):
    start = getattr(api, name.replace(name.rstrip("_"), name.rstrip("_") + "_async"))
    return [getattr(api, name), lambda *arguments: api.synchronize(start(*arguments))]


def check_gathers(api, make, dtype, width):
    rank, root = api.rank(), api.size() - 1
    inputs = [data(r, ((r + 2) % 3, width), dtype) for r in range(api.size())]
    own, joined = make(inputs[rank]), np.concatenate(inputs)
    for allgather in blocking_and_async(api, "allgather"):
        assert_equal(allgather(own), joined)
    for grouped in blocking_and_async(api, "grouped_allgather"):
        first, second = grouped([own, make(np.int32(rank))])
        assert_equal(first, joined)
        assert_equal(second, np.arange(api.size(), dtype="int32"))
    for gather in blocking_and_async(api, "gather"):
        result = gather(own, root)
        assert_equal(result, joined) if rank == root else np.testing.assert_equal(result, None)


def check_broadcasts(api, make, dtype, width):
    root = api.size() // 2
    own, expected = data(api.rank(), (2, width), dtype), data(root, (2, width), dtype)
    for broadcast in blocking_and_async(api, "broadcast"):
        assert_equal(broadcast(tensor := make(own), root), expected)
        assert_equal(tensor, own)
    for broadcast_ in blocking_and_async(api, "broadcast_"):
        tensor = make(own)
        assert broadcast_(tensor, root) is tensor
        assert_equal(tensor, expected)
    for grouped_ in blocking_and_async(api, "grouped_broadcast_"):
        grouped_(group := [make(own), make(api.rank())], root)
        assert_equal(group[0], expected)
        assert group[1] == root


def check_scatters(api, make, dtype, width):
    rank, ranks, root = api.rank(), range(api.size()), api.size() - 1
    splits = [[(source + 2 * target) % 3 for target in ranks] for source in ranks]
    inputs = [data(r, (2 * api.size() + 1, width), dtype) for r in ranks]  # Some rows stay unsent.
    mine = [np.split(inputs[r], np.cumsum(splits[r]))[rank] for r in ranks]
    own = make(inputs[rank])
    forms = [splits[rank], make(np.int32(splits[rank]))]
    for alltoall, given in zip(blocking_and_async(api, "alltoall"), forms, strict=True):
        result, received = alltoall(own, given)
        assert_equal(result, np.concatenate(mine))
        assert received.tolist() == [len(part) for part in mine]
    even = np.concatenate([array[2 * rank : 2 * rank + 2] for array in inputs])
    assert_equal(api.alltoall(own[:-1]), even)
    assert api.synchronize(api.alltoall_async(own[:-1]))[1].tolist() == [2] * api.size()
    for scatter in blocking_and_async(api, "scatter"):
        assert_equal(scatter(own, root), np.array_split(inputs[root], api.size())[rank])
        result = scatter(own, root, splits[root]) if rank == root else scatter(own[:0], root)
        assert_equal(result, mine[root])


def check_ring(api, make, dtype, width):
    if api.size() == 1:
        return
    before, after = (api.rank() - 1) % api.size(), (api.rank() + 1) % api.size()
    own, expected = data(api.rank(), (2, width), dtype), data(before, (2, width), dtype)
    handle = api.send_async(make(own), after)
    assert_equal(api.receive(make(own), before), expected)
    assert api.synchronize(handle) is None
    handle = api.receive_async(make(own), before, "named")
    assert api.send(make(own), after, "named") is None
    assert_equal(api.synchronize(handle), expected)


CHECKS = [check_gathers, check_broadcasts, check_scatters, check_ring]


@each_framework
@on_ranks(1, 2, 3)
def test_every_form_and_dtype(framework):
    for dtype in DTYPES:
        for check in CHECKS:
            check(*interface(framework), dtype, 3)


@on_ranks(2, 4, 5)
def test_empty_rows_and_large_ones():
    for width in (0, 1, 150_001):
        for check in CHECKS:
            check(rd, np.array, "float32", width)


@on_ranks(3)
def test_an_output_outlives_the_runtime():
    gathered = rd.allgather(np.full(1000, rd.rank()))
    rd.shutdown()
    gathered += 1
    assert_equal(gathered, np.repeat([1, 2, 3], 1000))
