"""Programs that use MPI themselves."""

import pytest

from harness import assert_succeeded, needs_mpi, needs_mpi4py, run_script

pytestmark = needs_mpi
each_transport = pytest.mark.parametrize("transport", ["shm", "mpi"])


@needs_mpi4py
@each_transport
def test_communicators(transport):
    source = """
    from mpi4py import MPI
    import roundel.numpy as rd
    world = MPI.COMM_WORLD
    half = world.Split(world.rank % 2, -world.rank)
    rd.init(half)
    assert (rd.rank(), rd.size()) == (half.rank, half.size)
    handle = rd.allgather_async(world.rank)
    expected = half.allgather(world.rank)
    assert rd.synchronize(handle).tolist() == expected
    rd.shutdown()

    own = rd.ProcessSet(half)
    rd.init(world, process_sets=[own])
    assert rd.allgather(world.rank, process_set=own).tolist() == sorted(expected)
    """
    assert_succeeded(run_script(3, source, "--transport", transport))


@each_transport
def test_a_list_of_ranks(transport):
    source = """
    import os, roundel.numpy as rd
    world_rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
    try:
        rd.init([0, 2])
        print(rd.allgather(world_rank))
    except ValueError as error:
        print(error)
    """
    result = run_script(3, source, "--transport", transport)
    assert_succeeded(result)
    assert result.stdout.count("[0 2]") == 2
    assert "this is rank 1, which is not among" in result.stdout


@needs_mpi4py
def test_a_lower_thread_level():
    source = """
    import os, mpi4py
    mpi4py.rc.thread_level = "single"
    from mpi4py import MPI
    import roundel.numpy as rd
    rd.init()
    assert rd.synchronize(rd.allreduce_async(1, op=rd.Sum)) == MPI.COMM_WORLD.allreduce(1) == 2
    rd.shutdown()
    os.environ["ROUNDEL_TRANSPORT"] = "mpi"
    try:
        rd.init()
    except ValueError as error:
        print(error)
    """
    result = run_script(2, source)
    assert_succeeded(result)
    assert result.stdout.count("needs MPI_THREAD_MULTIPLE") == 2


@needs_mpi4py
@each_transport
def test_the_program_finalizes_mpi_before_roundel_stops(transport):
    source = """
    import roundel.numpy as rd
    from mpi4py import MPI
    rd.init()
    rd.barrier()
    MPI.Finalize()
    """
    assert_succeeded(run_script(2, source, "--transport", transport))
