"""Makes DDP's built-in fp16 comm hook work.

It is C++, and insists on a type of future that a Python backend cannot make. So on Roundel's
groups, DDP gets PyTorch's Python version of the same hook instead.
"""

import functools
from typing import Any

from torch._C._distributed_c10d import BuiltinCommHookType
from torch.nn.parallel import DistributedDataParallel

from roundel.torch.distributed._backend import CollectiveBackend


@functools.cache
def replace_built_in_fp16_hook() -> None:
    ddp_type: Any = DistributedDataParallel
    register_built_in = ddp_type._register_builtin_comm_hook

    @functools.wraps(register_built_in)
    def register(ddp: Any, comm_hook_type: Any) -> None:
        backend = ddp.process_group._get_backend(ddp.device)
        is_fp16 = comm_hook_type == BuiltinCommHookType.FP16_COMPRESS
        if is_fp16 and isinstance(getattr(backend, "wrapped_pg", backend), CollectiveBackend):
            from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

            ddp.register_comm_hook(ddp.process_group, fp16_compress_hook)
        else:
            register_built_in(ddp, comm_hook_type)

    ddp_type._register_builtin_comm_hook = register
