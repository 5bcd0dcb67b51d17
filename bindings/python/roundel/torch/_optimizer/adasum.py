"""The optimizer for Adasum, in which each rank steps locally and the steps are combined."""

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
    # For each parameter, an alias whose `.grad` holds the change that this rank's step made. The
    # reducer reduces that instead of the gradient.
    _deltas: dict[Tensor, Tensor]
    _is_stepping = False

    # Makes a GradScaler always call `step`. It would otherwise skip it on the ranks that
    # overflowed.
    _step_supports_amp_scaling = property(
        lambda self: True, OptimizerMixin._set_supports_amp_scaling
    )

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Has no effect, since every backward pass is local."""
        self.backward_passes_per_step = arguments.check_passes(passes)

    def set_batch_weight(self, items: Any) -> None:
        """Raises, since gradients are never reduced."""
        raise ValueError("set_batch_weight needs op=Average, since its result is a mean")

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Has no effect, since every backward pass is local."""
        return contextlib.nullcontext()

    def synchronize(self) -> None:
        """Has no effect, since gradients are never reduced."""

    def skip_synchronize(self) -> contextlib.AbstractContextManager[None]:
        """Raises, unless this rank has no peers."""
        if self._has_peers():
            raise AssertionError(
                "with op=Adasum, step() must synchronize, as it combines the steps"
            )
        return contextlib.nullcontext()

    def _renumber_parameters(self) -> None:
        """Unregister the deltas. The next step registers them again."""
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
            result = self._step_locally(lambda: step(*args, **kwargs))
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

    def _step_locally(self, step: Callable[[], Any]) -> Any:
        """Step. For a GradScaler, also unscale or skip if the wrapped optimizer cannot do that."""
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
        """Replace each parameter's local step with the combined step.

        After an error, all parameters have their values from before the step.
        """
        while starts:  # Popping frees each start as its delta is allocated.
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
