"""Where a job listens, and which network its libraries are told to use."""

import importlib.util
import json
import sys

import pytest

from harness import (
    ROUNDEL,
    assert_succeeded,
    needs_mpi,
    needs_mpi4py,
    needs_mpich,
    path_with_mpich,
)
from testbed import needs_hosts, run_on_hosts, run_script_on_hosts

pytestmark = needs_hosts

# A test host runs nothing but the job and its sshd.
SHOW_LISTENERS = """
import json, psutil
sockets = [s.laddr for s in psutil.net_connections("tcp") if s.status == "LISTEN"]
print(json.dumps(sorted({address.ip for address in sockets if address.port != 22})))
"""
WITH_ROUNDEL = f"import roundel.numpy as rd; rd.init(); rd.barrier() {SHOW_LISTENERS}rd.barrier()"
LOOPBACKS = {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def listeners_of(flags, source, **options):
    command = [*ROUNDEL, "run", "-np", 2, *flags, sys.executable, "-c", source]
    assert_succeeded(result := run_on_hosts(2, command, **options))
    lines = [line.partition(":")[2] for line in result.stdout.splitlines()]
    assert len(lines) == 2, result.stdout
    return {ip for line in lines for ip in json.loads(line)}


@pytest.mark.parametrize("host", ["node1", "node2"], ids=["here", "ssh"])
@pytest.mark.parametrize(
    "way",
    [
        pytest.param("open-mpi", marks=needs_mpi),
        pytest.param("mpich", marks=needs_mpich),
        "--no-mpi",
        "--min-np=2",
    ],
)
def test_a_job_on_one_host_listens_on_the_loopback_alone(way, host, tmp_path):
    variables = {"PATH": path_with_mpich(tmp_path)} if way == "mpich" else {}
    flags = ["-H", f"{host}:2", *[way] * way.startswith("-")]
    assert listeners_of(flags, WITH_ROUNDEL, env=variables) <= LOOPBACKS


@needs_mpi
@needs_mpi4py
def test_mpi4py_works_there():
    source = "from mpi4py import MPI; assert MPI.COMM_WORLD.allreduce(1) == 2; " + WITH_ROUNDEL
    assert listeners_of([], source) <= LOOPBACKS


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="PyTorch is not installed")
@pytest.mark.parametrize("backend", ["gloo", "roundel"])
def test_pytorchs_store_and_gloo_stay_on_the_loopback(backend):
    source = f"""
import torch.distributed as dist
dist.init_process_group("{backend}")
dist.barrier() {SHOW_LISTENERS}dist.barrier()
dist.destroy_process_group()
"""
    found = listeners_of(["--no-mpi"], source)
    assert found and found <= LOOPBACKS


def test_iface_limits_where_the_probes_listen():
    # An elastic job's agents go on listening, for hosts that join.
    flags = ["-H", "node1,node2", "--min-np", 2, "--iface", "eth0"]
    source = f"import roundel.numpy as rd; rd.init(); rd.shutdown() {SHOW_LISTENERS}"
    found = listeners_of(flags, source, network=["-dx"])
    assert found - LOOPBACKS and found - LOOPBACKS <= {"10.77.0.1", "10.77.0.2"}


@needs_mpi
def test_the_sites_files_for_open_mpi_and_nccl_hold(tmp_path):
    (tmp_path / "mca.conf").write_text(
        "pml = ob1\nbtl = self,tcp\nbtl_tcp_if_exclude = lo,docker0\n"
    )
    (tmp_path / "nccl.conf").write_text("NCCL_SOCKET_IFNAME=eth\n")
    variables = {
        "OMPI_MCA_mca_base_param_files": str(tmp_path / "mca.conf"),
        "NCCL_CONF_FILE": str(tmp_path / "nccl.conf"),
    }
    source = """
    import os, roundel.numpy as rd
    rd.init()
    print(rd.allreduce(1, op=rd.Sum), [name for name in os.environ if "NCCL_SOCKET" in name])
    """
    flags = ["--transport", "mpi"]
    result = run_script_on_hosts([1, 1], source, *flags, network=["-d"], env=variables, timeout=60)
    assert sorted(result.stdout.splitlines()) == [f"[{r}]<stdout>:2 []" for r in (0, 1)], result


@needs_mpi
@pytest.mark.parametrize("scheduler", ["pbs", "slurm"])
@pytest.mark.parametrize("slots", [[2], [1, 1]], ids=["one-host", "two-hosts"])
def test_a_batch_jobs_allocation_does_not_replace_the_hosts(scheduler, slots, tmp_path):
    (tmp_path / "nodes").write_text("node2\n")
    variables = {
        "pbs": f"PBS_ENVIRONMENT=PBS_BATCH PBS_JOBID=7 PBS_NODEFILE={tmp_path}/nodes",
        "slurm": "SLURM_JOBID=7 SLURM_JOB_ID=7 SLURM_NODELIST=node2 SLURM_TASKS_PER_NODE=1",
    }[scheduler]
    source = "import roundel.numpy as rd; rd.init(); assert rd.mpi_enabled() and rd.size() == 2"
    env = dict(entry.split("=") for entry in variables.split())
    assert_succeeded(run_script_on_hosts(slots, source, env=env))
