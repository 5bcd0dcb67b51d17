"""Training that goes on when ranks come and go."""

from roundel.elastic import HostsUpdatedInterrupt, ObjectState, State, _loop, generation, run
from roundel.torch import _hooks
from roundel.torch.elastic.sampler import ElasticSampler
from roundel.torch.elastic.state import TorchState

__all__ = [
    "ElasticSampler",
    "HostsUpdatedInterrupt",
    "ObjectState",
    "State",
    "TorchState",
    "generation",
    "run",
]

_loop.abandon_steps.append(_hooks.abandon_steps)
