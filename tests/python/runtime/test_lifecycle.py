"""Starting, stopping and forking, and the resources that the runtime uses."""

import gc
import os
import re
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

import roundel.numpy as rd
from harness import (
    ROUNDEL,
    assert_succeeded,
    each_launch,
    on_ranks,
    run_command,
    run_script,
)

INIT = [sys.executable, "-c", "import roundel.numpy as rd; rd.init()"]


def test_without_a_launcher_the_job_has_one_rank():
    source = """import roundel.numpy as rd, sys
rd.init(); rd.init()
print(rd.rank(), rd.size(), rd.allreduce([1.0]), rd.mpi_enabled(), "torch" in sys.modules)"""
    result = run_command([sys.executable, "-c", source])
    assert (result.stdout, result.stderr) == ("0 1 [1.] False False\n", "")


@pytest.mark.parametrize("variable", ["WORLD_SIZE", "ROUNDEL_SIZE", "PMI_SIZE"])
def test_ranks_of_a_larger_job_never_run_alone(variable):
    # This needs ssh, without which Open MPI aborts a process that initializes it on its own.
    result = run_command(INIT, env={variable: "2"})
    assert result.returncode == 1
    assert "ValueError" in result.stderr
    assert variable in result.stderr or "mpi" in result.stderr.lower()


def test_a_rank_that_never_starts():
    source = """
    import os, roundel.numpy as rd
    del os.environ["ROUNDEL_LAUNCHER"]  # The launcher would report the other rank's exit.
    if os.environ["ROUNDEL_RANK"] == "0":
        rd.init()
    """
    result = run_script(2, source, "--no-mpi", "--start-timeout", "0.2")
    assert result.returncode == 1
    assert "ROUNDEL_START_TIMEOUT" in result.stderr


@on_ranks(1, 4)
def test_ranks_and_sizes():
    assert (rd.local_rank(), rd.local_size()) == (rd.rank(), rd.size())
    assert (rd.cross_rank(), rd.cross_size(), rd.is_homogeneous()) == (0, 1, True)
    assert rd.allgather(rd.rank()).tolist() == list(range(rd.size()))


@on_ranks(2)
def test_restarts_leak_nothing():
    process = psutil.Process()

    def usage_after(restarts):
        for _ in range(restarts):
            rd.init()
            pair = rd.add_process_set([0])
            rd.allreduce_(np.ones(300_000), name="large")
            rd.allgather_async(np.ones(10_000), process_set=rd.global_process_set)
            rd.barrier()
            rd.shutdown()
            assert pair.process_set_id is None
        gc.collect()
        segments = Path("/proc/self/maps").read_text().count("memfd:")
        return process.num_threads(), process.num_fds(), segments, process.memory_info().rss

    before, after = usage_after(10), usage_after(50)
    # A thread that has been joined can still be listed for a moment.
    assert after[0] <= before[0] + 2
    assert after[1] <= before[1]
    assert after[2] <= before[2]
    assert after[3] - before[3] < 16 << 20


@each_launch
def test_a_forked_child_leaves_the_parent_alone(launch):
    source = """
    import os, sys, numpy as np, roundel.numpy as rd
    rd.init()
    rank = rd.rank()
    handle = rd.allreduce_async(np.ones(3), name="across") if rank == 0 else None
    for shuts_down in (False, True):
        if (child := os.fork()) == 0:
            assert rd.rank() == rank
            try:
                rd.barrier()
            except rd.RoundelInternalError as error:
                print(error)
            if shuts_down:
                rd.shutdown()
            sys.exit(0)  # With the exit handlers.
        assert os.waitpid(child, 0)[1] == 0
    assert rd.synchronize(handle or rd.allreduce_async(np.ones(3), name="across")).sum() == 3
    """
    result = run_script(2, source, *launch)
    assert_succeeded(result)
    assert result.stdout.count("fork") == 4


@each_launch
def test_exit_with_operations_in_flight(launch):
    source = """
    import threading, contextlib, numpy as np, roundel.numpy as rd
    def wait():
        with contextlib.suppress(rd.RoundelInternalError, ValueError):
            rd.allreduce(1.0, name=f"thread of {rank}")
    rd.init()
    rank = rd.rank()
    threading.Thread(target=wait, daemon=True).start()
    rd.barrier()
    rd.allreduce_async(np.ones(3), name=f"only {rank}")
    rd.allreduce_async(np.ones(1 << 20))
    """
    assert_succeeded(run_script(2, source, *launch))


@each_launch
def test_a_small_dev_shm(launch):
    mounted = 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"'
    sandbox = ["unshare", "--map-root-user", "--mount", "sh", "-c", mounted, "sh"]
    if os.geteuid() != 0 and run_command([*sandbox, "true"]).returncode != 0:
        pytest.skip("mounting a tmpfs needs root or user namespaces")
    source = """import numpy as np, roundel.numpy as rd
rd.init()
assert (rd.allreduce_(np.ones(80 << 20, "int8"), op=rd.Sum) == 4).all()"""
    command = [*sandbox, *ROUNDEL, "run", "-np", 4, *launch, sys.executable, "-c", source]
    assert_succeeded(run_command(command))


@pytest.mark.slow
@pytest.mark.skipif(psutil.virtual_memory().available < 3 << 30, reason="needs 3 GiB of memory")
@each_launch
def test_memory_does_not_grow_with_the_tensor(launch):
    source = """
    import numpy as np, roundel.numpy as rd
    peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) / 1024
    tensor = np.ones(1 << 28, "float32")
    before = peak()
    rd.init()
    rd.allreduce_(tensor, op=rd.Sum)
    rd.synchronize(rd.broadcast_async_(tensor, 0))
    assert tensor[0] == tensor[-1] == 2
    print(peak() - before, "MiB")
    """
    result = run_script(2, source, *launch)
    assert_succeeded(result)
    print(result.stdout)
    assert max(map(float, re.findall(r":(\S+) MiB", result.stdout))) < 64


def test_outputs_between_new_names_do_not_fragment_the_heap():
    source = """
        import random, numpy as np, psutil, roundel.numpy as rd
        rd.init()
        inputs = [np.ones(size, np.float32) for size in (3, 30, 3000, 15000)]
        dice, process = random.Random(0), psutil.Process()
        before = process.memory_info().rss
        for step in range(6000):
            rd.allreduce(dice.choice(inputs), name=f"loss.{step}")
            rd.allgather(dice.choice(inputs))
        growth = process.memory_info().rss - before
        assert growth < 20 << 20, growth
    """
    assert_succeeded(run_script(1, source, "--no-mpi"))
