"""Training that continues as ranks come and go. `roundel.torch.elastic` adds PyTorch's state."""

from roundel.elastic._loop import generation, run
from roundel.elastic._state import HostsUpdatedInterrupt, ObjectState, State

__all__ = ["HostsUpdatedInterrupt", "ObjectState", "State", "generation", "run"]
