"""A process is one rank, which its threads and C extensions share, but its children do not."""

import concurrent.futures

import numpy as np
import pytest

from harness import ROUNDEL, assert_succeeded, each_launch, on_ranks, run_command, run_script
from roundel import numpy as rd


@pytest.mark.parametrize("call", ["rd.allreduce(x)", "rd.synchronize(rd.allreduce_async(x))"])
def test_unnamed_operations_that_race_end_the_job(call):
    source = f"""
    import concurrent.futures, numpy as np, roundel.numpy as rd
    rd.init()
    def work(x):
        while True:
            {call}
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(work, [np.ones(4), np.zeros(4)]))
    """
    result = run_script(2, source, "--no-mpi", timeout=60)
    assert result.returncode == 1
    for rank in 0, 1:
        lines = [line for line in result.stderr.splitlines() if line.startswith(f"[{rank}]")]
        assert "give each a name" in lines[-1], result.stderr


@on_ranks(2, transports=("shm",))
def test_threads_may_take_turns_with_unnamed_operations():
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        for step in range(50):
            mine = rd.allreduce_async(np.full(2, step), op=rd.Sum)
            theirs = pool.submit(rd.allreduce, np.full(2, -step), op=rd.Sum)
            assert rd.synchronize(mine)[0] == 2 * step
            assert theirs.result()[0] == -2 * step


@each_launch
def test_a_spawned_child_is_told_why_it_cannot_init(launch):
    source = """
    import subprocess, sys, roundel.numpy as rd
    rd.init()
    child = [sys.executable, "-c", "import roundel.numpy as rd; rd.init()"]
    result = subprocess.run(child, capture_output=True, text=True, timeout=60)
    assert "only the rank itself can call init" in result.stderr, result.stderr
    rd.barrier()
    """
    assert_succeeded(run_script(2, source, *launch))


def test_a_rank_may_launch_a_job_of_its_own():
    source = f"""
    import subprocess, sys, roundel.numpy as rd
    rd.init()
    if rd.rank() == 0:
        program = [sys.executable, "-c", "import roundel.numpy as rd; rd.init(); rd.barrier()"]
        subprocess.run({ROUNDEL} + ["run", "-np", "2", "--no-mpi", *program], check=True)
    rd.barrier()
    """
    assert_succeeded(run_script(2, source, "--no-mpi"))


@pytest.mark.parametrize(
    "starts", ["rd.init(); c.roundel_init(None)", "c.roundel_init(None); rd.init()"]
)
def test_python_and_a_c_extension_share_one_job(starts):
    source = f"""
    import ctypes, pathlib, numpy as np, roundel.numpy as rd
    from roundel import _core
    c = ctypes.CDLL(pathlib.Path(_core.__file__).parent / "lib/libroundel.so")
    {starts}
    stop = ctypes.c_int()
    if rd.rank() == 0:
        assert c.roundel_should_stop(None, ctypes.byref(stop)) == 0
    else:
        assert not rd.should_stop()
    assert rd.synchronize(rd.allreduce_async(np.ones(1), op=rd.Sum)) == 2
    """
    assert_succeeded(run_script(2, source, "--no-mpi", timeout=60))


def test_the_summary_gives_the_cause_when_init_fails():
    program = ["env", "ROUNDEL_CHUNK_BYTES=lots", *ROUNDEL[:1], "-c"]
    source = "import roundel.numpy as rd; rd.init()"
    result = run_command([*ROUNDEL, "run", "-np", 2, "--no-mpi", *program, source])
    summary = [line for line in result.stderr.splitlines() if line.startswith("roundel: ")]
    assert any("ROUNDEL_CHUNK_BYTES is 'lots'" in line for line in summary), result.stderr
