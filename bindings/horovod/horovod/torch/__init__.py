"""The objects of `roundel.torch`, except for three that keep Horovod's behaviour."""

from horovod.torch import compression as _compression
from horovod.torch import functions, optimizer
from horovod.torch import mpi_ops as mpi_ops
from horovod.torch import sync_batch_norm as sync_batch_norm
from roundel.torch import *  # noqa: F403

compression = _compression  # The star import brought in Roundel's module.
Compression = compression.Compression  # type: ignore[misc]
DistributedOptimizer = optimizer.DistributedOptimizer  # type: ignore[assignment]
broadcast_optimizer_state = functions.broadcast_optimizer_state
