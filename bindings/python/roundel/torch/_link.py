"""What ties one optimizer's parameters to the job, for as long as the optimizer lives."""

import warnings
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from roundel import _core
from roundel._process_sets import id_of
from roundel.torch import _hooks
from roundel.torch._placeholders import drop_unused_placeholders, forget_placeholders
from roundel.torch._policy import Policy
from roundel.torch._slot import Slot


class Link:
    def __init__(self, policy: Policy, names: dict[Tensor, str]) -> None:
        self.policy = policy
        policy.count()
        self._names = names
        self._reducer = _hooks.reducer_of(policy.process_set)
        self._number = self._reducer.number_optimizer()
        # An ordered set of the attached parameters' ids.
        self._ids: dict[int, None] = {}
        self._has_warned = False
        weakref.finalize(self, _hooks.release, self._ids).atexit = False

    def adopt(self, param_groups: list[dict[str, Any]]) -> None:
        """Attach the parameters that are new."""
        ids = self._ids
        for number, group in enumerate(param_groups):
            for index, parameter in enumerate(group["params"]):
                if id(parameter) not in ids and can_have_gradient(parameter):
                    name = self._names.setdefault(parameter, f"allreduce.noname.{number}.{index}")
                    label = f"optimizer{self._number}.{name}"
                    _hooks.attach(parameter, label, self.policy, self._reducer)
                    ids[id(parameter)] = None

    def group(self, groups: list[list[Tensor]]) -> None:
        for group in groups:
            slots = _hooks.slots_of(id(p) for p in group if id(p) in self._ids and p.requires_grad)
            for slot in slots:
                slot.group = slots

    def slots(self) -> list[Slot]:
        return _hooks.slots_of(self._ids)

    def policies(self) -> set[Policy]:
        """Its own, and those of later optimizers that share its parameters."""
        return {slot.policy for slot in self.slots()}

    @property
    def is_active(self) -> bool:
        """Whether there is anybody to reduce with."""
        self._reducer.refresh()
        return self._reducer.is_active

    def resend(self, slots: Iterable[Slot]) -> None:
        """Take these gradients for this rank's own, even if they hold a reduction's result."""
        if self.is_active:
            self._reducer.unsent.update(dict.fromkeys(slots))

    def synchronize(self, param_groups: list[dict[str, Any]], has_loss: bool = False) -> bool:
        """Finish the gradients. Returns whether there is a loss to reduce on every rank."""
        _core.rank()  # Both raise, where the rank would otherwise train on alone.
        id_of(self.policy.process_set)
        self.adopt(param_groups)
        reducer, slots = self._reducer, self.slots()
        reducer.refresh()
        drop_unused_placeholders(slot.parameter for slot in slots if self._is_untouched(slot))
        if reducer.is_active:
            has_loss = reducer.synchronize(self._number, slots, has_loss)
            self.policy.count(passes=-self.policy.passes)
            return has_loss
        if self.policy.sparse_as_dense:
            for slot in slots:
                if slot.parameter.grad is not None:
                    slot.parameter.grad = slot.parameter.grad.to_dense()
        return False

    def _local_slots(self) -> list[Slot]:
        """Those whose gradients the last backward passes have only accumulated."""
        return [
            slot
            for slot in self._reducer.unsent
            if id(slot.parameter) in self._ids
            and slot.policy.passes
            and slot.parameter.grad is not None
        ]

    def check_before_step(self) -> None:
        if self._reducer.unsent and any(slot.local != slot.stamp() for slot in self._local_slots()):
            self._warn_once("gradients were changed, as by clipping,")

    def check_before_scaler(self) -> None:
        """A GradScaler writes to gradients without a trace in their versions."""
        self._reducer.refresh()
        if any(slot.shown and id(slot.parameter) in self._ids for slot in self._reducer.flying):
            raise RuntimeError(
                "a GradScaler cannot use gradients that are still being reduced; call "
                "optimizer.synchronize() before scaler.unscale_() and scaler.step(), or use "
                "sync='backward'"
            )
        if self._local_slots():
            self._warn_once("a GradScaler checks gradients for overflow")

    def _warn_once(self, what: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{what} before they are reduced, since the last backward pass did not "
                "communicate; call optimizer.synchronize() right after that pass",
                RuntimeWarning,
                stacklevel=5,
            )

    def _is_untouched(self, slot: Slot) -> bool:
        return not (slot.flights or slot in self._reducer.unsent or slot.holds_result())

    def settle_residuals(self, found_inf: Tensor | None) -> None:
        if self.policy.residuals is None or found_inf:
            return
        for policy in self.policies():
            if policy.residuals is not None:
                policy.residuals.settle(policy.epoch)

    def mark_used(self) -> None:
        slots = self.slots()
        for slot in slots:
            slot.mark_used()
        forget_placeholders(slot.parameter for slot in slots)
        self._restart()

    def discard(self) -> None:
        """Take the tensors in flight out of the way of `zero_grad`."""
        self._reducer.refresh()
        for slot in self._reducer.flying:
            if id(slot.parameter) in self._ids and slot.has_wanted_flight():
                latest = next(reversed(slot.flights.values())).tensor
                slot.discard()
                slot.parameter.grad = torch.zeros_like(latest)
        self._restart()

    def _restart(self) -> None:
        for policy in self.policies():
            policy.restart()


def can_have_gradient(parameter: Tensor) -> bool:
    if isinstance(parameter, torch.nn.parameter.UninitializedParameter):
        return False
    return parameter.is_leaf and (parameter.is_floating_point() or parameter.is_complex())
