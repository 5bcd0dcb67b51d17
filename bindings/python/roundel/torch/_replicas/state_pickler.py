"""Pickles an optimizer's state separately from its tensors."""

import io
import pickle
from typing import IO, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from roundel._pickling import Pickler
from roundel.torch._reducer.residuals import STATE_KEY


class OptimizerStatePickler:
    """Pickles only the metadata of dense tensors. The caller broadcasts their contents in place."""

    def __init__(self, devices: list[torch.device]) -> None:
        self._devices = devices
        # By their numbers in the pickle.
        self._tensors: dict[int, Tensor] = {}
        self._numbers: dict[int, int] = {}

    def tensors(self) -> list[Tensor]:
        """Return the tensors that `dump` left out, or that `load` left uninitialized."""
        return [self._tensors[number] for number in sorted(self._tensors)]

    def dump(self, optimizer: Optimizer, file: IO[bytes]) -> None:
        pickler = type("Pickler", (Pickler,), {"persistent_id": self._describe})
        state = optimizer.state_dict()
        pickler(file).dump(state | {STATE_KEY: None} if STATE_KEY in state else state)

    def load(self, data: memoryview) -> Any:
        unpickler = type("Unpickler", (pickle.Unpickler,), {"persistent_load": self._make})
        return unpickler(io.BytesIO(data)).load()

    def _describe(self, item: Any) -> Any:
        if not isinstance(item, Tensor):
            return None
        # Ranks use different GPUs, so a GPU is identified by its index among the parameters' GPUs.
        gpu_index = self._devices.index(item.device) if item.device in self._devices else None
        is_plain = type(item) is Tensor and item.layout == torch.strided
        if not is_plain or (gpu_index is None and not item.is_cpu):
            Pickler(whole := io.BytesIO()).dump(item.detach().cpu())
            return None, gpu_index, whole.getvalue()
        number = self._numbers.setdefault(id(item), len(self._numbers))
        self._tensors[number] = item
        strides = torch.empty_like(item, device="meta").stride()
        return number, gpu_index, (tuple(item.shape), strides, item.dtype)

    def _make(self, description: Any) -> Any:
        number, gpu_index, details = description
        is_known = gpu_index is not None and gpu_index < len(self._devices)
        device = self._devices[gpu_index] if is_known else "cpu"
        if number is None:
            return pickle.loads(details).to(device)
        if number not in self._tensors:
            shape, strides, dtype = details
            self._tensors[number] = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        return self._tensors[number]
