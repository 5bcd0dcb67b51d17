"""The optimizer for Adasum, in which each rank steps by itself and the steps are combined."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from roundel import _core
from roundel._process_sets import id_of
from roundel.torch import _arguments, _hooks
from roundel.torch._link import can_have_gradient
from roundel.torch._policy import Policy, wait
from roundel.torch._wrapping import Front


class AdasumOptimizer(Front):
    _policy: Policy
    _parameter_names: dict[Tensor, str]
    # Among the optimizers of its process set.
    _number: int
    _is_stepping = False

    # With this, a GradScaler always calls `step`. It would skip that on the ranks that overflowed.
    _step_supports_amp_scaling = property(lambda self: True, Front._set_supports_amp_scaling)

    def set_backward_passes_per_step(self, passes: int) -> None:
        """It changes nothing, since every backward pass is local."""
        self.backward_passes_per_step = _arguments.check_passes(passes)

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """It changes nothing, since every backward pass is local."""
        return contextlib.nullcontext()

    def synchronize(self) -> None:
        """It does nothing, since gradients are never reduced."""

    def skip_synchronize(self) -> contextlib.AbstractContextManager[None]:
        """An error, unless this rank is alone."""
        if self._has_company():
            raise AssertionError(
                "with op=Adasum, step() must synchronize, as it combines the steps"
            )
        return contextlib.nullcontext()

    def _has_company(self) -> bool:
        _core.rank()  # Both raise, where the rank would otherwise train on alone.
        id_of(self._policy.process_set)
        reducer = _hooks.reducer_of(self._policy.process_set)
        reducer.refresh()
        return reducer.is_active

    def _step_with(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_stepping:
            return step(*args, **kwargs)
        starts = {p: p.detach().clone() for p in self._trained()} if self._has_company() else {}
        self._is_stepping = True
        try:
            result = self._step_alone(lambda: step(*args, **kwargs))
        finally:
            self._is_stepping = False
        with torch.no_grad():
            self._combine(starts)
        return result

    def _trained(self) -> list[Tensor]:
        trained = []
        for number, group in enumerate(self.param_groups):
            for index, parameter in enumerate(group["params"]):
                self._parameter_names.setdefault(parameter, f"allreduce.noname.{number}.{index}")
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
        changes, flights = {}, []
        while starts:  # Each change takes a start's room.
            parameter, start = starts.popitem()
            change = changes[parameter] = parameter - start
            parameter.copy_(start)
            name = f"optimizer{self._number}.{self._parameter_names[parameter]}"
            flights.append((self._policy.start(change, name), change))
        problems: list[Exception] = []
        for flight in flights:
            try:
                if verdict := wait(*flight)[1]:
                    problems.append(_core.NonFiniteError(verdict))
            except _core.RoundelInternalError as error:
                problems.append(error)
        if problems:
            raise problems[0]
        for parameter, change in changes.items():
            parameter.add_(change)
