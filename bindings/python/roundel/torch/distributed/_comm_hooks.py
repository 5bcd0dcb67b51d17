"""What the backend must know of DDP's comm hooks."""

import enum
import functools
import sys
import traceback
from typing import Any

import torch
from torch._C._distributed_c10d import BuiltinCommHookType
from torch.nn.parallel import DistributedDataParallel

_DEFAULT_HOOKS = "torch.distributed.algorithms.ddp_comm_hooks.default_hooks"
# A rank that has run out of data calls the comm hook from this method of DDP's.
_JOINED_RANK = "_match_all_reduce_for_bwd_pass"


class Caller(enum.Enum):
    NO_HOOK = enum.auto()
    # DDP's own allreduce or one of PyTorch's default hooks, in backward. They neither wait for the
    # future nor submit from its callbacks.
    DEFAULT_HOOK = enum.auto()
    CUSTOM_HOOK = enum.auto()


def find_caller() -> Caller:
    """Tell which kind of comm hook, if any, is asking for a future."""
    # With its own frame in the list, every caller's variables would live on in a reference cycle.
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    node = torch._C._current_autograd_node()
    if hasattr(node, "variable"):  # Only the node that accumulates a gradient has one.
        modules = (str(frame.f_globals.get("__name__")) for frame in frames)
        # C++ has no frames, so below a default hook comes the call of backward, or the stack's end.
        outer = (m for m in modules if m != _DEFAULT_HOOKS and not m.startswith("roundel."))
        is_default = next(outer, "torch.autograd").startswith("torch.autograd")
        return Caller.DEFAULT_HOOK if is_default else Caller.CUSTOM_HOOK
    # With a static graph, the first step's buckets are sent after the pass's last node.
    is_after_last_node = node is None and torch._C._current_graph_task_id() >= 0
    if is_after_last_node or any(frame.f_code.co_name == _JOINED_RANK for frame in frames):
        return Caller.CUSTOM_HOOK
    return Caller.NO_HOOK


@functools.cache
def replace_built_in_fp16_hook(backend_type: type) -> None:
    """That hook is C++, and insists on a type of future that a Python backend cannot make.

    So on groups with this backend, DDP gets PyTorch's Python version of the same hook.
    """
    ddp_type: Any = DistributedDataParallel
    register_built_in = ddp_type._register_builtin_comm_hook

    @functools.wraps(register_built_in)
    def register(ddp: Any, comm_hook_type: Any) -> None:
        backend = ddp.process_group._get_backend(ddp.device)
        is_fp16 = comm_hook_type == BuiltinCommHookType.FP16_COMPRESS
        if is_fp16 and isinstance(getattr(backend, "wrapped_pg", backend), backend_type):
            from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

            ddp.register_comm_hook(ddp.process_group, fp16_compress_hook)
        else:
            register_built_in(ddp, comm_hook_type)

    ddp_type._register_builtin_comm_hook = register
