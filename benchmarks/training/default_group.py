"""Starts torch.distributed within a job of Roundel's, for comparisons with DDP."""

import contextlib
import os
import tempfile
from collections.abc import Iterator

import torch.distributed as dist

import roundel.torch as hvd


@contextlib.contextmanager
def torch_distributed(backend: str) -> Iterator[None]:
    """PyTorch's default group, over the ranks of a job on one host."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        store = f"file://{hvd.broadcast_object(folder)}/store"
        dist.init_process_group(backend, store, world_size=hvd.size(), rank=hvd.rank())
        yield
        dist.destroy_process_group()
        hvd.barrier()
