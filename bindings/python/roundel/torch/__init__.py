"""Roundel for PyTorch: `import roundel.torch as hvd`."""

from roundel import _core, _loopback_store
from roundel._common import *  # noqa: F403
from roundel._core import NonFiniteError as NonFiniteError
from roundel.torch import _loader_workers, _step_counter
from roundel.torch import elastic as elastic
from roundel.torch._batch_norm import SyncBatchNorm as SyncBatchNorm
from roundel.torch._collectives.autograd import allgather as allgather
from roundel.torch._collectives.autograd import allreduce as allreduce
from roundel.torch._collectives.autograd import alltoall as alltoall
from roundel.torch._collectives.autograd import broadcast as broadcast
from roundel.torch._collectives.autograd import grouped_allgather as grouped_allgather
from roundel.torch._collectives.autograd import grouped_allreduce as grouped_allreduce
from roundel.torch._collectives.autograd import grouped_reducescatter as grouped_reducescatter
from roundel.torch._collectives.autograd import reducescatter as reducescatter
from roundel.torch._collectives.sparse import sparse_allreduce_async as sparse_allreduce_async
from roundel.torch._collectives.tensors import collectives as _torch
from roundel.torch._optimizer.factory import DistributedOptimizer as DistributedOptimizer
from roundel.torch._reducer.pending_gradient import PendingGradient as _PendingGradient
from roundel.torch._replicas.broadcast import broadcast_optimizer_state as broadcast_optimizer_state
from roundel.torch._replicas.broadcast import broadcast_parameters as broadcast_parameters
from roundel.torch._replicas.check import check_replicas as check_replicas
from roundel.torch._sharded.gradient import ShardedGradient as _ShardedGradient
from roundel.torch._sharded.optimizer import ShardedOptimizer as ShardedOptimizer
from roundel.torch._sharded.state_dicts import merge_optimizer_shards as merge_optimizer_shards
from roundel.torch._shared_memory import empty_shared as empty_shared
from roundel.torch.compression import Compression as Compression

_step_counter.install()
_core.register_gradient_types(_PendingGradient, _ShardedGradient)
_loader_workers.install()
_loopback_store.install()  # From release 2.5 on, PyTorch has already called it.

HorovodInternalError = _core.RoundelInternalError

allgather_async = _torch.allgather_async
allreduce_async = _torch.allreduce_async
alltoall_async = _torch.alltoall_async
broadcast_async = _torch.broadcast_async
gather = _torch.gather
gather_async = _torch.gather_async
grouped_allgather_async = _torch.grouped_allgather_async
grouped_allreduce_async = _torch.grouped_allreduce_async
grouped_reducescatter_async = _torch.grouped_reducescatter_async
reduce = _torch.reduce
reduce_async = _torch.reduce_async
reducescatter_async = _torch.reducescatter_async
scatter = _torch.scatter
scatter_async = _torch.scatter_async
send = _torch.send
send_async = _torch.send_async
