"""Runs a test's body on ranks whose default process group is Roundel's."""

import contextlib
import datetime
import functools
import tempfile

import pytest
import torch
import torch.distributed as dist

import roundel.torch as hvd
import roundel.torch.distributed  # noqa: F401
from harness import on_ranks

GLOO_ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}
# Freeing a Gloo group joins its threads with the GIL held. In PyTorch 2.1, a thread that is just
# dropping its last tensor needs the GIL. So a group is freed only after the next one has been used.
_last_gloo_group = []


def needs_torch(version, feature):
    reason = f"{feature} needs PyTorch {version}"
    return pytest.mark.skipif(torch.__version__ < version, reason=reason)


needs_c10d_backend = needs_torch("2.14", "a Python subclass of c10d's Backend")


@contextlib.contextmanager
def shared_folder():
    with tempfile.TemporaryDirectory() as own:
        yield hvd.broadcast_object(own, name="folder")
        hvd.allgather_object(None, name="folder is free")


@contextlib.contextmanager
def default_group(backend="roundel", seconds=60):
    with shared_folder() as folder:
        limit = datetime.timedelta(seconds=seconds)
        dist.init_process_group(backend, f"file://{folder}/store", limit, hvd.size(), hvd.rank())
        try:
            yield
        finally:
            if backend == "gloo":
                _last_gloo_group[:] = [dist.group.WORLD]
            dist.destroy_process_group()


def in_group(*sizes, transports=("shm",)):
    def decorate(body):
        @functools.wraps(body)
        def within(**arguments):
            with default_group():
                body(**arguments)

        return on_ranks(*sizes, transports=transports, settings=GLOO_ON_LOOPBACK)(within)

    return decorate


def assert_trains_as_on_gloo(train, **tolerances):
    """`train` uses the current default group, and returns the weights."""
    weights = {}
    for backend in ("roundel", "gloo"):
        with default_group(backend):
            torch.manual_seed(hvd.rank())
            weights[backend] = train()
    torch.testing.assert_close(weights["roundel"], weights["gloo"], **tolerances)
