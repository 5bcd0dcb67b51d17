"""Runs as PyTorch is imported, so a rank that never imports Roundel is covered too.

PyTorch calls `install` through an entry point, from its release 2.5 on and unless autoloading is
turned off. ROUNDEL_SERVE_TORCH_DISTRIBUTED must work without that, so when it is set,
roundel_torch_hook.pth also calls `install_on_import`.
"""

import functools
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_SERVE_VARIABLE = "ROUNDEL_SERVE_TORCH_DISTRIBUTED"


def install() -> None:
    """This runs in every program that imports PyTorch, so outside a job it loads nothing."""
    if "ROUNDEL_LAUNCHER" in os.environ:
        from roundel import _loopback_store

        _loopback_store.install()
    # A PyTorch that was built without torch.distributed lacks this module.
    if _is_serving() and (c10d := sys.modules.get("torch.distributed.distributed_c10d")):
        _serve_groups(c10d)


def _is_serving() -> bool:
    """A bad value counts, so that it is reported when the program makes a group."""
    return os.environ.get(_SERVE_VARIABLE, "").strip() not in ("", "0")


def install_on_import() -> None:
    if _is_serving():
        sys.meta_path.insert(0, _ImportHook())


class _ImportHook:
    """Calls `install` once torch.distributed has been imported."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == "torch.distributed" else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                install()

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


@functools.cache
def _serve_groups(c10d: ModuleType) -> None:
    """Wrap the one function through which PyTorch makes every group.

    Registering Roundel under the name "gloo" would not do, since older releases build Gloo's and
    NCCL's groups without looking at what is registered.
    """
    if (create := vars(c10d).get("_new_process_group_helper")) is None:
        raise RuntimeError(
            f"{_SERVE_VARIABLE} does not work with this release of PyTorch; "
            "unset it, and call init_process_group('roundel')"
        )

    @functools.wraps(create)
    def create_or_serve(*args: Any, **kwargs: Any) -> Any:
        from roundel.torch.distributed import _serving  # It needs all of PyTorch.

        return _serving.new_group(create, *args, **kwargs)

    vars(c10d)["_new_process_group_helper"] = create_or_serve
