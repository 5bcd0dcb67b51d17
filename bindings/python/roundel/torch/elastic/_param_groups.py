"""What an optimizer's `state_dict` leaves out: which parameters are in which group."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from roundel import _core
from roundel.elastic._serialize import Shared


class ParamGroups:
    """An optimizer's groups at one moment."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._groups = [(group, list(group["params"])) for group in optimizer.param_groups]

    def ids(self) -> list[list[int]]:
        return [list(map(id, parameters)) for _, parameters in self._groups]

    def restore(self) -> None:
        _install(self._optimizer, self._groups)

    def describe(self, shared: Shared) -> list[list[tuple[Any, ...]]]:
        """For each parameter: its key in `shared`, its name in the reducer, its shape and dtype."""
        keys = {id(part): key for key, part in shared.items()}
        names = getattr(self._optimizer, "_parameter_names", {})
        return [
            [(keys.get(id(p)), names.get(p), tuple(p.shape), p.dtype) for p in parameters]
            for _, parameters in self._groups
        ]


def has_lost_parameters(optimizer: Optimizer, described: list[list[Any]], shared: Shared) -> bool:
    """Whether this rank's model has replaced tensors that the optimizer still holds."""
    known = set(map(id, shared.values()))
    return any(
        key in shared and id(parameter) not in known
        for group, entries in zip(optimizer.param_groups, described, strict=False)
        for parameter, (key, *_) in zip(group["params"], entries, strict=False)
    )


def apply_groups(optimizer: Optimizer, described: list[list[Any]], shared: Shared) -> None:
    """The groups' options are left for `load_state_dict` to fill."""
    claimed = {id(shared[key]) for group in described for key, *_ in group if key in shared}
    old_groups, groups = optimizer.param_groups, []
    names = getattr(optimizer, "_parameter_names", {})
    for number, entries in enumerate(described):
        group = old_groups[number] if number < len(old_groups) else {**optimizer.defaults}
        old, parameters = group.get("params", []), []
        for index, (key, name, shape, dtype) in enumerate(entries):
            if key in shared:
                parameter = shared[key]
            elif key is not None or index >= len(old):
                raise _core.RoundelInternalError(
                    f"the optimizer's group {number} has a parameter that this rank cannot find; "
                    "put its module into the state"
                )
            elif id(old[index]) in claimed or tuple(old[index].shape) != shape:
                # The model has replaced it, and only the optimizer still holds it.
                parameter = nn.Parameter(torch.zeros(shape, dtype=dtype, device=old[index].device))
            else:
                parameter = old[index]
            if name is not None:
                names[parameter] = name
            parameters.append(parameter)
        groups.append((group, parameters))
    _install(optimizer, groups)


def _install(optimizer: Optimizer, groups: list[tuple[dict[str, Any], list[Tensor]]]) -> None:
    """Change the optimizer's own lists in place, since schedulers and wrappers refer to them."""
    own = [id(group) for group in optimizer.param_groups]
    if own == [id(group) for group, _ in groups] and all(
        list(map(id, group["params"])) == list(map(id, wanted)) for group, wanted in groups
    ):
        return
    for group, parameters in groups:
        group.setdefault("params", [])[:] = parameters
    optimizer.param_groups[:] = [group for group, _ in groups]
    kept = {id(parameter) for _, parameters in groups for parameter in parameters}
    for key in [k for k in optimizer.state if isinstance(k, Tensor) and id(k) not in kept]:
        del optimizer.state[key]
