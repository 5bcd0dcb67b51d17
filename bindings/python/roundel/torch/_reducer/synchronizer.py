"""What ties one optimizer's parameters to the job, for as long as the optimizer lives."""

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from roundel import _core
from roundel._codes import Average
from roundel._process_sets import id_of
from roundel.torch._reducer import (
    hooks,
    outside_optimizer,
    patches,
    pending_gradient,
    registry,
    zero_gradients,
)
from roundel.torch._reducer.client import Policy
from roundel.torch._reducer.registry import can_have_gradient, parameters_of
from roundel.torch._uncompiled import uncompiled


@uncompiled
class Link:
    def __init__(
        self,
        policy: Policy,
        names: dict[Tensor, str],
        param_groups: list[dict[str, Any]],
        groups: Sequence[Sequence[Tensor]] = (),
    ) -> None:
        self.policy, self.reducer = policy, policy.reducer
        self.names = names
        self._groups = {id(p): number for number, group in enumerate(groups) for p in group}
        # The attached parameters by their ids, and the ids of all that `adopt` last saw.
        self.parameters: dict[int, Tensor] = {}
        self._seen: list[int] = []
        self._policies: list[Policy] = []
        self._generation = -1
        patches.install()
        outside_optimizer.watch()
        self.adopt(param_groups)
        # Whether its parameters may be numbered otherwise than in a new process.
        self.has_changed = False
        self._outside = Policy(policy.process_set, policy.name, policy.op, parent=policy)
        others = ((p, name) for p, name in names.items() if can_have_gradient(p))
        outside_optimizer.attach(others, self._outside)
        owned = self.parameters, policy, self._outside
        weakref.finalize(self, _release, *owned).atexit = False

    def adopt(self, param_groups: list[dict[str, Any]]) -> None:
        """Attach the parameters that are new."""
        ids = list(map(id, parameters_of(param_groups)))
        if ids == self._seen:
            return
        self._seen, self.has_changed = ids, True
        for number, group in enumerate(param_groups):
            for index, parameter in enumerate(group["params"]):
                if id(parameter) not in self.parameters and can_have_gradient(parameter):
                    name = self.names.setdefault(parameter, f"allreduce.noname.{number}.{index}")
                    registry.attach(
                        parameter, name, self.policy, self._groups.get(id(parameter), -1)
                    )
                    self.parameters[id(parameter)] = parameter

    def renumber(self, param_groups: list[dict[str, Any]]) -> None:
        """Number the parameters as if the optimizer had been wrapped with today's groups."""
        self.adopt(param_groups)
        if self.has_changed:
            gone = self.parameters.keys() - self._seen
            registry.release(gone)
            for key in gone:
                del self.parameters[key]
            registry.renumber(self.policy, self.names, self._seen)
            self.has_changed, self._generation = False, -1

    def policies(self) -> list[Policy]:
        """Its own, and then those of later optimizers that share its parameters."""
        if self._generation != registry.generation:
            owners = (registry.attached[key].policy for key in self.parameters)
            self._policies = list(dict.fromkeys([self.policy, *owners]))
            self._generation = registry.generation
        return self._policies

    def all_policies(self) -> list[Policy]:
        """The same, with that of the named parameters that the optimizer does not hold."""
        return [*self.policies(), self._outside]

    def _numbers(self) -> list[int]:
        return [policy.number for policy in self.policies() if policy.reducer is self.reducer]

    @property
    def is_active(self) -> bool:
        """Whether there is anybody to reduce with."""
        self.reducer.refresh()
        return self.reducer.is_active

    def has_gradients(self) -> bool:
        return any(parameter.grad is not None for parameter in self.parameters.values())

    def check_job(self) -> None:
        """Raise where the rank would otherwise train on alone."""
        _core.rank()
        id_of(self.policy.process_set)
        hooks.watch.catch_up()

    def synchronize(self, param_groups: list[dict[str, Any]], is_step: bool) -> int | None:
        """Finish the gradients. Returns the rank that they were copied from, if they were."""
        self.check_job()
        self.adopt(param_groups)
        self.reducer.refresh()
        zero_gradients.drop_unused(self.parameters.values())
        self._check_unused_weight()
        pending_gradient.check_assignments(self.policy)
        source = self.reducer.native.synchronize(self._numbers(), is_step)
        if self._has_only_old_results():
            for index in self.policy.parameters:
                self.policy.gradients.forget_result(index)
            self.reducer.native.synchronize(self._numbers(), is_step)
        for policy in self.policies():
            policy.are_ranks_in_step = True
            policy.weights.raise_if_invalid()
        if self.policy.sparse_as_dense and not self.reducer.is_active:
            for parameter in self.parameters.values():
                if parameter.grad is not None:
                    parameter.grad = parameter.grad.to_dense()
        return source

    def _has_only_old_results(self) -> bool:
        """If no rank had a pass, the program may have refilled `.grad.data`, which leaves no trace.

        It is safe to average them again, since equal gradients stay as they are.
        """
        policy = self.policy
        is_repeatable = policy.op == Average and not (policy.has_joined_ranks or policy.is_sharded)
        if not (is_repeatable and self.is_active) or self.reducer.native.has_results(policy.number):
            return False
        return len(self.policies()) == 1 and not policy.limits_passes and self.has_gradients()

    def _check_unused_weight(self) -> None:
        """A rank that skips its pass has no gradients, or only the zeros that it has cleared."""
        policy = self.policy
        if not self.is_active or not policy.gradients.has_next_weight():
            return
        gradients = (parameter.grad for parameter in self.parameters.values())
        is_cleared = (type(each) is not Tensor or not each.count_nonzero() for each in gradients)
        if policy.gradients.has_unweighted_pass() or not (
            policy.weights.has_total() or all(is_cleared)
        ):
            raise ValueError(
                "set_batch_weight applies only to the next backward(), but none has followed it; "
                "call it before backward(), and scale gradients that you assign yourself"
            )

    def skip_synchronize(self) -> None:
        """Wait for a pass that has communicated, and leave local gradients as they are."""
        self.reducer.refresh()
        hooks.watch.catch_up()
        native, numbers = self.reducer.native, self._numbers()
        if any(map(native.is_pending, numbers)):
            native.reduce(numbers)
        native.leave_local(numbers)

    def end_step(self, is_taken: bool) -> None:
        for policy in self.policies():
            policy.reducer.native.end_step(policy.number, is_taken)
            policy.steps += is_taken
            policy.weights.adapt_unit()
            policy.restart()
        outside = self._outside
        if outside.parameters and not outside.gradients.has_local():
            self.reducer.native.end_step(outside.number, False)
            outside.restart()

    def discard(self) -> None:
        """Take the unfinished gradients out of the way of `zero_grad`."""
        hooks.watch.catch_up()
        self.reducer.refresh()
        self.reducer.native.discard(self.policy.number)
        self.policy.restart()
        # Clearing a shared parameter does not concern the later optimizer's other gradients.
        for policy in self.policies()[1:]:
            if self.parameters.keys() >= set(map(id, policy.parameters.values())):
                policy.reducer.native.discard(policy.number)
                policy.restart()

    def set_batch_weight(self, items: Any) -> None:
        if self._outside.parameters and not self.policy.weights.was_ever_set:
            outside_optimizer.release_those_of_other_optimizers()
        for policy in self.all_policies():
            if policy.parameters:
                policy.reducer.refresh()
                policy.gradients.set_next_weight(*policy.weights.prepare(items))


def _release(parameters: dict[int, Tensor], policy: Policy, outside: Policy) -> None:
    registry.release(parameters)
    registry.detach(outside.parameters.values())
    for each in policy, outside:
        each.has_optimizer = False
        each.close_if_unused()
