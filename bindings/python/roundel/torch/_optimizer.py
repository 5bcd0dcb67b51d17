"""`DistributedOptimizer`, and the methods that it adds to an optimizer."""

import contextlib
import functools
import numbers
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer

from roundel import _core
from roundel._codes import Average, Sum
from roundel._in_place import allreduce_
from roundel._process_sets import ProcessSet
from roundel._process_sets import global_process_set as everyone
from roundel.torch import _arguments
from roundel.torch._link import Link
from roundel.torch._policy import Policy
from roundel.torch.compression import Compression


class _Distributed(Optimizer):
    """Goes in front of the optimizer's own class."""

    _link: Link
    _plain_class: type[Optimizer]
    _skips_synchronize = False

    @property
    def backward_passes_per_step(self) -> int:
        return self._link.policy.passes_per_step

    @backward_passes_per_step.setter
    def backward_passes_per_step(self, passes: int) -> None:
        self.set_backward_passes_per_step(passes)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        # GradScaler.step reads this first. It is the only sign of a scaler, which may skip `step`.
        self._link.check_before_scaler()
        inherited = getattr(super(), "_step_supports_amp_scaling", False)
        return bool(vars(self).get("_step_supports_amp_scaling", inherited))

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, supports: bool) -> None:
        vars(self)["_step_supports_amp_scaling"] = supports

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Keep the first `passes - 1` backward passes of each step local."""
        self._link.policy.passes_per_step = _arguments.check_passes(passes)
        self._link.policy.count()

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in this context add to the gradients without communicating."""
        policies = self._link.policies()
        for policy in policies:
            policy.count(holds=1)
        try:
            yield
        finally:
            for policy in policies:
                policy.count(holds=-1)

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """`step()` in this context does not call `synchronize()`."""
        before, self._skips_synchronize = self._skips_synchronize, True
        try:
            yield
        finally:
            self._skips_synchronize = before

    def synchronize(self) -> None:
        """Finish reducing the gradients. Every rank of the process set must call it."""
        self._link.synchronize(self.param_groups)

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Finish reducing the gradients, and update the parameters."""
        return self._step_with(super().step, *args, **kwargs)

    # The plain class's step runs the step hooks. This keeps PyTorch from adding them here too.
    step.hooked = True  # type: ignore[attr-defined]

    def _step_with(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._skips_synchronize:
            pass
        elif args and callable(args[0]):
            args = functools.partial(self._evaluate, args[0]), *args[1:]
        elif kwargs.get("closure") is not None:
            kwargs["closure"] = functools.partial(self._evaluate, kwargs["closure"])
        else:
            self._link.check_before_step()
            self.synchronize()
        with self.skip_synchronize():
            result = step(*args, **kwargs)
        self._link.mark_used()
        return result

    def _evaluate(self, closure: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run a closure. Its loss is reduced too, or line searches would part the replicas."""
        loss = closure(*args, **kwargs)
        has_loss = isinstance(loss, Tensor | numbers.Real)
        if not self._link.synchronize(self.param_groups, has_loss):
            return loss
        policy, is_tensor = self._link.policy, isinstance(loss, Tensor)
        total = loss.detach().clone() if is_tensor else torch.tensor(loss, dtype=torch.float64)
        op = Sum if policy.op == Sum else Average
        allreduce_(total, name="optimizer.loss", op=op, process_set=policy.process_set)
        return total if is_tensor else total.item()

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """Clear the gradients, including those that are being reduced."""
        self._link.discard()
        super().zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters, on every rank."""
        super().add_param_group(param_group)
        self._link.adopt(self.param_groups)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Often one rank alone makes a copy, so a copy cannot take part in the job.
        return object.__new__, (self._plain_class,), self.__getstate__()


@functools.cache
def _distributed_class(plain: type) -> type[Optimizer]:
    return type(plain.__name__, (_Distributed, plain), {"_plain_class": plain})


def _wrap_instance_step(optimizer: Any) -> None:
    """A scheduler that was made earlier has put a `step` on the object that would hide ours."""
    inner, reference = optimizer.step, weakref.ref(optimizer)

    @functools.wraps(inner)
    def step(*args: Any, **kwargs: Any) -> Any:
        owner: Any = reference()
        return owner._step_with(inner, *args, **kwargs)

    optimizer.step = step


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
    process_set: ProcessSet = everyone,
    *,
    sync: Literal["backward", "step"] = "backward",
) -> Any:
    """Make `optimizer` reduce its gradients over the ranks during the backward pass, and return it.

    With `sync="backward"` they are reduced when `backward()` returns; with `sync="step"`, only
    once `step()` or `synchronize()` has been called. Every rank of the process set must wrap the
    same optimizers in the same order.
    """
    if not isinstance(optimizer, Optimizer):
        raise ValueError(f"expected a torch.optim.Optimizer, not {type(optimizer).__name__}")
    _core.rank()  # Raises before init.
    _arguments.check_reduction(op, gradient_predivide_factor, compression, sync)
    passes = _arguments.check_passes(backward_passes_per_step)
    names = _arguments.check_names(named_parameters, optimizer.param_groups)
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    together = _arguments.check_groups(groups, num_groups, parameters)

    predivide, waits = gradient_predivide_factor, sync == "backward"
    link = Link(
        Policy(process_set, op, compression, predivide, sparse_as_dense, waits, passes), names
    )
    link.adopt(optimizer.param_groups)
    link.group(together)
    if not isinstance(optimizer, _Distributed):
        plain: type = type(optimizer)
        optimizer.__class__ = _distributed_class(plain)
        if "step" in vars(optimizer):
            _wrap_instance_step(optimizer)
    vars(optimizer).update(
        _link=link,
        _parameter_names=names,
        op=op,
        gradient_predivide_factor=predivide,
        sparse_as_dense=sparse_as_dense,
        process_set=process_set,
    )
    return optimizer
