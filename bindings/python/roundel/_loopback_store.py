"""Binds torch.distributed's store to the loopback if `roundel run` put the job on one host.

A TCPStore listens on all addresses unless it is given a listening socket, and checks no secret.
"""

import functools
import os
import socket
import sys
from typing import Any

_LOOPBACK = "127.0.0.1"


@functools.cache
def install() -> None:
    """Patch PyTorch's rendezvous, if it is imported.

    PyTorch calls this during its own import, so this module must not import PyTorch.
    """
    module = sys.modules.get("torch.distributed.rendezvous")
    if "ROUNDEL_LAUNCHER" not in os.environ or module is None:
        return
    rendezvous = vars(module)
    if (create_store := rendezvous.get("_create_c10d_store")) is None:
        return  # `import torch` must still work if this private function has moved.

    def create_on_loopback(hostname: str, port: int, rank: int, *args: Any, **kwargs: Any) -> Any:
        is_local_server = rank == 0 and hostname in (_LOOPBACK, "localhost") and _is_one_host()
        # PyTorch's store reuses a server that this process already runs on the port.
        server = _serve(port) if is_local_server else None
        store = create_store(hostname, port, rank, *args, **kwargs)
        del server
        return store

    rendezvous["_create_c10d_store"] = create_on_loopback


def _is_one_host() -> bool:
    sizes = [os.environ.get(name) for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE")]
    return sizes[0] is not None and sizes[0] == sizes[1]


def _serve(port: int) -> Any:
    """Start the store's server, or return None if the port is taken.

    Then either an earlier store serves it, or PyTorch reports the error.
    """
    try:
        listener = socket.create_server((_LOOPBACK, port), backlog=socket.SOMAXCONN)
    except OSError:
        return None
    return sys.modules["torch.distributed"].TCPStore(
        _LOOPBACK,
        port,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )
