"""Keeps torch.distributed's store on the loopback in a job that `roundel run` has put on one host.

A TCPStore listens on all addresses and checks no secret, unless it is handed a listening socket.
"""

import functools
import os
import socket
import sys
from typing import Any

_LOOPBACK = "127.0.0.1"


@functools.cache
def install() -> None:
    """PyTorch must be loaded. It calls this while it is, so the module cannot import it itself."""
    module = sys.modules.get("torch.distributed.rendezvous")
    if "ROUNDEL_LAUNCHER" not in os.environ or module is None:
        return
    rendezvous = vars(module)
    if (create_store := rendezvous.get("_create_c10d_store")) is None:
        return  # A private name that has moved must not break `import torch`.

    def create_on_loopback(hostname: str, port: int, rank: int, *args: Any, **kwargs: Any) -> Any:
        is_local_server = rank == 0 and hostname in (_LOOPBACK, "localhost") and _is_one_host()
        # PyTorch's own store shares the server that this process already has on the port.
        server = _serve(port) if is_local_server else None
        store = create_store(hostname, port, rank, *args, **kwargs)
        del server
        return store

    rendezvous["_create_c10d_store"] = create_on_loopback


def _is_one_host() -> bool:
    sizes = [os.environ.get(name) for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE")]
    return sizes[0] is not None and sizes[0] == sizes[1]


def _serve(port: int) -> Any:
    """None if the port is taken: by an earlier store, or by something that PyTorch will name."""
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
