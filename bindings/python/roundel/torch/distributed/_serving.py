"""Makes Roundel's groups for a program that asks for Gloo's or NCCL's.

The launcher's `torch_hook` sends every new group here if ROUNDEL_SERVE_TORCH_DISTRIBUTED is set.
Whether a group is served depends only on what its ranks have in common, so they all agree.
"""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from roundel import _core
from roundel._runtime import lifecycle, settings
from roundel.torch.distributed._rendezvous import has_launcher

_SETTING = "ROUNDEL_SERVE_TORCH_DISTRIBUTED"
# The pid of the process that is this rank. Its children inherit the launcher's variables, with
# which they would try to join the job a second time.
_OWNER_VARIABLE = "_ROUNDEL_RANK_PID"
_is_default_group_served = False


def new_group(create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`create` is PyTorch's `_new_process_group_helper`, whose parameters vary by release."""
    global _is_default_group_served
    call = inspect.signature(create).bind(*args, **kwargs)
    given = call.arguments
    asked, is_default = str(given["backend"]), not given["global_ranks_in_group"]
    backends = set(c10d.BackendConfig(asked).get_device_backend_map().values())
    is_first_rank = (given["group_rank"] if is_default else dist.get_rank()) == 0
    if is_default:
        settings.text(_SETTING)  # It raises if the value is bad.
        _is_default_group_served = False

    if backends == {"roundel"}:
        created = create(*args, **kwargs)
    elif obstacle := _obstacle(backends, is_default, given["group_size"]):
        if is_first_rank:
            _say_once(f"a '{asked}' group is left to PyTorch, because {obstacle}")
        return create(*args, **kwargs)
    else:
        created = _serve(create, call, asked)
        if is_first_rank and is_default:
            _say_once(
                "Roundel serves torch.distributed in place of Gloo and NCCL, and ignores their "
                f"options ({_SETTING})"
            )
    if is_default:
        _is_default_group_served = True
        if has_launcher(given["group_size"]):
            os.environ[_OWNER_VARIABLE] = str(os.getpid())
    return created


def _obstacle(backends: set[str], is_default: bool, size: int) -> str:
    """Why Roundel cannot serve the group, or an empty string."""
    if not all(name in ("gloo", "roundel") or name.startswith("nccl") for name in backends):
        return "Roundel replaces only Gloo and NCCL"
    if not is_default:
        return "" if _is_default_group_served else "Roundel does not serve the default group"
    if os.environ.get(_OWNER_VARIABLE, str(os.getpid())) != str(os.getpid()):
        return "its processes are children of a job's ranks"
    if _core.is_initialized() and _core.size() != size:
        lifecycle.shutdown_for_c10d()  # Older releases do not shut a destroyed group down.
        if _core.is_initialized():
            return f"its size is {size}, and Roundel is already running with {_core.size()} ranks"
    return ""


def _serve(create: Callable[..., Any], call: inspect.BoundArguments, asked: str) -> Any:
    # Options only tune Gloo or NCCL. Before release 2.14, Roundel's group cannot take a device,
    # which only makes NCCL connect early.
    dropped = ["backend_options", "pg_options", *["device_id"] * (torch.__version__ < "2.14")]
    call.arguments.update({name: None for name in dropped if name in call.arguments})
    call.arguments["backend"] = "roundel"
    group, store = create(*call.args, **call.kwargs)
    # Libraries branch on `get_backend`, and refuse a name that they do not know. But for "nccl",
    # PyTorch itself calls NCCL when it logs or profiles, so that name needs a build that has it.
    if isinstance(group, dist.ProcessGroup) and (asked != "nccl" or dist.is_nccl_available()):
        world = c10d._world
        world.pg_map[group] = asked, world.pg_map[group][1]
        world.pg_backend_config[group] = str(c10d.BackendConfig(asked))
    return group, store


@functools.cache
def _say_once(text: str) -> None:
    print(f"roundel: {text}", file=sys.stderr, flush=True)
