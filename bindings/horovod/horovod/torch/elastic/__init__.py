"""Training that continues as ranks come and go."""

from horovod.torch.elastic import sampler as sampler
from horovod.torch.elastic import state as state
from roundel.torch.elastic import *  # noqa: F403
