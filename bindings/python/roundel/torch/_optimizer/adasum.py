"""The optimizer for Adasum, in which each rank steps by itself and the steps are combined."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from roundel.torch._optimizer import arguments
from roundel.torch._optimizer.mixin import OptimizerMixin
from roundel.torch._reducer.registry import can_have_gradient
from roundel.torch._reducer.synchronizer import GradientSynchronizer


class AdasumMixin(OptimizerMixin):
    _synchronizer: GradientSynchronizer
    _parameter_names: dict[Tensor, str]
    # For each parameter, a tensor on the same memory. The reducer takes its `.grad`, which is the
    # change that this rank's step has made.
    _deltas: dict[Tensor, Tensor]
    _is_stepping = False

    # With this, a GradScaler always calls `step`. It would skip that on the ranks that overflowed.
    _step_supports_amp_scaling = property(
        lambda self: True, OptimizerMixin._set_supports_amp_scaling
    )

    def set_backward_passes_per_step(self, passes: int) -> None:
        """It changes nothing, since every backward pass is local."""
        self.backward_passes_per_step = arguments.check_passes(passes)

    def set_batch_weight(self, items: Any) -> None:
        """An error, since gradients are never reduced."""
        raise ValueError("set_batch_weight needs op=Average, since its result is a mean")

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """It changes nothing, since every backward pass is local."""
        return contextlib.nullcontext()

    def synchronize(self) -> None:
        """It does nothing, since gradients are never reduced."""

    def skip_synchronize(self) -> contextlib.AbstractContextManager[None]:
        """An error, unless this rank is alone."""
        if self._has_peers():
            raise AssertionError(
                "with op=Adasum, step() must synchronize, as it combines the steps"
            )
        return contextlib.nullcontext()

    def _renumber_parameters(self) -> None:
        """The next step attaches them again."""
        self._synchronizer.renumber([])
        for delta in self._deltas.values():
            del self._synchronizer.names[delta]
        self._deltas.clear()

    def _has_peers(self) -> bool:
        self._synchronizer.check_job()
        return self._synchronizer.is_active

    def _step_with(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_stepping:
            return step(*args, **kwargs)
        starts = {p: p.detach().clone() for p in self._trained()} if self._has_peers() else {}
        self._is_stepping = True
        try:
            result = self._step_alone(lambda: step(*args, **kwargs))
        finally:
            self._is_stepping = False
        if self._synchronizer.is_active:
            with torch.no_grad():
                self._combine(starts)
        return result

    def _trained(self) -> list[Tensor]:
        trained = []
        for number, group in enumerate(self.param_groups):
            for index, parameter in enumerate(group["params"]):
                self._parameter_names.setdefault(parameter, f"allreduce.noname.{number}.{index}")
                if isinstance(parameter, torch.nn.UninitializedParameter):
                    continue
                if parameter.requires_grad and can_have_gradient(parameter):
                    trained.append(parameter)
        return trained

    def _step_alone(self, step: Callable[[], Any]) -> Any:
        """Step, and do what a GradScaler has left to an optimizer that cannot do it itself."""
        if "found_inf" not in vars(self) or self._plain_supports_amp_scaling():
            return step()
        found_inf, scale = vars(self)["found_inf"], vars(self)["grad_scale"]
        vars(self).update(found_inf=None, grad_scale=None)
        if found_inf:
            return None
        for parameter in self._trained():
            if parameter.grad is not None and scale is not None:
                parameter.grad.div_(scale.to(parameter.grad.device))
        return step()

    def _combine(self, starts: dict[Tensor, Tensor]) -> None:
        """Replace each parameter's own step by all ranks'. After an error, none has moved."""
        while starts:  # Each change takes a start's room.
            parameter, start = starts.popitem()
            if parameter not in self._deltas:
                self._deltas[parameter] = parameter.detach()
                self._synchronizer.names[self._deltas[parameter]] = self._parameter_names[parameter]
            delta = self._deltas[parameter]
            delta.data = parameter.data
            delta.grad = parameter - start
            parameter.copy_(start)
        try:
            self._synchronizer.synchronize([{"params": list(self._deltas.values())}], is_step=True)
            self._synchronizer.client.trace_non_finite()
            for parameter, delta in self._deltas.items():
                if delta.grad is not None:
                    parameter.add_(delta.grad)
        finally:
            for delta in self._deltas.values():
                delta.grad = None
        self._synchronizer.end_step(is_taken=True)
