"""The gradients through Min, Max and Product, which depend on all ranks' inputs.

They are computed with reductions, so memory does not grow with the number of ranks, and a rank that
has joined contributes nothing. The forward result is not used, since it may have been scaled,
compressed or overwritten.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from roundel._codes import Max, Min, Product, Sum

# A differentiable grouped allreduce, given the tensors and the op.
Allreduce = Callable[[Sequence[Tensor], int], Sequence[Tensor]]


def input_gradients(
    allreduce: Allreduce,
    inputs: Sequence[Tensor],
    gradients: Sequence[Tensor],
    op: int,
    prescale: float,
    postscale: float,
) -> list[Tensor | None]:
    """Return the gradients of the sum of all ranks' losses, given this rank's output gradients."""
    # Chosen by dtype, since the ranks need not agree on which inputs require a gradient.
    chosen = [index for index, tensor in enumerate(inputs) if tensor.is_floating_point()]
    own = [_widen(inputs[index]) for index in chosen]
    totals = allreduce([_widen(gradients[index]) for index in chosen], Sum)
    if op == Product:
        slopes = _products_of_others(allreduce, [tensor * prescale for tensor in own])
    else:
        slopes = _shares_of_extreme(allreduce, own, Max if (op == Max) == (prescale > 0) else Min)
    results: list[Tensor | None] = [None] * len(inputs)
    for index, total, slope in zip(chosen, totals, slopes, strict=True):
        results[index] = (total * slope * (prescale * postscale)).to(inputs[index].dtype)
    return results


def pad_share(share: Tensor, rows: int, member: int, members: int) -> Tensor:
    """Pad this rank's output of a reducescatter with zeros for the other ranks' rows."""
    before: Any = member * (rows // members) + torch.sym_min(member, rows % members)
    after = rows - before - share.shape[0]
    return functional.pad(share, (*[0, 0] * (share.dim() - 1), before, after))


def _widen(tensor: Tensor) -> Tensor:
    """Ranks are counted in this dtype, and bfloat16 is exact only up to 256."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _shares_of_extreme(allreduce: Allreduce, inputs: list[Tensor], op: int) -> list[Tensor]:
    """Ranks that tie share the gradient evenly, as in `torch.amax`."""
    extremes = allreduce([tensor.detach() for tensor in inputs], op)
    wins = [(own == extreme).to(own.dtype) for own, extreme in zip(inputs, extremes, strict=True)]
    return [own / ties for own, ties in zip(wins, allreduce(wins, Sum), strict=True)]


def _products_of_others(allreduce: Allreduce, inputs: list[Tensor]) -> list[Tensor]:
    """Zeros cannot be divided out of a product, so they are left out of it and counted."""
    are_zero = [(tensor == 0).to(tensor.dtype) for tensor in inputs]
    nonzeros = [tensor.masked_fill(tensor == 0, 1) for tensor in inputs]
    # These are always 0, but carry the second derivative where exactly one other rank has a zero.
    zeros = [tensor.masked_fill(tensor != 0, 0) for tensor in inputs]
    products = allreduce(nonzeros, Product)
    counts, sums = allreduce(are_zero, Sum), allreduce(zeros, Sum)
    slopes = []
    for index, product in enumerate(products):
        others = counts[index] - are_zero[index]
        factor = (others == 0) + (others == 1) * (sums[index] - zeros[index])
        slopes.append(product / nonzeros[index] * factor)
    return slopes
