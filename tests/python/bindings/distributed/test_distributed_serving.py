"""Programs that ask for Gloo or NCCL, under ROUNDEL_SERVE_TORCH_DISTRIBUTED."""

import sys

import pytest

from harness import ROUNDEL, assert_succeeded, run_command, run_script
from testbed import needs_hosts, run_on_hosts

FLAG = "--serve-torch-distributed"
VARIABLE = "ROUNDEL_SERVE_TORCH_DISTRIBUTED"
NOTICE = "roundel: Roundel serves torch.distributed"
# Roundel is imported only after the first group has been made.
PRELUDE = """
import os, sys, torch, torch.distributed as dist

def assert_served(group=None):
    import roundel.numpy as rd
    before = rd.stats()["bytes"]
    dist.all_reduce(total := torch.full([1000], dist.get_rank() + 1.0), group=group)
    assert total.tolist() == [3] * 1000
    assert rd.stats()["bytes"] - before == 4000
"""
ONE_GROUP = f"""{PRELUDE}
dist.init_process_group("gloo")
assert_served()
assert_served(dist.new_group())
assert dist.get_backend() == "gloo"
dist.destroy_process_group()
"""


def assert_served(result):
    assert_succeeded(result)
    assert result.stderr.count(NOTICE) == 1, result.stderr
    assert "had no effect" not in result.stderr


def test_every_way_to_ask_for_gloo_or_nccl(tmp_path):
    source = f"""{PRELUDE}
from unittest import mock

def start(name, **options):
    store = f"file://{tmp_path}/{{name}}"
    dist.init_process_group(name, store, rank=int(os.environ["RANK"]), world_size=2, **options)

dist.init_process_group()
assert_served()
assert dist.get_backend() == "undefined"
for name in ("gloo", "cpu:gloo", "cpu:gloo,cuda:nccl", "cpu:gloo,cuda:roundel", "roundel"):
    assert_served(group := dist.new_group(backend=name))
    assert dist.get_backend(group) == name
assert dist.get_backend_config(dist.new_group(backend="gloo")) == "cpu:gloo,cuda:gloo"
alone = dist.new_group([1], backend="gloo")
assert dist.get_rank(alone) == dist.get_rank() - 1
if torch.__version__ >= "2.2":
    from torch.distributed.device_mesh import init_device_mesh
    assert_served(init_device_mesh("cpu", (1, 2)).get_group(1))
dist.destroy_process_group()

has_nccl = dist.is_nccl_available()
start("nccl", pg_options=dist.ProcessGroupNCCL.Options() if has_nccl else object())
assert_served()
assert dist.get_backend() == ("nccl" if has_nccl else "roundel")
with mock.patch.object(dist, "is_nccl_available", lambda: False):
    assert dist.get_backend(dist.new_group(backend="nccl")) == "roundel"
dist.destroy_process_group()

dist.set_debug_level(dist.DebugLevel.DETAIL)
start("gloo")
assert_served()
dist.destroy_process_group()
"""
    assert_served(run_script(2, source, FLAG))


def test_groups_that_roundel_cannot_serve_are_left_to_pytorch(tmp_path):
    """Without autoloading, as before PyTorch 2.5, only the .pth file installs the hook."""
    source = f"""{PRELUDE}
rank = int(os.environ["RANK"])

def start(backend, name, size=2):
    store = f"file://{tmp_path}/{{name}}"
    dist.init_process_group(backend, store, rank=rank % size, world_size=size)

def assert_gloo(group):
    assert isinstance(group._get_backend(torch.device("cpu")), dist.ProcessGroupGloo)
    dist.barrier(group)  # On PyTorch 2.1, destroying Gloo's group right after a tensor can hang.

def child(ready):
    os.environ.update(ready.recv())
    start("gloo", "children")
    assert_gloo(dist.group.WORLD)

# It is forked early and given the rank's variables later, which saves importing PyTorch again.
import multiprocessing
ready, go = multiprocessing.Pipe()
(helper := multiprocessing.get_context("fork").Process(target=child, args=[ready])).start()
start("gloo", "ranks")
assert_served()
go.send(dict(os.environ))
helper.join()
assert helper.exitcode == 0
import roundel.numpy as rd
rd.init()
dist.destroy_process_group()

start("gloo", f"alone{{rank}}", size=1)
assert_gloo(dist.group.WORLD)
dist.destroy_process_group()

dist.Backend.register_backend("other", dist.ProcessGroupGloo, devices=["cpu"])
start("other", "other")
assert_gloo(dist.new_group(backend="gloo"))
assert_gloo(dist.new_group(backend="gloo"))
dist.destroy_process_group()
"""
    result = run_script(2, source, FLAG, "--no-mpi", env={"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"})
    assert_served(result)
    for reason in ("are children", "only Gloo and NCCL", "not serve the default group"):
        assert result.stderr.count(reason) == 1, result.stderr
    assert "its size is 1, and Roundel is already running with 2 ranks" in result.stderr


@needs_hosts
def test_the_variable_under_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--no-python"]
    command = [*torchrun, "--nproc-per-node=2", sys.executable, "-c", ONE_GROUP]
    assert_served(run_on_hosts(1, command, env={VARIABLE: "1"}))


@pytest.mark.slow
@needs_hosts
def test_the_flag_across_hosts():
    command = [*ROUNDEL, "run", "-np", 2, "-H", "node1,node2", FLAG, sys.executable, "-c"]
    assert_served(run_on_hosts(2, [*command, ONE_GROUP]))


@pytest.mark.slow
def test_a_bad_value_is_an_error(tmp_path):
    source = f"""{PRELUDE}
dist.init_process_group("gloo", "file://{tmp_path}/store", rank=0, world_size=1)
"""
    result = run_command([sys.executable, "-c", source], env={VARIABLE: "yes"})
    assert f"ValueError: {VARIABLE} is 'yes', but it must be" in result.stderr


def test_nothing_is_loaded_unless_it_is_asked_for():
    source = """
import sys
assert not [name for name in sys.modules if name.startswith("roundel")]
from roundel_launcher import torch_hook
torch_hook.install()
assert "roundel" not in sys.modules
"""
    assert_succeeded(run_command([sys.executable, "-c", source]))


def test_the_launcher_warns_if_no_rank_used_roundel():
    result = run_script(1, "pass", FLAG, "--no-mpi")
    assert_succeeded(result)
    assert f"warning: {FLAG} had no effect" in result.stderr
