"""Roundel's optimizer with `sync="step"`, and the Horovod behaviour that programs rely on."""

import functools
import warnings
from collections.abc import Iterable
from itertools import compress, repeat
from operator import attrgetter, is_
from typing import Any

from torch import Tensor
from torch.optim import LBFGS, Optimizer, SparseAdam

import roundel.torch
from roundel.torch import Adasum, Average, Compression, ProcessSet, global_process_set
from roundel.torch._optimizer.distributed import DistributedMixin
from roundel.torch._optimizer.mixin import COPY_FLAG
from roundel.torch._reducer.registry import parameters_of
from roundel.torch._reducer.zero_gradients import zero_gradient


def _client_option(name: str) -> Any:
    """A property that reconfigures the reducer when it is assigned."""
    return property(
        lambda self: getattr(self._synchronizer.client, name),
        lambda self, value: self._synchronizer.client.configure(**{name: value}),
    )


class _SharedStateMixin(Optimizer):
    """Shares its groups and state with the optimizer that was wrapped, which stays local."""

    _original: Optimizer

    def load_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super().load_state_dict(*args, **kwargs)
        # Loading replaces both, and a scheduler may hold the original.
        self._original.param_groups, self._original.state = self.param_groups, self.state


class _HorovodMixin(_SharedStateMixin, DistributedMixin):
    # The parameters that get a gradient in every step, used or not.
    _trained: list[Tensor]
    _synchronized = False

    op = _client_option("op")
    gradient_predivide_factor = _client_option("predivide")
    sparse_as_dense = _client_option("sparse_as_dense")

    def _synchronize(self, is_step: bool) -> int | None:
        """Reduce every gradient, including one that an earlier call has reduced already."""
        if is_step and self._synchronized and not self._is_stepping:
            warnings.warn(
                "optimizer.step() called without optimizer.skip_synchronize() after "
                "optimizer.synchronize(), so the gradients are reduced twice; call it inside "
                "`with optimizer.skip_synchronize():`",
                stacklevel=6,
            )
        if not (is_step and self._is_stepping):  # A closure may have synchronized.
            self._synchronizer.client.gradients.forget_old_results()
        source = super()._synchronize(is_step)
        self._forget_passes()
        self._synchronized = True
        self._complete_gradients()
        return source

    def _complete_gradients(self) -> None:
        needs_sparse = isinstance(self, SparseAdam)
        # No rank had a gradient for these, so nothing was sent. Horovod gives them zeros.
        is_unused = map(is_, map(attrgetter("grad"), self._trained), repeat(None))
        for parameter in compress(self._trained, is_unused) if self._synchronizer.is_active else ():
            parameter.grad = zero_gradient(parameter, needs_sparse)
        for parameter in self._trained if needs_sparse and self.sparse_as_dense else ():
            if parameter.grad is not None:
                parameter.grad = parameter.grad.to_sparse()

    def _reduces_loss(self) -> bool:
        return isinstance(self, LBFGS)  # Its line search needs the same loss on all ranks.

    def _forget_passes(self) -> None:
        for client in self._synchronizer.clients():
            client.gradients.forget_passes()

    def _end_step(self, is_taken: bool) -> None:
        super()._end_step(is_taken)
        self._forget_passes()
        self._synchronized = False

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        if any(client.gradients.has_counted_passes() for client in self._synchronizer.clients()):
            raise AssertionError(
                "optimizer.zero_grad() would clear gradients that are being reduced; "
                "after backward(), first call optimizer.step() or optimizer.synchronize()"
            )
        super().zero_grad(*args, **kwargs)

    def set_backward_passes_per_step(self, passes: int) -> None:
        super().set_backward_passes_per_step(passes)
        self._forget_passes()

    def load_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super().load_state_dict(*args, **kwargs)
        self._forget_passes()
        self._synchronized = False


@functools.cache
def _class_with(mixin: type, distributed: type) -> type[Optimizer]:
    return type(distributed.__name__, (mixin, distributed), {})


def _shallow_copy(optimizer: Optimizer) -> Optimizer:
    vars(optimizer).pop(COPY_FLAG, None)
    wrapped: Optimizer = object.__new__(getattr(optimizer, "_plain_class", type(optimizer)))
    # A scheduler's `step` is bound to the original.
    vars(wrapped).update({key: value for key, value in vars(optimizer).items() if key != "step"})
    vars(wrapped)["_original"] = optimizer
    return wrapped


def DistributedOptimizer(
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Any = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | list[list[Tensor]] | None = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Return a new optimizer like `optimizer`, whose `step()` first reduces the gradients."""
    wrapped = roundel.torch.DistributedOptimizer(
        _shallow_copy(optimizer) if isinstance(optimizer, Optimizer) else optimizer,
        named_parameters,
        compression,
        backward_passes_per_step,
        op,
        gradient_predivide_factor,
        num_groups,
        groups,
        sparse_as_dense,
        process_set,
        sync="step",
    )
    distributed: type = type(wrapped)
    if op == Adasum:  # It combines steps, so the rules about gradients do not apply.
        wrapped.__class__ = _class_with(_SharedStateMixin, distributed)
        return wrapped
    wrapped.__class__ = _class_with(_HorovodMixin, distributed)
    wrapped._synchronizer.client.configure(limits_passes=True)
    wrapped._trained = [p for p in parameters_of(wrapped.param_groups) if p.requires_grad]
    return wrapped
