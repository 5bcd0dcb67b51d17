"""Training that goes on when ranks come and go."""

from roundel.elastic import (
    HostsUpdatedInterrupt,
    ObjectState,
    State,
    _loop,
    _state,
    generation,
    run,
)
from roundel.torch import _hooks, _join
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
_loop.renumber_parameters.append(_join.renumber_parameters)
_state.find_bad_step.append(_hooks.find_bad_step)
