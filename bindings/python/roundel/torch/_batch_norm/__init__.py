"""Batch normalization over the batches of all ranks, with one collective in each direction."""

from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.lazy import LazyModuleMixin

from roundel import _core
from roundel._codes import Sum
from roundel._in_place import allreduce_
from roundel._process_sets import ProcessSet, global_process_set, id_of
from roundel.torch._batch_norm.layer_check import CheckedLayer

M = TypeVar("M", bound=nn.Module)


class SyncBatchNorm(_BatchNorm, CheckedLayer):
    """Batch normalization whose statistics cover the batches of all ranks in the process set.

    Inputs have the shape (N, C, ...). The ranks' batches may differ in size, or be empty. On a rank
    outside the set, the layer uses only the local batch.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        self.process_set = process_set
        self._assign_serial()

    @classmethod
    def convert_sync_batchnorm(cls, module: M, process_set: ProcessSet = global_process_set) -> M:
        """Turn every BatchNorm layer in `module` into this class, in place, and return `module`.

        The layers keep their parameters, buffers and hooks, so an existing optimizer stays valid.
        """
        layers = {name: m for name, m in module.named_modules() if isinstance(m, _BatchNorm)}
        for name, layer in layers.items():
            _check_convertible(name, layer)
        for layer in layers.values():
            layer.__class__ = cls
            vars(layer)["process_set"] = process_set
            cast(SyncBatchNorm, layer)._assign_serial()
        return module

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"expected an input of shape (N, C, ...), not {tuple(input.shape)}")

    def forward(self, input: Tensor) -> Tensor:
        uses_batch = self.training or self.running_mean is None
        if not uses_batch or not self._has_peers():
            return super().forward(input)
        self._check_input_dim(input)
        with torch.no_grad():
            gathered = self._gather(_own_statistics(input), self.process_set)
            count, mean, variance = _joint_statistics(gathered)
            # Reading the count synchronizes with the GPU, so skip it if this rank alone has enough.
            total = 2 if _values_per_channel(input) > 1 else int(count)
            if total == 1:
                raise ValueError("expected more than 1 value per channel over all ranks")
            if self.training and self.track_running_stats:
                self._track(mean, variance * (count / (count - 1)), is_empty=total == 0)
        output: Tensor = _Normalize.apply(
            input, self.weight, self.bias, count, mean, variance, self.eps, self
        )
        return output

    def _has_peers(self) -> bool:
        rank = _core.rank()
        id_of(self.process_set)
        ranks = self.process_set.ranks or []
        return len(ranks) > 1 and rank in ranks

    def _track(self, mean: Tensor, variance: Tensor, is_empty: bool) -> None:
        weight = self.momentum
        if self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            if weight is None:
                weight = 1 / int(self.num_batches_tracked)
        for running, latest in (self.running_mean, mean), (self.running_var, variance):
            if running is not None and weight and not is_empty:
                running.copy_(running.to(latest.dtype).lerp(latest, weight))


def _check_convertible(name: str, layer: _BatchNorm) -> None:
    what = f"the {type(layer).__name__} {name!r}"
    if isinstance(layer, LazyModuleMixin):
        raise ValueError(f"{what} is lazy; run a forward pass before converting it")
    known = _BatchNorm.forward, nn.SyncBatchNorm.forward, SyncBatchNorm.forward
    if type(layer).forward not in known:
        raise ValueError(f"{what} has a forward() of its own, which converting it would drop")


def _values_per_channel(batch: Tensor) -> int:
    return batch.shape[0] * batch.shape[2:].numel()


def _all_but_channels(batch: Tensor) -> list[int]:
    return [0, *range(2, batch.dim())]


def _along_channels(values: Tensor, batch: Tensor) -> Tensor:
    return values.view(-1, *[1] * (batch.dim() - 2))


def _own_statistics(batch: Tensor) -> Tensor:
    """Return one row: the count, each channel's mean, and each channel's sum of squared deviations.

    The dtype is float32 or wider. Plain sums of squares would lose precision wherever the mean is
    much larger than the standard deviation.
    """
    dtype = torch.promote_types(batch.dtype, torch.float32)
    channels, dimensions = batch.shape[1], _all_but_channels(batch)
    own = batch.new_zeros((1, 1 + 2 * channels), dtype=dtype)
    if batch.numel():
        count, mean, squares = torch.split(own[0], [1, channels, channels])
        count.fill_(_values_per_channel(batch))
        mean.copy_(batch.mean(dimensions, dtype=dtype))
        squares.copy_((batch - _along_channels(mean, batch)).square_().sum(dimensions))
    return own


def _joint_statistics(gathered: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the count over all ranks, and each channel's mean and biased variance."""
    channels = gathered.shape[1] // 2
    counts, means, squares = torch.split(gathered, [1, channels, channels], dim=1)
    count = counts.sum()
    divisor = count.clamp(min=1)
    mean = (means * (counts / divisor)).sum(0)
    variance = (squares + counts * (means - mean).square()).sum(0) / divisor
    return count, mean, variance


class _Normalize(torch.autograd.Function):
    """The input gets the gradient of the sum of all ranks' losses. The parameters' stay local."""

    @staticmethod
    def forward(
        ctx: Any,
        batch: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        count: Tensor,
        mean: Tensor,
        variance: Tensor,
        eps: float,
        layer: SyncBatchNorm,
    ) -> Tensor:
        weight, bias = (None if t is None else t.to(mean.dtype) for t in (weight, bias))
        ctx.save_for_backward(batch, weight, count, mean, (variance + eps).rsqrt())
        ctx.layer, ctx.process_set = layer, layer.process_set
        return functional.batch_norm(batch, mean, variance, weight, bias, False, 0.0, eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        batch, weight, count, mean, inverse_std = ctx.saved_tensors
        dimensions = _all_but_channels(batch)
        centered = batch - _along_channels(mean, batch)
        of_bias = gradient.sum(dimensions, dtype=mean.dtype)
        of_weight = (gradient * centered).sum(dimensions) * inverse_std

        wants_batch, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        of_batch = None
        if wants_batch:
            sums = torch.stack([of_bias, of_weight])
            name = f"{ctx.layer._agreed_name()}.grad"
            allreduce_(sums, name=name, op=Sum, process_set=ctx.process_set)
            shift, slope = sums / count
            scale = inverse_std if weight is None else inverse_std * weight
            of_batch = centered.mul_(_along_channels(-slope * inverse_std, batch)).add_(gradient)
            of_batch.sub_(_along_channels(shift, batch)).mul_(_along_channels(scale, batch))
        wanted = of_batch, of_weight if wants_weight else None, of_bias if wants_bias else None
        return *wanted, None, None, None, None, None
