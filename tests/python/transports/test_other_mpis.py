"""Jobs that the mpiexec of MPICH or of Intel MPI starts."""

import shutil
import sys
from pathlib import Path

import pytest

from harness import (
    ROOT,
    assert_succeeded,
    needs_mpi,
    needs_mpi4py,
    needs_mpich,
    run_command,
)
from reports import PROGRAM, check_job
from roundel import _core
from testbed import needs_hosts, run_on_hosts

MPICH = shutil.which("mpiexec.mpich")
INTEL = ROOT / "build/impi"
PREFIX = Path(_core.__file__).parent

pytestmark = needs_hosts
needs_intel = pytest.mark.skipif(
    not INTEL.exists(), reason="`./dev test-clusters` fetches Intel MPI"
)


def run_under_mpich(source, **variables):
    return run_on_hosts(1, [MPICH, "-n", 2, sys.executable, "-c", source], env=variables)


@pytest.mark.parametrize(
    ("mpiexec", "library"),
    [
        pytest.param(MPICH, "libmpich.so.12", id="mpich", marks=needs_mpich),
        pytest.param(INTEL / "bin/mpiexec", f"{INTEL}/lib/", id="intel", marks=needs_intel),
    ],
)
@pytest.mark.parametrize(
    ("hosts", "transport"),
    [
        (["node1", "node1"], "mpi"),
        (["node1", "node1", "node2"], "mpi"),
        (["node1", "node1", "node2"], "auto"),
    ],
)
def test_the_launcher_chooses_the_library(mpiexec, library, hosts, transport):
    command = [mpiexec, "-n", len(hosts), "-ppn", 2, "-hosts", "node1,node2", *PROGRAM]
    result = run_on_hosts(2, command, env={"ROUNDEL_TRANSPORT": transport})
    for report in check_job(result, hosts, mpi=True):
        assert report["libraries"]
        assert all(library in path for path in report["libraries"])


@needs_intel
@pytest.mark.parametrize("transport", ["auto", "mpi"])
def test_a_group_whose_tags_intel_mpi_lacks(transport):
    source = """
import torch, torch.distributed as dist, roundel.torch as hvd, roundel.torch.distributed
hvd.init()
dist.init_process_group("roundel", store=dist.HashStore(), rank=hvd.rank(), world_size=2)
group = dist.new_group([0, 1])
for count in 4, 1 << 20:
    tensor = torch.full((count,), hvd.rank() + 1.0)
    dist.all_reduce(tensor, group=group)
    assert hvd.mpi_enabled() and (tensor == 3).all()
"""
    command = [INTEL / "bin/mpiexec", "-n", 2, "-ppn", 1, "-hosts", "node1,node2", sys.executable]
    assert_succeeded(
        run_on_hosts(2, [*command, "-c", source], env={"ROUNDEL_TRANSPORT": transport})
    )


@needs_mpich
@needs_mpi4py
def test_a_communicator_of_mpi4py(tmp_path):
    source = """
import roundel.numpy as rd
assert rd.mpi_built()  # It loads Open MPI, which must not confuse the choice.
from mpi4py import MPI
rd.init(MPI.COMM_WORLD.Split(0, -MPI.COMM_WORLD.rank))
assert rd.mpi_built() and rd.allgather(MPI.COMM_WORLD.rank).tolist() == [1, 0]
"""
    # mpi4py's wheel knows the library by a name that Debian does not give it.
    (library,) = Path("/usr/lib").glob("*/libmpich.so.12")
    (tmp_path / "libmpi.so.12").symlink_to(library)
    variables = {"MPI4PY_MPIABI": "mpich", "LD_LIBRARY_PATH": str(tmp_path)}
    assert_succeeded(run_under_mpich(source, ROUNDEL_TRANSPORT="mpi", **variables))


@needs_mpich
def test_a_communicator_of_a_cpp_program(tmp_path):
    (source := tmp_path / "main.cc").write_text("""
#include <mpi.h>
#include <roundel/runtime.h>
int main() {
  int level = 0, rank = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm reversed;
  MPI_Comm_split(MPI_COMM_WORLD, 0, -rank, &reversed);
  const bool is_reversed = roundel::Runtime({.mpi_comm = &reversed}).rank() == 1 - rank;
  MPI_Finalize();
  return is_reversed ? 0 : 1;
}
""")
    flags = [f"-I{PREFIX}/include", f"-L{PREFIX}/lib", f"-Wl,-rpath,{PREFIX}/lib", "-lroundel"]
    program = tmp_path / "main"
    assert_succeeded(run_command(["mpicxx.mpich", "-std=c++20", source, "-o", program, *flags]))
    assert_succeeded(run_on_hosts(1, [MPICH, "-n", 2, program], env={"ROUNDEL_TRANSPORT": "mpi"}))


@needs_mpi
@needs_mpich
@needs_mpi4py
def test_a_program_whose_mpi_is_not_the_launchers():
    source = "from mpi4py import MPI; import roundel.numpy as rd; rd.init()"
    result = run_under_mpich(source, MPI4PY_LIBMPI="libmpi.so.40")
    assert result.returncode != 0
    assert "MPICH or Intel MPI started a job of 2 ranks, but Open MPI v" in result.stderr


@needs_mpi
@needs_mpich
@pytest.mark.parametrize(
    ("missing", "launcher", "complaint"),
    [
        ("mpich", [MPICH], "MPICH or Intel MPI, but Roundel can only use Open MPI"),
        (
            "mpi",
            ["mpirun", "--allow-run-as-root", "--oversubscribe"],
            "Open MPI's mpirun, but Roundel can only use the MPICH family",
        ),
    ],
)
def test_a_launcher_without_its_module(missing, launcher, complaint):
    # A mount hides the module from the test host alone.
    folder = PREFIX / "lib"
    script = 'cp -r "$1" /run/lib && rm /run/lib/libroundel_$2.so && mount --bind /run/lib "$1" &&'
    script += ' shift 2 && exec "$@"'
    command = ["sh", "-c", script, "sh", folder, missing, *launcher, "-n", 2, *PROGRAM]
    result = run_on_hosts(1, command)
    assert result.returncode != 0
    assert complaint in result.stderr
