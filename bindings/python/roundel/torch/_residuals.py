"""Error feedback for `Compression.int8`: what rounding has kept from each parameter's gradient.

A reduction reads a parameter's *settled* residual and writes a *draft*. Only a step that is taken
makes the draft the settled one, so gradients that are skipped or cleared leave no trace.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from roundel import _core
from roundel._process_sets import ProcessSet, global_process_set
from roundel.torch._backward import current_task

# In an optimizer's `state_dict()`.
STATE_KEY = "roundel_residuals"
_VERSION = 1

# The runtime's `Residual`: what it reads, what it writes, and a factor for the former.
Feedback = tuple[Tensor, Tensor, float]
# Names the gradients of one step: the policy's epoch, and how often a scaler has ended a step.
Turn = tuple[int, int]


@dataclass(slots=True)
class _Residual:
    settled: Tensor
    draft: Tensor
    # The loss scale that `settled` is multiplied by.
    scale: float = 1.0
    # When the draft was written, and for which tensor.
    turn: Turn | None = None
    gradient: Callable[[], Tensor | None] = lambda: None


class Residuals:
    """Those of one optimizer, on this rank."""

    def __init__(self, process_set: ProcessSet) -> None:
        self._process_set = process_set
        self._by_parameter: Any = WeakIdKeyDictionary()
        self._session: object = None
        # Whatever decides which blocks this rank rounds.
        self._place: list[int] = []
        self._has_one_host = False
        self._get_scale: Callable[[], float] = lambda: 1.0
        # The loss scale is read once in a turn, since that waits for a GPU.
        self._scale, self._scale_turn = 1.0, (-1, -1)
        self._scaled_steps = 0
        self._is_unscaled = False

    def follow(self, get_scale: Callable[[], float]) -> None:
        self._get_scale, self._scale_turn = get_scale, (-1, -1)

    def meet(self, scaler: Any) -> None:
        """A scaler is about to unscale the gradients, and then to take the step or to skip it."""
        if self._get_scale != scaler.get_scale:
            self.follow(scaler.get_scale)
            self._scale = scaler.get_scale()
        self._is_unscaled = True

    def feedback(self, parameter: Tensor, gradient: Tensor, epoch: int) -> Feedback | None:
        """For a reduction that is about to start."""
        self._refresh()
        if self._has_one_host or gradient.dtype != torch.float32:
            return None
        is_in_backward = current_task() >= 0
        if self._is_unscaled and is_in_backward:
            self._is_unscaled, self._scaled_steps = False, self._scaled_steps + 1
        residual, turn = self._residual_of(parameter, gradient), (epoch, self._scaled_steps)
        # What is sent again after the backward pass may have been unscaled or clipped since.
        if not is_in_backward and (self._is_unscaled or residual.turn == turn):
            return None
        if self._scale_turn != turn:
            self._scale, self._scale_turn = self._get_scale(), turn
        accumulates = residual.turn == turn and residual.gradient() is not None
        residual.turn, residual.gradient = turn, weakref.ref(gradient)
        if accumulates:
            return residual.draft, residual.draft, 1.0
        return residual.settled, residual.draft, self._scale / residual.scale

    def settle(self, epoch: int) -> None:
        """A step has used the gradients."""
        for parameter, residual in self._by_parameter.items():
            # A scale that has sunk to 0 leaves nothing to convert from.
            is_used = parameter.grad is not None and self._scale > 0
            if residual.turn == (epoch, self._scaled_steps) and is_used:
                residual.settled, residual.draft = residual.draft, residual.settled
                residual.scale = self._scale
            residual.turn = None
        self._is_unscaled = False

    def save(self, parameters: Sequence[Tensor]) -> dict[str, Any]:
        self._refresh()
        saved = {
            index: {"values": residual.settled, "scale": residual.scale}
            for index, residual in enumerate(map(self._by_parameter.get, parameters))
            if residual is not None
        }
        return {"version": _VERSION, "place": list(self._place), "residuals": saved}

    def load(self, parameters: Sequence[Tensor], state: dict[str, Any] | None) -> None:
        """Take what this very rank has saved. Any other rank's errors are not its own to repay."""
        self._refresh()
        self._by_parameter.clear()
        if state is None or state["place"] != self._place:
            return
        for index, saved in state["residuals"].items():
            parameter = parameters[int(index)]
            values = saved["values"].to(parameter.device, torch.bfloat16, copy=True)
            draft = torch.zeros_like(values)
            self._by_parameter[parameter] = _Residual(values, draft, saved["scale"])

    def _residual_of(self, parameter: Tensor, gradient: Tensor) -> _Residual:
        residual: _Residual | None = self._by_parameter.get(parameter)
        count, device = gradient.numel(), gradient.device
        if residual is None or (len(residual.draft), residual.draft.device) != (count, device):
            zeros = torch.zeros(count, dtype=torch.bfloat16, device=device)
            residual = self._by_parameter[parameter] = _Residual(zeros, zeros.clone())
        return residual

    def _refresh(self) -> None:
        """Start afresh after each `init`, which may have dealt the blocks to other ranks."""
        if global_process_set.ranks is self._session or not _core.is_initialized():
            return
        self._session = global_process_set.ranks
        self._by_parameter.clear()
        layout = _core.rank(), _core.local_rank(), _core.local_size(), _core.size()
        self._place = [*layout, _core.cross_size(), len(self._process_set.ranks or ())]
        self._has_one_host = _core.local_size() == _core.size()


def check_version(state: Any) -> None:
    version = state.get("version") if isinstance(state, dict) else None
    if state is not None and version != _VERSION:
        raise ValueError(
            f"the state's {STATE_KEY!r} has version {version}, but this Roundel reads version "
            f"{_VERSION}; delete that key to go on without the residuals"
        )
