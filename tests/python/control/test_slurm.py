"""Jobs that srun and sbatch start, on a real Slurm."""

import sys

import pytest

from harness import ROOT, needs_mpi, needs_mpich
from reports import PROGRAM, check_job
from testbed import needs_hosts, run_on_hosts

SLURM = ROOT / "build/slurm/root"
pytestmark = [
    needs_hosts,
    pytest.mark.skipif(not SLURM.exists(), reason="`./dev test-clusters` fetches Slurm"),
]


def srun(flags, program=PROGRAM, **variables):
    command = [ROOT / "tests/testbed/slurm", SLURM, "srun", *flags.split(), *program]
    return run_on_hosts(2, command, env={k: str(v) for k, v in variables.items()}, timeout=180)


@pytest.mark.parametrize(
    ("flags", "hosts"),
    [
        ("-N1 -n2", ["node1", "node1"]),
        ("-N2 -n3", ["node1", "node1", "node2"]),
        ("-n3 -m arbitrary -w node2,node1,node2", ["node2", "node1", "node2"]),
    ],
)
def test_without_mpi(flags, hosts, tmp_path):
    check_job(srun(flags, HOME=tmp_path), hosts)
    # Only ranks on different nodes need a secret.
    kept = [".roundel-secret"] if "node2" in hosts else []
    assert [file.name for file in tmp_path.glob(".roundel*")] == kept


def test_homes_that_are_not_shared(tmp_path):
    variables = {"HOME": "/dev/shm", "ROUNDEL_START_TIMEOUT": 60}
    # When srun kills a step, it may drop output that it has not relayed yet. Files keep all of it.
    srun(f"-N2 --kill-on-bad-exit --error={tmp_path}/rank%t", **variables)
    advice = "if the hosts do not share a home, give all ranks the same"
    assert advice in (tmp_path / "rank1").read_text()
    check_job(srun("-N2", ROUNDEL_SECRET="s3cret", **variables), ["node1", "node2"])


@pytest.mark.parametrize(
    ("interface", "library"),
    [
        pytest.param("pmix", "libmpi.so.40", marks=needs_mpi),
        pytest.param("pmi2", "libmpich.so.12", marks=needs_mpich),
    ],
)
def test_through_mpi(interface, library):
    result = srun(f"-N2 -n3 --mpi={interface}", ROUNDEL_TRANSPORT="mpi")
    for report in check_job(result, ["node1", "node1", "node2"], mpi=True):
        assert any(library in path for path in report["libraries"])


def test_mpi_by_name_needs_an_interface():
    assert "--mpi=pmix" in srun("-n2", ROUNDEL_TRANSPORT="mpi").stderr


def test_torchrun_inside_srun(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nnodes=2"]
    torchrun += ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=node1:29400"]
    result = srun("-N2", [*torchrun, *PROGRAM], HOME=tmp_path)
    check_job(result, ["node1", "node1", "node2", "node2"])


def sbatch(folder, program):
    """Submit the script that users start from, and return the result with the job's output."""
    submit = ["sbatch", "--wait", "--chdir", folder, ROOT / "deploy/slurm/train.sbatch", *program]
    command = [ROOT / "tests/testbed/slurm", SLURM, *submit]
    result = run_on_hosts(2, command, env={"HOME": str(folder)}, timeout=180)
    (output,) = folder.glob("train-*.out")
    result.stdout += output.read_text()
    return result


def test_the_batch_script(tmp_path):
    check_job(sbatch(tmp_path, PROGRAM), ["node1"] * 4 + ["node2"] * 4)


def test_the_batch_script_lets_the_other_ranks_report_a_failure(tmp_path):
    source = """
import os, time, roundel.numpy as rd
rd.init()
if rd.rank() == 5:
    os._exit(3)
try:
    rd.barrier()
except Exception as error:
    time.sleep(2)
    print("saved after:", error)
"""
    result = sbatch(tmp_path, [sys.executable, "-c", source])
    assert result.returncode == 3, result.stdout
    assert result.stdout.count("saved after:") == 7
    assert "rank 5" in result.stdout
