"""Pickles an optimizer's state apart from its tensors."""

import io
import pickle
from typing import Any

import cloudpickle
import torch
from torch import Tensor
from torch.optim import Optimizer

from roundel.torch._residuals import STATE_KEY


class Outline:
    """An optimizer's state without the contents of its dense tensors, which are sent in place."""

    def __init__(self, optimizer: Optimizer, devices: list[torch.device]) -> None:
        self.tensors: list[Tensor] = []
        self._optimizer, self._devices = optimizer, devices
        self._pickled = b""

    def __getstate__(self) -> dict[str, Any]:
        # Done here, so that state that cannot be pickled is an error on every rank.
        numbers: dict[int, int] = {}

        def describe(item: Any) -> Any:
            if not isinstance(item, Tensor):
                return None
            # A GPU is named by its place among the parameters' GPUs, which differ by rank.
            place = self._devices.index(item.device) if item.device in self._devices else None
            is_plain = type(item) is Tensor and item.layout == torch.strided
            if not is_plain or (place is None and not item.is_cpu):
                return None, place, cloudpickle.dumps(item.detach().cpu())
            if id(item) not in numbers:
                numbers[id(item)] = len(self.tensors)
                self.tensors.append(item)
            strides = torch.empty_like(item, device="meta").stride()
            return numbers[id(item)], place, (tuple(item.shape), strides, item.dtype)

        file = io.BytesIO()
        pickler = type("Pickler", (cloudpickle.Pickler,), {"persistent_id": staticmethod(describe)})
        state = self._optimizer.state_dict()
        pickler(file).dump(state | {STATE_KEY: None} if STATE_KEY in state else state)
        return {"_pickled": file.getvalue()}

    def fill(self, devices: list[torch.device]) -> tuple[Any, list[Tensor]]:
        """The state, and the empty tensors in it."""
        tensors: dict[int, Tensor] = {}

        def make(description: Any) -> Any:
            number, place, details = description
            device = devices[place] if place is not None and place < len(devices) else "cpu"
            if number is None:
                return pickle.loads(details).to(device)
            if number not in tensors:
                shape, strides, dtype = details
                tensors[number] = torch.empty_strided(shape, strides, dtype=dtype, device=device)
            return tensors[number]

        unpickler = type("Unpickler", (pickle.Unpickler,), {"persistent_load": staticmethod(make)})
        state = unpickler(io.BytesIO(self._pickled)).load()
        return state, [tensors[number] for number in sorted(tensors)]
