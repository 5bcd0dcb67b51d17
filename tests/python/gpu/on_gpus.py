"""Runs tests on real GPUs. Ranks share GPUs if there are too few."""

import pytest
import torch

import roundel.torch as hvd
from harness import on_ranks

needs_gpu = pytest.mark.skipif(
    not (torch.cuda.device_count() and hvd.cuda_built()),
    reason="there is no GPU, or no CUDA module",
)

# NCCL accepts several ranks on one GPU if it believes that they are on different hosts.
AS_HOSTS = {"NCCL_HOSTID": "host{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


def nccl_settings(**more):
    shared = AS_HOSTS if torch.cuda.device_count() < 4 else {}
    return {"ROUNDEL_GPU_BACKEND": "nccl", "ROUNDEL_STALL_TIMEOUT": "60"} | shared | more


def on_gpus(*sizes, **settings):
    """Like `on_ranks`, with NCCL unless the settings say otherwise."""
    decorate = on_ranks(*sizes, transports=("shm",), settings=nccl_settings(**settings))
    return lambda body: needs_gpu(decorate(body))


def own_gpu():
    torch.cuda.set_device(hvd.local_rank() % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def values(rank, *shape, dtype=torch.float32):
    """Small whole numbers on the CPU, which any rank can reproduce."""
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(0, 4, shape, generator=generator).to(dtype)


def total(*shape, ranks=None):
    return sum(values(rank, *shape) for rank in ranks or range(hvd.size()))


def stall(seconds):
    """Keep the current stream busy for about this long."""
    torch.cuda._sleep(int(seconds * 1.5e9))
