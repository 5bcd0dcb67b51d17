"""Training that continues as ranks come and go."""

from roundel.elastic import (
    HostsUpdatedInterrupt,
    ObjectState,
    State,
    _loop,
    _state,
    generation,
    run,
)
from roundel.torch.elastic import _optimizers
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

_loop.abandon_steps.append(_optimizers.abandon_steps)
_loop.renumber_parameters.append(_optimizers.renumber_parameters)
_state.find_non_finite_step.append(_optimizers.find_non_finite_step)
