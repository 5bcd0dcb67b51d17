"""The residuals of `Compression.int8` in a `state_dict()`. See docs/reference/formats.md."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from roundel.torch._reducer import registry
from roundel.torch._reducer.client import ReducerClient

STATE_KEY = "roundel_residuals"
_VERSION = 1


def _indices(client: ReducerClient, parameters: Sequence[Tensor]) -> dict[int, int]:
    """Map each parameter's position in the optimizer to its index in the reducer."""
    registrations = enumerate(registry.registered.get(id(parameter)) for parameter in parameters)
    return {
        position: each.index for position, each in registrations if each and each.client is client
    }


def save(client: ReducerClient, parameters: Sequence[Tensor]) -> dict[str, Any]:
    client.reducer.refresh()
    saved = {
        position: {"values": residual[0].clone(), "scale": residual[1]}
        for position, index in _indices(client, parameters).items()
        if (residual := client.gradients.residual(index)) is not None
    }
    return {"version": _VERSION, "place": list(client.reducer.layout), "residuals": saved}


def load(client: ReducerClient, parameters: Sequence[Tensor], state: dict[str, Any] | None) -> None:
    """Load the residuals only if this same rank saved them, since they are its rounding errors."""
    client.reducer.refresh()
    client.gradients.clear_residuals()
    if state is None or state["place"] != client.reducer.layout:
        return
    indices = _indices(client, parameters)
    for position, saved in state["residuals"].items():
        if int(position) in indices:
            both_halves = client.zero_residual(parameters[int(position)])
            both_halves[0] = saved["values"]
            client.gradients.set_residual(indices[int(position)], both_halves, saved["scale"])


def check_version(state: Any) -> None:
    version = state.get("version") if isinstance(state, dict) else None
    if state is not None and version != _VERSION:
        raise ValueError(
            f"the state's {STATE_KEY!r} has version {version}, but this Roundel reads version "
            f"{_VERSION}; delete that key to go on without the residuals"
        )
