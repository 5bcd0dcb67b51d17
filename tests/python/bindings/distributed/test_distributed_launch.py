"""The ways to start a program that uses torch.distributed, except torchrun.

PyTorch's TCP store listens on all addresses, so the tests that use one run on test hosts.
"""

import sys

import pytest
import torch

from harness import assert_succeeded, run_command
from testbed import needs_hosts, run_script_on_hosts

HAS_ENTRY_POINTS = hasattr(torch.distributed.Backend, "_ensure_backend_registered")
IMPORTS = f"""
import os, torch, torch.distributed as dist
{"" if HAS_ENTRY_POINTS else "import roundel.torch.distributed"}
"""
ADD_UP = """
def add_up(*arguments, **options):
    dist.init_process_group("roundel", *arguments, **options)
    dist.all_reduce(total := torch.tensor([dist.get_rank() + 1]), group=dist.new_group())
    dist.all_reduce(total, async_op=True).get_future().wait()
    os.write(1, f"rank {dist.get_rank()} has {total.item()}\\n".encode())
"""


def assert_added_up_twice(result):
    assert_succeeded(result)
    assert "Traceback" not in result.stderr
    assert [result.stdout.count(f"rank {rank} has 6") for rank in (0, 1)] == [2, 2]


@pytest.mark.slow
@needs_hosts
def test_roundel_run_across_hosts_and_then_with_only_a_store():
    source = f"""{IMPORTS}{ADD_UP}
add_up()
import roundel.torch as hvd
assert int(os.environ["LOCAL_RANK"]) == hvd.local_rank()
dist.destroy_process_group()
assert not hvd.is_initialized() or torch.__version__ < "2.7"
for name in [name for name in os.environ if name.startswith(("ROUNDEL_", "OMPI_", "PMI_"))]:
    del os.environ[name]
add_up("tcp://node1:29500", rank=int(os.environ["RANK"]), world_size=2)
dist.barrier()
"""
    assert_added_up_twice(run_script_on_hosts([1, 1], source))


def test_spawned_ranks_can_restart_and_detect_a_dead_rank(tmp_path):
    source = f"""{IMPORTS}{ADD_UP}
def main(rank):
    store = dist.FileStore({str(tmp_path / "store")!r})
    add_up(store=store, rank=rank, world_size=2)
    dist.destroy_process_group()
    add_up(store=store, rank=1 - rank, world_size=2)
    if dist.get_rank() == 1:
        dist.recv(torch.ones(1), 0)
        os._exit(0)
    dist.isend(torch.ones(1), 1)
    try:
        dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()
    except RuntimeError as error:
        print(error, flush=True)

torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
"""
    result = run_command([sys.executable, "-c", source])
    assert_added_up_twice(result)
    assert "rank 1" in result.stdout.partition("RoundelInternalError")[2]
