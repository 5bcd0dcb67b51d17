"""torch.distributed's collectives, compared with results computed from all ranks' inputs."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.testing import assert_close

from backends import in_group, needs_torch

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
COMBINE = {
    "SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


def input_of(rank, *shape):
    return torch.randint(-9, 100, shape, generator=torch.Generator().manual_seed(rank))


def blank(*shape):
    return torch.zeros(shape, dtype=torch.int64)


def transposed(tensor):
    """The same values, not contiguous."""
    return tensor.t().contiguous().t()


def check_every_collective(group, ranks):
    """`ranks` are the members in the group's order."""
    size, group_rank, root = len(ranks), ranks.index(dist.get_rank()), ranks[-1]
    for is_async in (False, True):
        for lay_out in (torch.clone, transposed):

            def call(function, *arguments, is_async=is_async, **options):
                work = function(*arguments, group=group, async_op=is_async, **options)
                assert work.wait() if is_async else work is None

            inputs = [input_of(rank, 2 * size, 3) for rank in ranks]
            check_reductions(call, lay_out, inputs, group_rank, root)
            check_data_movement(call, lay_out, inputs, group_rank, root)


def check_reductions(call, lay_out, inputs, group_rank, root):
    own = inputs[group_rank]
    for name, combine in COMBINE.items():
        op, total = getattr(ReduceOp, name), functools.reduce(combine, inputs)
        call(dist.all_reduce, tensor := lay_out(own), op)
        assert_close(tensor, total)
        call(dist.reduce, tensor := lay_out(own), root, op)
        assert_close(tensor, total if dist.get_rank() == root else own)
        call(dist.reduce_scatter_tensor, share := lay_out(blank(2, 3)), lay_out(own), op)
        assert_close(share, total.split(2)[group_rank])
        call(dist.reduce_scatter, share := lay_out(blank(2, 3)), list(own.split(2)), op)
        assert_close(share, total.split(2)[group_rank])
    call(dist.all_reduce, tensor := lay_out(own.float()), ReduceOp.AVG)
    assert_close(tensor, torch.stack(inputs).float().mean(0))


def check_data_movement(call, lay_out, inputs, group_rank, root):
    own, size, is_root = lay_out(inputs[group_rank]), len(inputs), dist.get_rank() == root

    def blanks(*shape):
        return [lay_out(blank(*shape)) for _ in inputs]

    call(dist.broadcast, tensor := lay_out(own.clone()), root)
    assert_close(tensor, inputs[-1])
    call(dist.all_gather, parts := blanks(*own.shape), own)
    assert_close(parts, inputs)
    call(dist.all_gather_into_tensor, whole := lay_out(blank(2 * size * size, 3)), own)
    assert_close(whole, torch.cat(inputs))
    call(dist.gather, own, parts := blanks(*own.shape) if is_root else None, root)
    assert_close(parts, inputs if is_root else None)
    call(dist.scatter, share := lay_out(blank(2, 3)), list(own.split(2)) if is_root else None, root)
    assert_close(share, inputs[-1].split(2)[group_rank])
    scattered = [tensor.split(2)[group_rank] for tensor in inputs]
    call(dist.all_to_all, parts := blanks(2, 3), list(own.split(2)))
    assert_close(parts, scattered)
    call(dist.all_to_all_single, whole := lay_out(blank(*own.shape)), own)
    assert_close(whole, torch.cat(scattered))
    # Member k gets k rows from each.
    rows = list(range(size))
    whole = lay_out(blank(size * group_rank, 3))
    call(dist.all_to_all_single, whole, own[: sum(rows)], [group_rank] * size, rows)
    assert_close(
        whole, torch.cat([tensor[: sum(rows)].split(rows)[group_rank] for tensor in inputs])
    )
    call(dist.barrier)


@in_group(1, 3, transports=("shm", "tcp"))
def test_every_collective():
    assert dist.get_backend() == "roundel"
    check_every_collective(None, list(range(dist.get_world_size())))


@in_group(3, transports=("shm", "tcp"))
def test_overlapping_and_repeated_subgroups():
    for ranks in ([0, 2], [1, 2], [0, 2], [1], [0, 1, 2]):
        group = dist.new_group(ranks)
        if dist.get_rank() in ranks:
            check_every_collective(group, ranks)
            dist.destroy_process_group(group)
        else:
            assert group == dist.GroupMember.NON_GROUP_MEMBER


@needs_torch("2.14", "a group in another order")
@in_group(3)
def test_a_group_keeps_its_order():
    check_every_collective(dist.new_group([2, 0, 1], sort_ranks=False), [2, 0, 1])


@in_group(3)
def test_a_group_that_only_its_members_create():
    if dist.get_rank() > 0:
        check_every_collective(dist.new_group([1, 2], use_local_synchronization=True), [1, 2])


@in_group(2)
def test_groups_of_the_same_ranks_are_independent():
    groups = [dist.group.WORLD, dist.new_group(), dist.new_group()]
    tensors = [torch.full((3,), 10.0**k) for k in range(3)]
    order = (0, 1, 2) if dist.get_rank() == 0 else (2, 0, 1)
    for work in [dist.all_reduce(tensors[k], group=groups[k], async_op=True) for k in order]:
        work.wait()
    assert [tensor[0] for tensor in tensors] == [2, 20, 200]


@in_group(3)
def test_parts_of_unequal_sizes():
    rank = dist.get_rank()
    dist.all_gather(parts := [blank(k, 2) for k in range(3)], input_of(rank, rank, 2))
    assert_close(parts, [input_of(k, k, 2) for k in range(3)])
    dist.reduce_scatter(share := blank(rank, 2), [input_of(k, k, 2) for k in range(3)])
    assert_close(share, 3 * input_of(rank, rank, 2))


@in_group(2, 3, transports=("shm", "tcp"))
def test_a_part_may_be_a_view_of_the_whole_tensor():
    rank, size, count = dist.get_rank(), dist.get_world_size(), 300_000
    whole = blank(size, count)
    whole[rank] = input_of(rank, count)
    dist.all_gather_into_tensor(whole, whole[rank])
    assert_close(whole, torch.stack([input_of(k, count) for k in range(size)]))
    dist.reduce_scatter_tensor(whole[rank], whole)
    assert_close(whole[rank], size * input_of(rank, count))


@in_group(2)
def test_kinds_of_tensor():
    rank = dist.get_rank()
    for dtype in (torch.bfloat16, torch.float16, torch.uint8, torch.complex64):
        dist.all_reduce(tensor := torch.full((5,), rank + 1).to(dtype))
        assert_close(tensor, torch.full((5,), 3).to(dtype))
    dist.all_reduce(flags := torch.tensor([rank == 0, False]))
    assert flags.tolist() == [True, False]
    dist.all_reduce(one := torch.ones([1] * rank))  # Only the number of elements must agree.
    assert one.item() == 2
    dist.all_reduce(torch.empty(0, 3))
    dist.broadcast(weight := torch.nn.Parameter(torch.full((2, 2), float(rank))), 1)
    assert weight.sum() == 4
    small = torch.tensor([rank + 1.0]).to(torch.float8_e4m3fn)
    dist.all_gather_into_tensor(both := small.new_empty(2), small)
    assert both.float().tolist() == [1, 2]
    dist.all_reduce(sparse := torch.tensor([[1.0, 0], [0, 0], [0, rank]]).to_sparse(1))
    assert sparse.to_dense().tolist() == [[2, 0], [0, 0], [0, 1]]
    dist.all_reduce(scaled := torch.ones(2), dist._make_nccl_premul_sum(0.25))
    assert scaled.tolist() == [0.5, 0.5]
    with torch.inference_mode():
        work = dist.all_gather(parts := [blank(1), blank(1)], blank(1) + rank, async_op=True)
    work.wait()
    assert parts == [0, 1]


@in_group(2)
def test_coalesced_collectives():
    rank = dist.get_rank()
    tensors = [torch.ones(2), torch.ones(3, 2)]
    with dist._coalescing_manager():
        for tensor in tensors:
            dist.all_reduce(tensor)
    assert_close(tensors, [torch.full((2,), 2.0), torch.full((3, 2), 2.0)])
    wholes, shares = [blank(2), blank(4)], [blank(1), blank(2)]
    with dist._coalescing_manager():
        for whole in wholes:
            dist.all_gather_into_tensor(whole, blank(len(whole) // 2) + rank)
    assert [whole.tolist() for whole in wholes] == [[0, 1], [0, 0, 1, 1]]
    with dist._coalescing_manager(async_ops=True) as batch:
        for share, whole in zip(shares, wholes, strict=True):
            dist.reduce_scatter_tensor(share, whole)
    batch.wait()
    assert [share.tolist() for share in shares] == [[2 * rank], [2 * rank] * 2]
    outputs = [[blank(1), blank(2)] for _ in range(2)]
    dist.all_gather_coalesced(outputs, shares)
    assert [[part.tolist() for part in each] for each in outputs] == [[[0], [0, 0]], [[2], [2, 2]]]


@in_group(2)
def test_the_short_forms_of_a_groups_methods():
    group, tensor = dist.group.WORLD, torch.tensor([dist.get_rank() + 1])
    group.allreduce(tensor, op=ReduceOp.MAX).wait()
    group.allreduce([tensor], ReduceOp.PRODUCT).wait()
    assert group.allreduce([tensor]).get_future().wait() == [8]
    group.broadcast(tensor := tensor + dist.get_rank(), 1).wait()
    assert tensor == 9


@in_group(3)
def test_objects():
    rank = dist.get_rank()
    dist.all_gather_object(words := [None] * 3, "x" * rank)
    assert words == ["", "x", "xx"]
    dist.broadcast_object_list(objects := [{"from": rank}, rank], src=1)
    assert objects == [{"from": 1}, 1]
    dist.gather_object([rank], lists := [None] * 3 if rank == 2 else None, dst=2)
    assert lists == ([[0], [1], [2]] if rank == 2 else None)
    dist.scatter_object_list(own := [None], ["a", "bb", "ccc"], src=0)
    assert len(own[0]) == rank + 1


@in_group(3, transports=("shm", "tcp"))
def test_point_to_point():
    rank = dist.get_rank()
    after, before = (rank + 1) % 3, (rank - 1) % 3
    batch = [
        dist.P2POp(dist.isend, input_of(rank, 4, 2), after),
        dist.P2POp(dist.irecv, received := transposed(blank(4, 2)), before),
    ]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert_close(received, input_of(before, 4, 2))

    pair = dist.new_group([0, 2])
    lanes = [(None, 0), (None, 0), (None, 7), (pair, 0)]
    if rank == 0:
        for work in [dist.isend(blank(1) + k, 2, *lane) for k, lane in enumerate(lanes)]:
            work.wait()
        dist.send(blank(1) + 9, 2, pair)
    elif rank == 2:
        for k in (3, 2, 0, 1):
            dist.recv(received := blank(1), 0, *lanes[k])
            assert received == k
        assert dist.recv(received, group=pair) == 0 and received == 9


@in_group(3, transports=("shm", "tcp"))
def test_receiving_from_any_source():
    rank = dist.get_rank()
    if rank == 0:
        received = {1: [], 2: []}
        for _ in range(6):
            source = dist.recv(message := blank(1))
            received[source].append(message.item())
        assert received == {1: [10, 11, 12], 2: [20, 21, 22]}
        work = dist.irecv(message, tag=5)
        assert not work.is_completed()
    else:
        for count in range(3):
            dist.send(blank(1) + 10 * rank + count, 0)
    dist.barrier()
    if rank == 2:
        dist.send(blank(1) + 7, 0, tag=5)
    dist.barrier()  # The send must complete before rank 0 waits for it.
    if rank == 0:
        assert work.wait() and work._source_rank() == 2 and message == 7


@in_group(3)
def test_receives_from_any_source_match_in_the_order_of_their_calls():
    sources, messages = [None, None, 1, None, 1, None], torch.zeros(6, 1)
    if dist.get_rank() == 0:
        works = [dist.irecv(*pair) for pair in zip(messages, sources, strict=True)]
    dist.barrier()
    if dist.get_rank() == 0:
        assert all(work.wait() for work in works)
        assert messages.view(-1).tolist() == [0, 1, 2, 3, 4, 5]
    elif dist.get_rank() == 1:
        for message in torch.arange(6.0).split(1):
            dist.send(message, 0)
    dist.barrier()


@in_group(2)
def test_a_refused_receive_does_not_use_up_a_message():
    if dist.get_rank() == 0:
        with pytest.raises(ValueError):
            dist.recv(torch.zeros(1).expand(2), 1)
        dist.recv(message := torch.zeros(2), 1)
        assert message.tolist() == [1, 1]
    else:
        dist.send(torch.ones(2), 0)


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
@in_group(3)
def test_8_bit_floats_are_reduced_in_float32(dtype):
    def small(*values):
        return torch.tensor(values).to(getattr(torch, dtype))

    # Added in 8 bits, 16 + 1 would round to 16 at each step.
    rank, size = dist.get_rank(), 1 if dtype == "float8_e4m3fn" else 2
    own, total = 16.0 if rank == 0 else 1.0 * size, 16.0 + 2 * size
    dist.all_reduce(tensor := small(own))
    assert tensor.float() == total
    dist.reduce(tensor := small(own), 1)
    assert tensor.float() == (total if rank == 1 else own)
    dist.reduce_scatter_tensor(share := small(0.0), small(own, own, own))
    assert share.float() == total
    for counts in ((1, 1, 1), (1, 2, 3)):
        parts = [small(*[own] * count) for count in counts]
        dist.reduce_scatter(share := torch.empty_like(parts[rank]), parts)
        assert share.float().tolist() == [total] * counts[rank]
