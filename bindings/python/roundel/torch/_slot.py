"""One parameter's gradient, on its way from autograd through the runtime and back to `.grad`.

A *flight* is one reduction of the gradient. While a backward pass runs, a tensor in flight is kept
out of `.grad`, so a further contribution starts a new tensor and cannot race with the runtime.
That one flies in a later *wave*, and the waves are added up when they land.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from roundel._codes import Sum
from roundel.torch._backward import is_borrowed
from roundel.torch._policy import Pending, Policy
from roundel.torch._sparse import sparse_zeros

# Which flight of a gradient: its wave, and its number of sparse dimensions.
Leg = tuple[int, int]


@dataclass(slots=True)
class Flight:
    tensor: Tensor
    pending: Pending
    # False once the program has cleared the gradient. The reduction must still be completed.
    is_wanted: bool = True


class Slot:
    def __init__(self, parameter: Tensor, name: str, policy: Policy) -> None:
        self.parameter = parameter
        self.name = name
        self.policy = policy
        # Its number in the reducer, which is the same on every rank.
        self.number = -1
        self.device = parameter.device
        self.group: Sequence[Slot] = ()
        self.flights: dict[Leg, Flight] = {}
        # Whether one backward pass has added to it twice, so that an early start is wasted.
        self.repeats = False
        # The passes that have added to it since the last synchronization, if those are limited.
        self.passes = 0
        # The tensor left in `.grad` for the program while flights are open, and its version.
        self.shown: tuple[Tensor, int] | None = None
        # The id and version of `.grad` after the last pass that left it unsent.
        self.local: tuple[int, int] | None = None
        # Why the last result was not finite, and the policy's epoch when that was first found.
        self.verdict: str | None = None
        self._verdict_epoch = -1
        # The last result, its version after the last step, and the policy's epoch when it landed.
        self._result: Any = None
        self._version = -1
        self._epoch = -1

    def retire(self) -> None:
        """Let go of the parameter. Its shape stays, to stand in for ranks that retire later."""
        self.device = self.parameter.device
        self.parameter = torch.empty_like(self.parameter, device="meta")
        self.group = ()
        self.discard()

    def count_pass(self) -> None:
        self.passes += 1
        if self.passes > self.policy.passes_per_step:
            raise AssertionError(
                f"the gradient {self.name!r} was computed {self.passes} times, but "
                f"backward_passes_per_step is {self.policy.passes_per_step}; raise that, or call "
                "step() or synchronize() between the passes"
            )

    def send(self, wave: int, policy: Policy) -> bool:
        """Move `.grad` into a flight, if there is one."""
        gradient = self.parameter.grad
        if gradient is None:
            return False
        if self.flights:
            wave = max(wave, max(self.flights)[0] + 1)
        sparse_dim = 0
        if gradient.is_sparse:
            if policy.sparse_as_dense:
                gradient = gradient.to_dense()
            else:
                sparse_dim = gradient.sparse_dim()
        self._fly((wave, sparse_dim), gradient, policy)
        self.parameter.grad = None
        return True

    def stand_in(self, leg: Leg, policy: Policy, is_wanted: bool) -> None:
        """Take part in a flight that other ranks began, with what `.grad` holds or with zeros."""
        parameter, sparse_dim = self.parameter, leg[1]
        device = self.device if parameter.is_meta else parameter.device
        gradient = parameter.grad if is_wanted else None
        if gradient is not None:
            parameter.grad = None
            if gradient.is_sparse != bool(sparse_dim):
                gradient = gradient.to_sparse(sparse_dim) if sparse_dim else gradient.to_dense()
        elif sparse_dim:
            gradient = sparse_zeros(parameter, sparse_dim, device)
        else:
            dtype = getattr(parameter, "grad_dtype", None) or parameter.dtype
            gradient = torch.zeros_like(parameter, dtype=dtype, device=device)
        self._fly(leg, gradient, policy, is_wanted and not parameter.is_meta)

    def _fly(self, leg: Leg, gradient: Tensor, policy: Policy, is_used: bool = True) -> None:
        if not leg[1] and is_borrowed(gradient):
            gradient = gradient.clone()
        name = self.name if leg == (0, 0) else f"{self.name}#{leg[0]}.{leg[1]}"
        # Only one flight at a time can write the parameter's residual.
        owner = self.parameter if is_used and not self.flights else None
        self.flights[leg] = Flight(gradient, policy.start(gradient, name, owner))

    def land(self, results: list[Tensor]) -> None:
        """Make the sum of the waves' results the gradient."""
        if self.parameter.is_meta:
            return
        total = results[0]
        for result in results[1:]:
            total = result.add_(total) if total.is_sparse else total.add_(result)
        self.parameter.grad = total
        self._result = weakref.ref(total)
        self._epoch = self.policy.epoch

    def note_verdict(self, verdict: str | None) -> None:
        """The first of a step counts. In further passes, every rank's input has inherited it."""
        if not (verdict and self.verdict and self._verdict_epoch == self.policy.epoch):
            self.verdict, self._verdict_epoch = verdict, self.policy.epoch

    def stamp(self) -> tuple[int, int] | None:
        gradient = self.parameter.grad
        return None if gradient is None else (id(gradient), gradient._version)

    def has_wanted_flight(self) -> bool:
        return any(flight.is_wanted for flight in self.flights.values())

    def show(self) -> None:
        """Fill `.grad` while the program runs, so that `hide` can tell if it was cleared."""
        wanted = [flight.tensor for flight in self.flights.values() if flight.is_wanted]
        if wanted and self.shown is None:
            gradient = self.parameter.grad
            if gradient is None:
                gradient = self.parameter.grad = wanted[-1]
            self.shown = gradient, gradient._version

    def hide(self) -> None:
        """Undo `show`, before autograd or the reducer touches `.grad` again."""
        if self.shown is None:
            return
        (gradient, version), self.shown = self.shown, None
        if self.parameter.grad is not gradient:
            self.discard()
        elif gradient._version != version:
            self.discard()
            self.parameter.grad = None
            raise RuntimeError(
                f"the gradient {self.name!r} was changed in place while it was being reduced; "
                "call optimizer.synchronize() before changing it, or optimizer.zero_grad() to "
                "clear it"
            )
        elif any(flight.tensor is gradient for flight in self.flights.values()):
            self.parameter.grad = None

    def drop_if_changed(self) -> None:
        """Clear a gradient that `hide` would raise for."""
        if self.shown is not None:
            gradient, version = self.shown
            if self.parameter.grad is gradient and gradient._version != version:
                self.discard()
                self.parameter.grad = None

    def discard(self) -> None:
        for flight in self.flights.values():
            flight.is_wanted = False
        self.shown = None

    def holds_result(self) -> bool:
        """Whether `.grad` is the last reduction's result, or was made from it since."""
        gradient = self.parameter.grad
        if gradient is None or self._result is None:
            return False
        return self._result() is gradient or self._epoch == self.policy.epoch

    def was_assigned(self) -> bool:
        """Whether the program may have put a gradient of this rank's own into `.grad`."""
        gradient = self.parameter.grad
        if gradient is None:
            return False
        is_result = self._result is not None and self._result() is gradient
        if self._epoch == self.policy.epoch:
            # A replacement is probably a function of the result. Only a sum minds a second trip.
            return not is_result and self.policy.op != Sum
        return not is_result or gradient._version != self._version

    def mark_used(self) -> None:
        """Note the gradient that a step has used, which need not be reduced again."""
        gradient = self.parameter.grad
        if gradient is not None:
            self._result = weakref.ref(gradient)
            self._version = gradient._version


def separate_gradients(slots: list[Slot]) -> None:
    """Make gradients safe to write. Those from `torch.autograd.grad` can overlap."""
    addresses = set()
    for slot in slots:
        gradient = slot.parameter.grad
        if gradient is None or gradient.is_sparse:
            continue
        if gradient.data_ptr() in addresses or 0 in gradient.stride():
            slot.parameter.grad = gradient.clone()
        addresses.add(gradient.data_ptr())
