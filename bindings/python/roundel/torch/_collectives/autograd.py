"""The blocking, out-of-place collectives, which are differentiable.

The gradients are the same as in Horovod, except for Min, Max and Product, which get their true
derivatives. Under torch.compile, the rules in operators.py compute them instead.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from roundel import _codes as codes
from roundel import _core
from roundel._codes import Average, Max, Min, Product, Sum
from roundel._collectives.fast_path import Autograd, fast_path
from roundel._collectives.framework import resolve_op, split_list
from roundel._process_sets import ProcessSet, global_process_set, rank_and_size_in
from roundel.torch._collectives import tracing
from roundel.torch._collectives.nonlinear_gradients import input_gradients, pad_share
from roundel.torch._collectives.tensors import collectives
from roundel.torch.compression import Compression, _check_compressor, _native_code

Tensors = tuple[Tensor, ...]
Forward = Callable[[Tensors], Sequence[Tensor]]
# Takes the outputs' gradients, followed by the inputs if they were saved.
Backward = Callable[..., Sequence[Tensor | None]]

_AUTOGRAD = Autograd(collectives, torch.is_grad_enabled, Compression.none)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, forward: Forward, backward: Backward, saves_inputs: bool, *tensors: Tensor
    ) -> Tensors:
        ctx.backward_step = backward
        if saves_inputs:
            ctx.save_for_backward(*tensors)
        return tuple(forward(tensors))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *ctx.backward_step(gradients, *ctx.saved_tensors)


def _needs_gradient(tensor: Any) -> bool:
    return getattr(tensor, "requires_grad", False) and torch.is_grad_enabled()


def _apply(
    forward: Forward, backward: Backward, tensors: Tensors, saves_inputs: bool = False
) -> Sequence[Tensor]:
    if any(map(_needs_gradient, tensors)):
        outputs: Tensors = _Differentiable.apply(forward, backward, saves_inputs, *tensors)
        return outputs
    return forward(tensors)


def _gradient_name(name: str | None) -> str | None:
    return f"{name}.grad" if name else None


def _reduce(
    collective: int,
    tensors: Tensors,
    compression: Any,
    name: str | None,
    process_set: ProcessSet,
    op: int,
    prescale: float,
    postscale: float,
) -> list[Tensor]:
    """Run a differentiable allreduce or reducescatter."""
    code = _native_code(compression, *tensors)
    is_linear = type(op) is not int or op not in (Min, Max, Product)
    options = op, prescale, postscale, code or codes.UNCOMPRESSED

    def forward(inputs: Tensors) -> Any:
        return collectives.elementwise(collective, inputs, True, name, process_set, *options)

    def backward(gradients: Tensors, *inputs: Tensor) -> Sequence[Tensor | None]:
        label, plain = _gradient_name(name), Compression.none

        def reduce(
            parts: Iterable[Tensor], how: int, pre: float = 1, post: float = 1
        ) -> list[Tensor]:
            return grouped_allreduce(parts, None, label, plain, how, pre, post, process_set)

        if not is_linear:
            if collective == codes.REDUCESCATTER:
                pairs, place = zip(gradients, inputs, strict=True), rank_and_size_in(process_set)
                gradients = tuple(pad_share(g, len(whole), *place) for g, whole in pairs)
            return input_gradients(reduce, inputs, gradients, op, prescale, postscale)
        if collective == codes.ALLREDUCE:
            return reduce(gradients, op, prescale, postscale)
        scale = prescale * postscale * (rank_and_size_in(process_set)[1] if op == Sum else 1)
        return grouped_allgather([g * scale for g in gradients], label, process_set)

    def run(inputs: Tensors) -> list[Tensor]:
        if tracing.can_trace(inputs, name, op, factors=(prescale, postscale)):
            return tracing.reduce(collective, inputs, name, process_set, *options)
        return list(_apply(forward, backward, inputs, not is_linear))

    if code is not None:
        return run(tensors)
    _check_compressor(compression)
    compressed = [compression.compress(tensor) for tensor in tensors]
    outputs = run(tuple(tensor for tensor, _ in compressed))
    return [
        compression.decompress(out, ctx) for out, (_, ctx) in zip(outputs, compressed, strict=True)
    ]


@fast_path(codes.ALLREDUCE, _AUTOGRAD, returns_list=True)
def grouped_allreduce(
    tensors: Iterable[Tensor],
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    """Run `allreduce` on several tensors as one operation. It is differentiable."""
    reduction = resolve_op(average, op), prescale_factor, postscale_factor
    return _reduce(codes.ALLREDUCE, tuple(tensors), compression, name, process_set, *reduction)


@fast_path(codes.ALLREDUCE, _AUTOGRAD)
def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Return the reduction of all ranks' tensors. It is differentiable.

    The default `op` is `Average`, and `average` is a deprecated way to choose it or `Sum`. The
    inputs are multiplied by `prescale_factor`, and the result by `postscale_factor`.
    """
    op = resolve_op(average, op)
    return grouped_allreduce(
        (tensor,), None, name, compression, op, prescale_factor, postscale_factor, process_set
    )[0]


@fast_path(codes.REDUCESCATTER, _AUTOGRAD, returns_list=True)
def grouped_reducescatter(
    tensors: Iterable[Tensor],
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    """Run `reducescatter` on several tensors as one operation. It is differentiable."""
    arguments = name, process_set, op, prescale_factor, postscale_factor
    return _reduce(codes.REDUCESCATTER, tuple(tensors), compression, *arguments)


@fast_path(codes.REDUCESCATTER, _AUTOGRAD)
def reducescatter(
    tensor: Tensor,
    name: str | None = None,
    compression: Any = Compression.none,
    op: int = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    """Reduce all ranks' tensors, and return this rank's share of the rows. It is differentiable.

    If the rows do not divide evenly, the lowest ranks get one more each.
    """
    return grouped_reducescatter(
        (tensor,), name, compression, op, process_set, prescale_factor, postscale_factor
    )[0]


@fast_path(codes.ALLGATHER, _AUTOGRAD)
def grouped_allgather(
    tensors: Iterable[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensors:
    """Run `allgather` on several tensors as one operation. It is differentiable."""
    tensors = tuple(tensors)
    if tracing.can_trace(tensors, name):
        return tuple(tracing.allgather(tensors, name, process_set))
    own_rows: list[tuple[slice, torch.Size]] = []

    def forward(inputs: Tensors) -> Tensors:
        outputs, splits = collectives.by_rows(
            codes.ALLGATHER, inputs, True, name, process_set, with_splits=True
        )
        rank = rank_and_size_in(process_set)[0]
        for tensor, rows in zip(inputs, splits, strict=True):
            own_rows.append((slice(sum(rows[:rank]), sum(rows[: rank + 1])), tensor.shape))
        return tuple(outputs)

    def backward(gradients: Tensors) -> list[Tensor]:
        means = grouped_allreduce(gradients, name=_gradient_name(name), process_set=process_set)
        return [
            mean[rows].reshape(shape) for mean, (rows, shape) in zip(means, own_rows, strict=True)
        ]

    return tuple(_apply(forward, backward, tensors))


@fast_path(codes.ALLGATHER, _AUTOGRAD)
def allgather(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """Concatenate all ranks' tensors in rank order. It is differentiable.

    The tensors may differ in their first dimension, along which they are concatenated.
    """
    return grouped_allgather((tensor,), name, process_set)[0]


@fast_path(codes.BROADCAST, _AUTOGRAD)
def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Return a copy of the root's tensor. It is differentiable."""
    if tracing.can_trace((tensor,), name, root=root_rank):
        return tracing.broadcast(tensor, root_rank, name, process_set)

    def forward(inputs: Tensors) -> Tensors:
        return (collectives.broadcast(inputs[0], root_rank, name, process_set),)

    def backward(gradients: Tensors) -> Tensors:
        mean = allreduce(gradients[0], name=_gradient_name(name), process_set=process_set)
        return (mean if _core.rank() == root_rank else torch.zeros_like(mean),)

    return _apply(forward, backward, (tensor,))[0]


@fast_path(codes.ALLTOALL, _AUTOGRAD)
def alltoall(
    tensor: Tensor,
    splits: Any = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Send `splits[i]` rows to the set's i-th rank, and return the rows received.

    Without `splits`, the rows are divided evenly. With them, the result is a pair: the rows, and
    how many came from each rank. It is differentiable.
    """
    if tracing.can_trace((tensor,), name):
        return tracing.alltoall(tensor, splits, name, process_set)
    if isinstance(tensor, Tensor) and not _needs_gradient(tensor):
        return collectives.alltoall(tensor, splits, name, process_set)
    sent = split_list(splits)
    received: list[Tensor] = []
    shapes: list[torch.Size] = []

    def forward(inputs: Tensors) -> Tensors:
        output, rows = collectives.by_rows(
            codes.ALLTOALL, inputs[0], True, name, process_set, splits=sent, with_splits=True
        )
        received.append(rows)
        shapes.append(inputs[0].shape)
        return (output,)

    def backward(gradients: Tensors) -> Tensors:
        returned = alltoall(gradients[0], received[0], _gradient_name(name), process_set)[0]
        unsent = shapes[0][0] - len(returned)
        return (
            torch.cat([returned, returned.new_zeros(unsent, *shapes[0][1:])])
            if unsent
            else returned,
        )

    output = _apply(forward, backward, (tensor,))[0]
    return output if splits is None else (output, received[0])


tracing.install(
    allreduce,
    reducescatter,
    allgather,
    broadcast,
    alltoall,
    grouped_allreduce,
    grouped_reducescatter,
    grouped_allgather,
)
