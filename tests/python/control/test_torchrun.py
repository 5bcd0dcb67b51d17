"""Jobs that torchrun starts. They run on test hosts, since its store listens on all addresses."""

import shlex
import sys

import pytest

from reports import SOURCE, check_job
from testbed import needs_hosts, run_on_hosts

pytestmark = needs_hosts
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--no-python"]


def test_one_node_with_a_restart():
    # In the first attempt, rank 1 dies after the rendezvous.
    source = """
import os, roundel.numpy as rd
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    rd.init()
    os._exit(3) if rd.rank() == 1 else rd.barrier()
"""
    flags = ["--standalone", "--nproc-per-node=2", "--max-restarts=1"]
    result = run_on_hosts(1, [*TORCHRUN, *flags, sys.executable, "-c", source + SOURCE])
    check_job(result, ["node1", "node1"])


@pytest.mark.slow
def test_two_nodes_with_no_shared_home_beside_torch_distributed():
    source = f"""
import torch, torch.distributed as dist
dist.init_process_group("gloo")
{SOURCE}
dist.all_reduce(total := torch.ones(1))
assert total.item() == 2
dist.destroy_process_group()

import roundel.torch.distributed
dist.init_process_group("roundel")
dist.all_reduce(total, group=dist.new_group())
assert total.item() == 4
"""
    node = shlex.join([*TORCHRUN, "--nnodes=2"])
    rank = shlex.join([sys.executable, "-c", source])
    script = f"""
    nsenter --target "$(</run/node2.pid)" --net --uts --mount \
      {node} --node-rank=1 --master-addr=node1 {rank} &
    {node} --node-rank=0 --master-addr=node1 {rank} && wait $!
    """
    result = run_on_hosts(2, ["bash", "-c", script], env={"HOME": "/nonexistent"}, timeout=240)
    check_job(result, ["node1", "node2"])
