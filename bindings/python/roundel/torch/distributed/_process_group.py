"""What a backend needs in order to be its own ProcessGroup, as it must be before PyTorch 2.14."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from roundel.torch._uncompiled import uncompiled
from roundel.torch.distributed._backend import CollectiveBackend
from roundel.torch.distributed._work import Work

# PyTorch's methods have overloads that no typed Python method could match.
_ProcessGroup: Any = dist.ProcessGroup


@uncompiled
class AsProcessGroup(CollectiveBackend):
    _description = "undefined"

    def _call_overload(self, method: str, *args: Any, **kwargs: Any) -> Work:
        """PyTorch turns a short form such as `broadcast(tensor, 0)` into the long form."""
        work: Work = getattr(_ProcessGroup, method)(self, *args, **kwargs)
        return work

    def allreduce(self, *args: Any, **kwargs: Any) -> Work:
        if len(args) == 2 and isinstance(args[1], dist.AllreduceOptions):
            return CollectiveBackend.allreduce(self, *args)
        return self._call_overload("allreduce", *args, **kwargs)

    def broadcast(self, *args: Any, **kwargs: Any) -> Work:
        if len(args) == 2 and not isinstance(args[0], Tensor):
            return CollectiveBackend.broadcast(self, *args)
        return self._call_overload("broadcast", *args, **kwargs)

    def _start_coalescing(self, device: torch.device) -> None:
        self.start_coalescing()

    def _end_coalescing(self, device: torch.device) -> Work:
        return self.end_coalescing()

    @property
    def _device_types(self) -> list[torch.device]:
        """Empty at first, or PyTorch would attach its flight recorder, which needs C++."""
        is_made = self in dist.distributed_c10d._world.pg_map
        return [torch.device("cpu"), torch.device("cuda")] if is_made else []

    def _get_backend(self, device: torch.device) -> "AsProcessGroup":
        return self

    get_backend = _get_backend

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)
