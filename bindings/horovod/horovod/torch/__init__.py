"""The very objects of `roundel.torch`, but for three that keep habits of Horovod's."""

from horovod.torch import compression as _compression
from horovod.torch import functions, optimizer
from horovod.torch import mpi_ops as mpi_ops
from horovod.torch import sync_batch_norm as sync_batch_norm
from roundel.torch import *  # noqa: F403

compression = _compression  # The star has brought Roundel's.
Compression = compression.Compression  # type: ignore[misc]
DistributedOptimizer = optimizer.DistributedOptimizer  # type: ignore[assignment]
broadcast_optimizer_state = functions.broadcast_optimizer_state
