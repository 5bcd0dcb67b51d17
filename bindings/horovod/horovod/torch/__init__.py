"""The very objects of `roundel.torch`, but for two that keep habits of Horovod's."""

from horovod.torch import compression as compression
from horovod.torch import functions, optimizer
from horovod.torch import mpi_ops as mpi_ops
from horovod.torch import sync_batch_norm as sync_batch_norm
from roundel.torch import *  # noqa: F403

DistributedOptimizer = optimizer.DistributedOptimizer  # type: ignore[assignment]
broadcast_optimizer_state = functions.broadcast_optimizer_state
