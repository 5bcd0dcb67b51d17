"""What torch.compile traces in place of the calls into C++.

It traces a blocking collective's Python definition, down to `submit` or to one of the
functions here. Those call the operators. A call that they cannot express goes to C++
after all, which breaks the graph and reports what is wrong as usual.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from roundel import _codes as codes
from roundel import _core, _in_place
from roundel._collectives import fast_path
from roundel._process_sets import ProcessSet, global_process_set, id_of, rank, rank_and_size_in
from roundel.torch._collectives import operators
from roundel.torch._collectives.operators import Request
from roundel.torch._collectives.subclasses import has_own_dispatch, is_functional_result
from roundel.torch._collectives.tensors import collectives
from roundel.torch._uncompiled import uncompiled

_TRACED_ELSEWHERE = codes.ALLGATHER, codes.ALLTOALL, codes.REDUCESCATTER, codes.SCATTER


def can_trace(
    tensors: Sequence[Any], name: Any, op: Any = 0, root: Any = 0, factors: Sequence[Any] = ()
) -> bool:
    """Whether torch.compile is tracing this call, and the operators take its arguments."""
    return (
        operators.ARE_AVAILABLE
        and torch.compiler.is_dynamo_compiling()
        and len(tensors) > 0
        and all(_is_plain(tensor) for tensor in tensors)
        and (name is None or isinstance(name, str))
        and type(op) is int
        and type(root) is int
        and all(isinstance(factor, (int, float)) for factor in factors)
    )


def _is_plain(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and (
        not has_own_dispatch(tensor) or is_functional_result(tensor)
    )


def _in_layout_of(tensor: Tensor, output: Tensor) -> Tensor:
    """An eager allreduce or broadcast keeps its input's layout, which a later `view` may need.

    Inductor removes the copy where the layouts are the same.
    """
    return torch.empty_like(tensor).copy_(output)


def reduce(
    collective: int,
    tensors: Sequence[Tensor],
    name: str | None,
    process_set: ProcessSet,
    op: int,
    prescale: float,
    postscale: float,
    compression: int,
) -> list[Tensor]:
    """Run an allreduce or a reducescatter."""
    how = op, float(prescale), float(postscale), compression
    place = rank_and_size_in(process_set)
    request = Request(collective, name, id_of(process_set), *how, 0, False, *place)
    outputs = operators.elementwise(tensors, request)
    if collective == codes.REDUCESCATTER:
        return outputs
    return [_in_layout_of(tensor, output) for tensor, output in zip(tensors, outputs, strict=True)]


def broadcast(tensor: Tensor, root: int, name: str | None, process_set: ProcessSet) -> Tensor:
    request = Request(codes.BROADCAST, name, id_of(process_set), root=root, is_root=rank() == root)
    return _in_layout_of(tensor, operators.elementwise([tensor], request)[0])


def _by_rows_request(collective: int, name: str | None, process_set: ProcessSet) -> Request:
    member, members = rank_and_size_in(process_set)
    return Request(collective, name, id_of(process_set), member=member, members=members)


def allgather(tensors: Sequence[Tensor], name: str | None, process_set: ProcessSet) -> list[Tensor]:
    return operators.by_rows(tensors, _by_rows_request(codes.ALLGATHER, name, process_set))[0]


def alltoall(tensor: Tensor, splits: Any, name: str | None, process_set: ProcessSet) -> Any:
    request = _by_rows_request(codes.ALLTOALL, name, process_set)
    (output,), received = operators.by_rows([tensor], request, _as_tensor(splits))
    return output if splits is None else (output, received[0].int())


def _scatter(
    self: Any,
    tensor: Any,
    root_rank: int,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Stands for the whole method, whose definition would read a tensor of splits."""
    if self is not collectives or not can_trace((tensor,), name, root=root_rank):
        return type(self).scatter._call_native(self, tensor, root_rank, splits, name, process_set)
    request = Request(codes.SCATTER, name, id_of(process_set), root=root_rank)
    return operators.by_rows([tensor.detach()], request, _as_tensor(splits))[0][0]


def _as_tensor(splits: Any) -> Tensor | None:
    if splits is None or isinstance(splits, Tensor):
        return splits
    return torch.tensor(splits, device="cpu")


def _submit(
    collective: int,
    inputs: Any,
    outputs: Any,
    result: Any,
    waits: bool,
    name: str | None,
    process_set: int,
    op: int = codes.Sum,
    prescale: float = 1.0,
    postscale: float = 1.0,
    compression: int = codes.UNCOMPRESSED,
    root: int = 0,
    splits: Any = None,
) -> Any:
    """Stands for `_core.submit` in the collectives that have no gradient."""
    tensors = inputs if isinstance(inputs, tuple) else (inputs,)
    if collective == codes.BARRIER:
        tensors = (torch.empty(0, device="cpu"),)  # The compiler needs one to choose a device.
    is_covered = waits and collective not in _TRACED_ELSEWHERE
    if not (is_covered and can_trace(tensors, name, op, root, (prescale, postscale))):
        how = op, prescale, postscale, compression, root, splits
        return _core.submit(collective, inputs, outputs, result, waits, name, process_set, *how)

    is_root = rank() == root
    options = op, float(prescale), float(postscale), compression, root, is_root
    request = Request(collective, name, process_set, *options)
    detached = [tensor.detach() for tensor in tensors]
    if collective == codes.GATHER:
        (rows,), _ = operators.by_rows(detached, request)
        return rows if is_root else None
    values = operators.elementwise(detached, request)
    if collective in (codes.BARRIER, codes.SEND):
        return None
    if is_root or collective != codes.REDUCE:
        targets = outputs if isinstance(outputs, tuple) else (outputs,)
        with torch.no_grad():
            for target, value in zip(targets, values, strict=True):
                target.copy_(value)
    return result


def install(*differentiable: Any) -> None:
    """Make the blocking collectives traceable, if this release of PyTorch can keep their order."""
    kind: Any = type(collectives)
    if not operators.ARE_AVAILABLE:
        # The graph breaks here anyway, and PyTorch 2.1 raises an error if it traces this method.
        kind.elementwise = uncompiled(kind.elementwise)
        return
    fast_path.trace_as(fast_path.submit, _submit)
    fast_path.trace_as(fast_path.warn, lambda *_args, **_kwargs: None)  # A graph cannot warn.
    in_place = _in_place.allreduce_, _in_place.broadcast_, _in_place.reduce_
    grouped = _in_place.grouped_allreduce_, _in_place.grouped_broadcast_
    fast_path.trace_as(kind.scatter, _scatter)
    for function in *differentiable, *in_place, *grouped, kind.reduce, kind.gather:
        fast_path.trace_as(function, inspect.unwrap(function))
