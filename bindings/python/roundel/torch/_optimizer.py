"""`DistributedOptimizer`, and the methods that it adds to an optimizer."""

import contextlib
import functools
import math
import numbers
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer

from roundel import _core
from roundel._codes import ALLREDUCE, Adasum, Average, Sum
from roundel._process_sets import ProcessSet, id_of
from roundel._process_sets import global_process_set as everyone
from roundel.torch import _arguments, _hooks
from roundel.torch._adasum import AdasumOptimizer
from roundel.torch._link import Link
from roundel.torch._policy import AS_CONFIGURED, IGNORE, RAISE, Policy
from roundel.torch._residuals import STATE_KEY, Residuals, check_version
from roundel.torch._skipping import Skipper
from roundel.torch._wrapping import Front, put_in_front
from roundel.torch.compression import Compression


class _Skip(Exception):
    """Leaves a step, even from inside its closure. The argument is what `step` returns."""


class _Distributed(Front):
    """Reduces the gradients before the optimizer's own class uses them."""

    _link: Link
    _skipper: Skipper | None
    _skips_synchronize = False

    @property
    def backward_passes_per_step(self) -> int:
        return self._link.policy.passes_per_step

    @backward_passes_per_step.setter
    def backward_passes_per_step(self, passes: int) -> None:
        self.set_backward_passes_per_step(passes)

    @property
    def skipped_steps(self) -> int:
        """How many steps `skip_nonfinite` has skipped so far."""
        return self._skipper.skipped if self._skipper else 0

    def _meet_scaler(self) -> bool:
        self._link.check_before_scaler()
        self._must_skip()
        # A GradScaler tells an optimizer nothing of its scale, but it is the caller.
        if self._link.policy.residuals is not None:
            caller = sys._getframe(1).f_locals.get("self")
            if hasattr(caller, "get_scale"):
                self._link.policy.residuals.meet(caller)
        return self._plain_supports_amp_scaling()

    # GradScaler.step reads this first. It is the only sign of a scaler, which may skip `step`.
    _step_supports_amp_scaling = property(_meet_scaler, Front._set_supports_amp_scaling)

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Keep the first `passes - 1` backward passes of each step local."""
        self._link.policy.passes_per_step = _arguments.check_passes(passes)
        self._link.policy.count()

    def set_loss_scale(self, scale: Any) -> None:
        """Tell `Compression.int8` what the loss is multiplied by: a number, or a GradScaler's."""
        is_scaler = hasattr(scale, "get_scale")
        if not is_scaler and not (isinstance(scale, numbers.Real) and 0 < float(scale) < math.inf):
            raise ValueError(f"the loss scale must be positive, or a GradScaler, not {scale!r}")
        if self._link.policy.residuals is not None:
            self._link.policy.residuals.follow(scale.get_scale if is_scaler else lambda: scale)

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """The plain optimizer's state, and with `Compression.int8` this rank's residuals."""
        state = super().state_dict(*args, **kwargs)
        if self._link.policy.residuals is not None:
            state[STATE_KEY] = self._link.policy.residuals.save(self._parameters())
        return state

    def load_state_dict(self, state_dict: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        """Residuals start from zero, unless this rank has saved them, on the same layout."""
        residuals = self._link.policy.residuals
        if residuals is not None:
            check_version(state_dict.get(STATE_KEY))
        super().load_state_dict(state_dict, *args, **kwargs)
        if residuals is not None:
            residuals.load(self._parameters(), state_dict.get(STATE_KEY))

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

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

    def _step_with(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        has_closure = (args and callable(args[0])) or kwargs.get("closure") is not None
        if self._skips_synchronize:
            pass
        elif not has_closure:
            self._link.check_before_step()
            self.synchronize()
        elif args and callable(args[0]):
            args = functools.partial(self._evaluate, args[0]), *args[1:]
        else:
            kwargs["closure"] = functools.partial(self._evaluate, kwargs["closure"])
        try:
            if not has_closure and self._must_skip():
                raise _Skip(None)
            with self.skip_synchronize():
                result = step(*args, **kwargs)
            if self._skipper:
                self._skipper.note_step()
            # A scaler leaves it to a fused optimizer to skip the step, and tells it so here.
            self._link.settle_residuals(vars(self).get("found_inf"))
        except _Skip as skip:
            (result,) = skip.args
        self._link.mark_used()
        return result

    def _must_skip(self) -> bool:
        link = self._link
        return self._skipper is not None and self._skipper.must_skip(link.slots(), link.is_active)

    def _evaluate(self, closure: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run a closure. Its loss is reduced too, or line searches would part the replicas."""
        loss = closure(*args, **kwargs)
        if self._link.synchronize(self.param_groups, isinstance(loss, Tensor | numbers.Real)):
            loss = self._reduce_loss(loss)
        if self._must_skip():
            raise _Skip(loss)
        return loss

    def _reduce_loss(self, loss: Any) -> Any:
        policy, is_tensor = self._link.policy, isinstance(loss, Tensor)
        total = loss.detach().clone() if is_tensor else torch.tensor(loss, dtype=torch.float64)
        where = "optimizer.loss", id_of(policy.process_set)
        op = Sum if policy.op == Sum else Average
        # It is the gradients that are judged. A line search may well meet an infinite loss.
        _core.submit(ALLREDUCE, total, total, None, True, *where, op, on_non_finite=IGNORE)
        return total if is_tensor else total.item()

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """Clear the gradients, including those that are being reduced."""
        self._link.discard()
        super().zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters, on every rank."""
        super().add_param_group(param_group)
        self._link.adopt(self.param_groups)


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
    skip_nonfinite: int = 0,
) -> Any:
    """Make `optimizer` reduce its gradients over the ranks during the backward pass, and return it.

    With `sync="backward"` they are reduced when `backward()` returns; with `sync="step"`, only
    once `step()` or `synchronize()` has been called. Every rank of the process set must wrap the
    same optimizers in the same order.

    With `skip_nonfinite=N`, all ranks skip a step whose gradients hold a NaN or Inf, and the N-th
    such step in a row raises `NonFiniteError`. With `op=Adasum`, each rank steps on its own
    gradients, and the steps are combined.
    """
    if not isinstance(optimizer, Optimizer):
        raise ValueError(f"expected a torch.optim.Optimizer, not {type(optimizer).__name__}")
    # Not by its class, which the copy that the `horovod` alias passes has lost.
    if getattr(vars(optimizer).get("_policy"), "is_sharded", False):
        raise ValueError(
            "the optimizer is a ShardedOptimizer, which already reduces its gradients and holds "
            "only this rank's part of the state; use one of the two, on a plain optimizer"
        )
    _core.rank()  # Raises before init.
    _arguments.check_reduction(op, gradient_predivide_factor, compression, sync)
    passes = _arguments.check_passes(backward_passes_per_step)
    skips = _arguments.check_skips(skip_nonfinite, op)
    names = _arguments.check_names(named_parameters, optimizer.param_groups)
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    together = _arguments.check_groups(groups, num_groups, parameters)

    predivide, waits = gradient_predivide_factor, sync == "backward"
    policy = Policy(process_set, op, compression, predivide, sparse_as_dense, waits, passes)
    if op == Adasum:
        put_in_front(AdasumOptimizer, optimizer)
        vars(optimizer).update(
            _link=None,  # That of an earlier wrapping would go on reducing gradients.
            _policy=policy,
            _number=_hooks.reducer_of(process_set).number_optimizer(),
            backward_passes_per_step=passes,
        )
    else:
        policy.on_non_finite = RAISE if skips else AS_CONFIGURED
        policy.residuals = Residuals(process_set) if compression is Compression.int8 else None
        link = Link(policy, names)
        link.adopt(optimizer.param_groups)
        link.group(together)
        put_in_front(_Distributed, optimizer)
        vars(optimizer).update(_link=link, _skipper=Skipper(skips) if skips else None)
    vars(optimizer).update(
        _parameter_names=names,
        op=op,
        gradient_predivide_factor=predivide,
        sparse_as_dense=sparse_as_dense,
        process_set=process_set,
    )
    return optimizer
