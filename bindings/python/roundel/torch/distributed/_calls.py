"""Translates PyTorch's collectives into Roundel's.

Tensors travel flat, since PyTorch asks only that ranks agree on the number of elements. A result
goes straight into its tensor where it can. Otherwise the runtime allocates it, and it is copied.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from roundel import _codes as codes
from roundel._core import RoundelInternalError
from roundel.torch.distributed._group_ranks import Members

# Takes the outputs that the runtime allocated, and the rows of each that came from each member.
Delivery = Callable[[list[Tensor], list[list[int]]], None]

_ARITHMETIC = {
    ReduceOp.SUM: codes.Sum,
    ReduceOp.AVG: codes.Average,
    ReduceOp.MIN: codes.Min,
    ReduceOp.MAX: codes.Max,
    ReduceOp.PRODUCT: codes.Product,
}
_BITWISE = {
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}


class Call(NamedTuple):
    """The arguments of `submit_within` that describe an operation."""

    collective: int
    input: Any
    output: Any
    delivery: Delivery | None = None
    op: int = codes.Sum
    prescale: float = 1.0
    root: int = 0
    splits: Sequence[int] = ()
    name: str = ""


BARRIER = Call(codes.BARRIER, (), ())


def _flat(tensor: Tensor) -> Tensor:
    """A view if `_is_direct`."""
    return tensor if tensor.dim() == 1 else tensor.reshape(-1)


def _is_direct(tensor: Tensor) -> bool:
    return tensor.dim() == 1 or tensor.is_contiguous()


def _movable(tensor: Tensor) -> Tensor:
    """The runtime has no 8-bit floats, but need not know what it moves."""
    is_float8 = tensor.is_floating_point() and tensor.element_size() == 1
    return tensor.view(torch.uint8) if is_float8 else tensor


def _join(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([_flat(_movable(tensor.detach())) for tensor in tensors])


def _delivery(write: Callable[..., object]) -> Delivery:
    """It may run on another thread, and must be allowed to write what the caller could."""
    is_inference = torch.is_inference_mode_enabled()

    def deliver(outputs: list[Tensor], rows: list[list[int]]) -> None:
        with torch.inference_mode(is_inference), torch.no_grad():
            write(*outputs, *rows)

    return deliver


def _into(target: Tensor) -> tuple[Tensor | None, Delivery | None]:
    if _is_direct(target):
        return _flat(target), None
    return None, _delivery(lambda output, _: target.copy_(output.view(target.shape)))


def _into_each(members: Members, targets: Sequence[Tensor], action: str) -> tuple[None, Delivery]:
    targets = members.ascending(targets)

    def write(output: Tensor, counts: list[int]) -> None:
        parts = output.split_with_sizes(counts)
        for rank, target, part in zip(sorted(members.ranks), targets, parts, strict=True):
            if len(part) != target.numel():
                raise RoundelInternalError(
                    f"ranks disagree on {action}: rank {rank} gave {len(part)} elements, but "
                    f"rank {members.ranks[members.own_place]} expects {target.numel()} from it"
                )
            _movable(target).copy_(part.view(target.shape))

    return None, _delivery(write)


def _nowhere(*_: object) -> None:
    """The delivery on a rank that gets no output."""


def _in_place(tensor: Tensor) -> tuple[Tensor, Tensor | None, Delivery | None]:
    output, delivery = _into(tensor)
    return _flat(tensor) if output is None else output, output, delivery


def _arithmetic(op: Any) -> tuple[int, float]:
    """Roundel's op and prescale factor."""
    if (code := _ARITHMETIC.get(op.op)) is not None:
        return code, 1.0
    if op.op == ReduceOp.PREMUL_SUM:
        return codes.Sum, float(op.__getstate__()[1])
    raise ValueError(f"{op.op} is not a reduce op")


def _reduce_here(source: Tensor, op: Any, write: Callable[..., object]) -> Call:
    """For ops that the runtime lacks, every member gathers all inputs."""
    if source.is_floating_point():
        raise ValueError(f"{op.op} needs integers or bools, not {source.dtype}")
    delivery = _delivery(lambda rows, _: write(functools.reduce(_BITWISE[op.op], rows)))
    return Call(codes.ALLGATHER, source.reshape(1, source.numel()), None, delivery)


def _sparse_allreduce(tensor: Tensor, op: Any) -> Call:
    if op.op != ReduceOp.SUM:
        raise ValueError(f"sparse tensors can only be summed, not reduced with {op.op}")
    own = tensor.detach().coalesce()

    def write(indices: Tensor, values: Tensor, *_: list[int]) -> None:
        joined = torch.sparse_coo_tensor(indices.t(), values, own.shape, check_invariants=False)
        tensor.copy_(joined.coalesce())

    return Call(codes.ALLGATHER, (own.indices().t(), own.values()), None, _delivery(write))


def allreduce(tensor: Tensor, op: Any) -> Call:
    if tensor.is_sparse:
        return _sparse_allreduce(tensor, op)
    if op.op in _BITWISE:
        return _reduce_here(tensor, op, lambda total: tensor.copy_(total.view_as(tensor)))
    return Call(codes.ALLREDUCE, *_in_place(tensor), *_arithmetic(op))


def reduce(members: Members, tensor: Tensor, op: Any, root: int) -> Call:
    if op.op in _BITWISE:
        call = allreduce(tensor, op)
    else:
        call = Call(codes.REDUCE, *_in_place(tensor), *_arithmetic(op), members.ranks[root])
    return call if root == members.own_place else call._replace(output=None, delivery=_nowhere)


def reduce_scatter(members: Members, output: Tensor, parts: Sequence[Tensor], op: Any) -> Call:
    if (count := parts[members.own_place].numel()) != output.numel():
        raise ValueError(f"this rank's part has {count} elements, but the output {output.numel()}")
    source = _join(members.ascending(parts))
    if op.op not in _BITWISE and all(part.numel() == count for part in parts):
        return Call(codes.REDUCESCATTER, source, *_into(output), *_arithmetic(op))
    own_rank = members.ranks[members.own_place]
    start = sum(p.numel() for p, rank in zip(parts, members.ranks, strict=True) if rank < own_rank)

    def write(total: Tensor, *_: list[int]) -> None:
        output.copy_(total[start : start + count].view(output.shape))

    if op.op in _BITWISE:
        return _reduce_here(source, op, write)
    return Call(codes.ALLREDUCE, source, None, _delivery(write), *_arithmetic(op))


def reduce_scatter_single(members: Members, output: Tensor, source: Tensor, op: Any) -> Call:
    _check_whole(members, source, output)
    if members.is_ascending and op.op not in _BITWISE:
        return Call(codes.REDUCESCATTER, _flat(source), *_into(output), *_arithmetic(op))
    return reduce_scatter(members, output, members.split(_flat(source)), op)


def _check_whole(members: Members, whole: Tensor, part: Tensor) -> None:
    if whole.numel() != members.size * part.numel():
        raise ValueError(
            f"a tensor of shape {list(whole.shape)} cannot hold one of shape {list(part.shape)} "
            f"for each of {members.size} ranks"
        )


def broadcast(members: Members, tensor: Tensor, root: int) -> Call:
    return Call(codes.BROADCAST, *_in_place(_movable(tensor)), root=members.ranks[root])


def allgather(members: Members, outputs: Sequence[Tensor], source: Tensor) -> Call:
    target = _into_each(members, outputs, "all_gather")
    return Call(codes.ALLGATHER, _flat(_movable(source)), *target)


def allgather_single(members: Members, output: Tensor, source: Tensor) -> Call:
    _check_whole(members, output, source)
    if not output.is_contiguous():
        return allgather(members, members.split(output), source)
    # As one row each, so that the runtime compares the ranks' sizes.
    rows = _movable(output.detach()).view(members.size, source.numel())
    if not members.is_ascending:
        return allgather(members, rows.unbind(), source)
    return Call(codes.ALLGATHER, _movable(source).reshape(1, source.numel()), rows)


def gather(members: Members, outputs: Sequence[Tensor], source: Tensor, root: int) -> Call:
    is_root = root == members.own_place
    target = _into_each(members, outputs, "gather") if is_root else (None, _nowhere)
    return Call(codes.GATHER, _flat(_movable(source)), *target, root=members.ranks[root])


def scatter(members: Members, output: Tensor, parts: Sequence[Tensor], root: int) -> Call:
    output = _movable(output)
    call = Call(codes.SCATTER, output.new_empty(0), *_into(output), root=members.ranks[root])
    if root != members.own_place:
        return call
    parts = members.ascending(parts)
    return call._replace(input=_join(parts), splits=[part.numel() for part in parts])


def alltoall(members: Members, outputs: Sequence[Tensor], parts: Sequence[Tensor]) -> Call:
    parts = members.ascending(parts)
    target = _into_each(members, outputs, "all_to_all")
    return Call(codes.ALLTOALL, _join(parts), *target, splits=[part.numel() for part in parts])


def alltoall_single(
    members: Members, output: Tensor, source: Tensor, rows_in: list[int], rows_out: list[int]
) -> Call:
    if not (members.is_ascending and _is_direct(output)):
        outputs = members.split(output.detach(), rows_in)
        return alltoall(members, outputs, members.split(source, rows_out))
    splits = [rows * math.prod(source.shape[1:]) for rows in rows_out]
    return Call(codes.ALLTOALL, _flat(_movable(source)), _flat(_movable(output)), splits=splits)


def send(tensor: Tensor, peer: int, name: str) -> Call:
    return Call(codes.SEND, _flat(_movable(tensor)), None, _nowhere, root=peer, name=name)


def receive(tensor: Tensor, peer: int, name: str) -> Call:
    return Call(codes.RECEIVE, *_in_place(_movable(tensor)), root=peer, name=name)
