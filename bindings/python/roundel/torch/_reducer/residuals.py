"""The residuals of `Compression.int8` in an optimizer's `state_dict()`. See docs/compression.md."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from roundel.torch._reducer import registry
from roundel.torch._reducer.client import Policy

STATE_KEY = "roundel_residuals"
_VERSION = 1


def _indices(policy: Policy, parameters: Sequence[Tensor]) -> dict[int, int]:
    """From a parameter's place in the optimizer to its index in the reducer."""
    attachments = enumerate(registry.attached.get(id(parameter)) for parameter in parameters)
    return {place: each.index for place, each in attachments if each and each.policy is policy}


def save(policy: Policy, parameters: Sequence[Tensor]) -> dict[str, Any]:
    policy.reducer.refresh()
    saved = {
        place: {"values": residual[0].clone(), "scale": residual[1]}
        for place, index in _indices(policy, parameters).items()
        if (residual := policy.gradients.residual(index)) is not None
    }
    return {"version": _VERSION, "place": list(policy.reducer.layout), "residuals": saved}


def load(policy: Policy, parameters: Sequence[Tensor], state: dict[str, Any] | None) -> None:
    """Take what this very rank has saved. Any other rank's errors are not its own to repay."""
    policy.reducer.refresh()
    policy.gradients.clear_residuals()
    if state is None or state["place"] != policy.reducer.layout:
        return
    indices = _indices(policy, parameters)
    for place, saved in state["residuals"].items():
        if int(place) in indices:
            both_halves = policy.zero_residual(parameters[int(place)])
            both_halves[0] = saved["values"]
            policy.gradients.set_residual(indices[int(place)], both_halves, saved["scale"])


def check_version(state: Any) -> None:
    version = state.get("version") if isinstance(state, dict) else None
    if state is not None and version != _VERSION:
        raise ValueError(
            f"the state's {STATE_KEY!r} has version {version}, but this Roundel reads version "
            f"{_VERSION}; delete that key to go on without the residuals"
        )
