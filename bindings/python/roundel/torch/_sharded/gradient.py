"""What `.grad` holds after a reducescatter."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _foreach_utils
from torch.utils._pytree import tree_flatten, tree_map

from roundel import _core
from roundel._codes import ALLGATHER, ALLREDUCE, IGNORE, Max, Min, Sum
from roundel._process_sets import ProcessSet, id_of
from roundel.torch._collectives.tensors import collectives
from roundel.torch._sharded.partition import Order, Partition, flatten, unflatten

aten = torch.ops.aten


@dataclass(frozen=True, slots=True)
class Sharding:
    process_set: ProcessSet
    partition: Partition
    shape: torch.Size
    order: Order

    def bounds(self) -> tuple[int, int]:
        return self.partition.bounds(self.shape.numel())

    def strides(self) -> tuple[int, ...]:
        """Return the strides of a tensor whose elements are stored in `order`."""
        return unflatten(
            torch.empty(self.shape.numel(), device="meta"), self.shape, self.order
        ).stride()

    def arrange(self, whole: Tensor) -> Tensor:
        """Return the tensor with its elements stored in `order`."""
        return unflatten(flatten(whole.detach(), self.order), self.shape, self.order)

    def shard_of(self, whole: Tensor) -> Tensor:
        return self.partition.shard_of(flatten(whole.expand(self.shape), self.order))


class ShardedGradient(Tensor):
    """A reduced gradient, of which this rank holds only `shard`.

    It behaves like the whole gradient under element-wise operations, which are local, and under
    norms and other reductions to one number, which all ranks must call. So PyTorch's clipping and
    `GradScaler` work unchanged. Any other operation raises, instead of returning a result for one
    shard only.
    """

    shard: Tensor
    sharding: Sharding
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, shard: Tensor, sharding: Sharding) -> "ShardedGradient":
        shape, dtype, device = sharding.shape, shard.dtype, shard.device
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        self.shard, self.sharding = shard, sharding
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardedGradient(shape={list(self.shape)}, shard={self.shard})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise _unsupported_error("pickling")

    def gather(self) -> Tensor:  # type: ignore[override]
        """Return the whole gradient as a plain tensor. Every rank must call it."""
        return unflatten(_allgather(self.shard, self.sharding), self.shape, self.sharding.order)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _handler_of(op)(op, *args, **kwargs or {})


def _unsupported_error(what: object) -> RuntimeError:
    return RuntimeError(
        f"{what} cannot be used on a gradient that a ShardedOptimizer has divided among the ranks. "
        "Use grad.shard for this rank's elements, or call grad.gather() on all ranks for the whole"
    )


def _refuse(op: Any, *args: Any, **kwargs: Any) -> Any:
    raise _unsupported_error(op)


def _elementwise(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Plain operands are assumed to be the same on all ranks."""
    tensors = [leaf for leaf in tree_flatten((args, kwargs))[0] if isinstance(leaf, Tensor)]
    sharding = next(tensor.sharding for tensor in tensors if isinstance(tensor, ShardedGradient))
    target = kwargs.get("out", args[0]) if op._schema.is_mutable else None
    if target is not None and not isinstance(target, ShardedGradient):
        raise _unsupported_error(f"{op} with a plain tensor as its output")

    def own(operand: Any) -> Any:
        if isinstance(operand, ShardedGradient):
            if operand.sharding != sharding:
                raise _unsupported_error(f"{op} with a gradient of another shape or layout")
            return operand.shard
        is_array = isinstance(operand, Tensor) and operand.dim()
        return sharding.shard_of(operand) if is_array else operand

    result = op(*tree_map(own, args), **tree_map(own, kwargs))
    if target is not None:
        return target
    return tree_map(lambda shard: ShardedGradient(shard, sharding), result)


def _for_each(op: Any, tensors: Sequence[Tensor], *args: Any, **kwargs: Any) -> Any:
    """Run a `_foreach_` operation by calling the method of the same name on each tensor."""
    method = op.overloadpacket.__name__.removeprefix("_foreach_")
    results = [
        getattr(tensor, method)(*(a[index] if isinstance(a, list) else a for a in args), **kwargs)
        for index, tensor in enumerate(tensors)
    ]
    return None if op._schema.is_mutable else results


def _allgather(own: Tensor, sharding: Sharding) -> Tensor:
    name = "optimizer.sharded_gradient"
    whole: Tensor = collectives.by_rows(ALLGATHER, own, True, name, sharding.process_set)
    return whole


def _allreduce(tensor: Tensor, sharding: Sharding, name: str, op: int) -> None:
    where = f"optimizer.{name}", id_of(sharding.process_set)
    _core.submit(ALLREDUCE, tensor, tensor, None, True, *where, op, on_non_finite=IGNORE)


def _reduce(op: Any, gradient: ShardedGradient, **kwargs: Any) -> Any:
    """Run a reduction such as sum or max on each shard, and then on the shards' results."""
    shard = gradient.shard
    own = op(shard if len(shard) else shard.new_zeros(1), **kwargs)
    return op(_allgather(own.view(1)[: len(shard)], gradient.sharding))


def _mean(_op: Any, gradient: ShardedGradient, **kwargs: Any) -> Any:
    shares = ShardedGradient(gradient.shard / gradient.numel(), gradient.sharding)
    return _reduce(aten.sum.default, shares, **kwargs)


def _norms(_op: Any, tensors: Sequence[Tensor], order: float = 2, dtype: Any = None) -> Any:
    """Each tensor's norm, with one allreduce for all."""
    norm = functools.partial(torch.linalg.vector_norm, ord=order, dtype=dtype)
    sharded = [tensor for tensor in tensors if isinstance(tensor, ShardedGradient)]
    if len({(each.sharding.process_set, each.device) for each in sharded}) > 1:
        return [norm(tensor) for tensor in tensors]
    neutral = 0 if order >= 0 else math.inf
    shards = (
        each.shard if len(each.shard) else each.shard.new_full([1], neutral) for each in sharded
    )
    own = [norm(shard) for shard in shards]
    power = 1 if order == 0 or math.isinf(order) else order
    powers = torch.stack(own).double() ** power
    op = {math.inf: Max, -math.inf: Min}.get(order, Sum)
    _allreduce(powers, sharded[0].sharding, "gradient_norms", op)
    totals = (total.to(like.dtype) for total, like in zip(powers ** (1 / power), own, strict=True))
    return [next(totals) if isinstance(t, ShardedGradient) else norm(t) for t in tensors]


def _norm(
    op: Any, gradient: Tensor, order: float = 2, dim: Any = None, keep: bool = False, **kwargs: Any
) -> Any:
    if keep or (dim and len(dim) < gradient.dim()):
        raise _unsupported_error("a norm along some dimensions")
    return _norms(op, [gradient], order, **kwargs)[0]


def _unscale(op: Any, gradients: Sequence[Tensor], found_inf: Tensor, factor: Tensor) -> None:
    """A `GradScaler`'s check. An overflow in any rank's shard makes all ranks skip the step."""
    op(
        [each.shard if isinstance(each, ShardedGradient) else each for each in gradients],
        found_inf,
        factor,
    )
    sharding = next(each.sharding for each in gradients if isinstance(each, ShardedGradient))
    _allreduce(found_inf, sharding, "found_inf", Max)


_HANDLERS: dict[Any, Callable[..., Any]] = {
    aten._amp_foreach_non_finite_check_and_unscale_.default: _unscale,
    aten.linalg_vector_norm.default: _norm,
    aten._foreach_norm.Scalar: _norms,
    aten.mean.default: _mean,
    **{op.default: _reduce for op in (aten.sum, aten.max, aten.min, aten.all, aten.any)},
}
# Element-wise, though PyTorch does not tag them so.
_ALSO_ELEMENTWISE = {
    "_to_copy",
    "alias",
    "clone",
    "copy_",
    "detach",
    "fill_",
    "zero_",
    "zeros_like",
}


@functools.cache
def _handler_of(op: Any) -> Callable[..., Any]:
    name = op.overloadpacket.__name__
    if op in _HANDLERS:
        return _HANDLERS[op]
    if name.startswith("_foreach_"):
        return _for_each
    if name in _ALSO_ELEMENTWISE or _is_pointwise(name) or _is_pointwise(name.removesuffix("_")):
        return _elementwise
    return _refuse


def _is_pointwise(name: str) -> bool:
    """PyTorch tags only some of an operation's overloads."""
    packet = getattr(aten, name, None)
    overloads = (getattr(packet, each) for each in packet.overloads()) if packet else ()
    return name not in ("equal", "max", "min") and any(
        torch.Tag.pointwise in o.tags for o in overloads
    )


# With this, newer PyTorch releases clip through `_foreach_norm`, which takes one allreduce.
getattr(_foreach_utils, "_foreach_supported_types", []).append(ShardedGradient)
