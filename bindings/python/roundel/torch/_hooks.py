"""Connects parameters to the reducer of their process set, through autograd's hooks."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

from torch import Tensor
from torch.optim import Optimizer

from roundel import _core, _lifecycle
from roundel.torch import _placeholders
from roundel.torch._backward import BackwardWatch
from roundel.torch._nan_trace import local_values
from roundel.torch._policy import Policy
from roundel.torch._set_reducer import all_reducers
from roundel.torch._uncompiled import uncompiled


class Attachment:
    """A parameter's place in a reducer. However many optimizers hold it, it has one."""

    def __init__(self, parameter: Tensor, name: str, policy: Policy, group: int) -> None:
        self.parameter, self.name, self.policy, self.group = parameter, name, policy, group
        self.users = 0 if policy.parent else 1
        self.index = policy.reducer.native.add_parameter(policy.number, parameter, name, group)
        policy.admit(self.index, parameter, name)

    def remove(self) -> None:
        del self.policy.parameters[self.index]
        self.policy.gradients.remove(self.index)
        self.policy.close_if_unused()


# By the parameter's id.
attached: dict[int, Attachment] = {}
# Moves on whenever a parameter changes its policy.
generation = 0


def attach(parameter: Tensor, name: str, policy: Policy, group: int = -1) -> None:
    """Reduce the parameter's gradient until `release`. The latest policy replaces earlier ones."""
    global generation
    generation += 1
    earlier = attached.pop(id(parameter), None)
    if earlier is not None:
        earlier.remove()
    attached[id(parameter)] = Attachment(parameter, name, policy, group)
    if earlier is not None:
        attached[id(parameter)].users += earlier.users


def release(parameter_ids: Iterable[int]) -> None:
    for key in parameter_ids:
        attached[key].users -= 1
        if not attached[key].users:
            attached.pop(key).remove()


def renumber(policy: Policy, names: Mapping[Tensor, str], order: Sequence[int]) -> None:
    """Attach the policy's parameters afresh, in that order of their ids and without gaps."""
    places = {key: place for place, key in enumerate(order)}
    own = [each for each in attached.values() if each.policy is policy]
    own.sort(key=lambda each: places.get(id(each.parameter), len(places)))
    with policy.reducer.disconnected():
        for each in own:
            each.remove()
        policy.gradients.forget_parameters()
        for each in own:
            name = names.get(each.parameter, each.name)
            attached[id(each.parameter)] = new = Attachment(
                each.parameter, name, policy, each.group
            )
            new.users = each.users


def attachments_of(optimizer: Optimizer) -> list[Attachment]:
    groups = getattr(optimizer, "param_groups", ())
    ids = map(id, chain.from_iterable(group["params"] for group in groups))
    return [attached[key] for key in sorted(attached.keys() & ids)]


def detach(parameters: Iterable[Tensor]) -> None:
    for parameter in list(parameters):
        attached.pop(id(parameter)).remove()


def abandon_steps() -> None:
    """Forget every gradient and count of passes, which a rank that is new to the job lacks."""
    for reducer in all_reducers():
        for policy in reducer.live_policies():
            reducer.native.discard(policy.number)
            policy.restart()
            for parameter in policy.parameters.values():
                gradient = parameter.grad
                # A view is of a buffer through which the program reads its gradients.
                is_view = gradient is not None and gradient._is_view()
                parameter.grad = gradient.zero_() if gradient is not None and is_view else None


def find_bad_step() -> tuple[str, bool] | None:
    """The cause of a step on non-finite gradients, and whether it has left NaNs in the weights."""
    for policy in (policy for reducer in all_reducers() for policy in reducer.live_policies()):
        policy.nan_trace.report(waits=True)
        if (cause := policy.nan_trace.cause) is not None:
            trained = (each for each in policy.parameters.values() if each.requires_grad)
            has_nan = any(local_values(each).isnan().any() for each in trained)
            if not has_nan:
                policy.nan_trace.cause = None
            return cause, has_nan
    return None


def _report_late_findings() -> None:
    """A program that sees a NaN loss may exit before the next step would have told the cause."""
    for policy in (policy for reducer in all_reducers() for policy in reducer.live_policies()):
        with contextlib.suppress(RuntimeError):  # The GPU may have failed.
            policy.nan_trace.report(waits=False)


@uncompiled
def _begin_task(first: Tensor) -> None:
    watch.catch_up()
    watch.arm()
    for reducer in all_reducers():
        for policy in reducer.live_policies():
            policy.begin_pass()
            if policy.parent is None:
                _placeholders.drop_unused(policy.parameters.values())
        reducer.native.begin_pass(first)


def _end_pass(is_complete: bool) -> None:
    # Each reducer must give its gradients back, even if an earlier one raises.
    errors = []
    for reducer in all_reducers():
        try:
            reducer.native.end_pass(is_complete)
        except BaseException as error:
            errors.append(error)
    if errors:
        raise errors[0]


def _install_pre_hooks() -> None:
    for reducer in all_reducers():
        reducer.native.install_pre_hooks()


watch = BackwardWatch(_end_pass, _install_pre_hooks)
_core.watch_tasks(_begin_task)
_lifecycle.after_shutdown.append(_report_late_findings)
