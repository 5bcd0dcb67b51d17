"""Only a job's own ranks can connect to it."""

import hmac
import json
import os
import shlex
import socket
import struct
import subprocess
import sys

import pytest

from harness import assert_succeeded, kill_tree, needs_mpi, run_command
from testbed import needs_hosts, run_on_hosts, run_script_on_hosts

INIT = [sys.executable, "-c", "import roundel.numpy as rd; rd.init()"]
SECRET = "correct horse battery staple"


def test_both_sides_prove_the_secret_without_sending_it():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(60)
        variables = {"ROUNDEL_RANK": "1", "ROUNDEL_SIZE": "2", "ROUNDEL_SECRET": SECRET}
        variables["ROUNDEL_RENDEZVOUS"] = f"tcp://127.0.0.1:{server.getsockname()[1]}"
        rank = subprocess.Popen(INIT, env=os.environ | variables, stderr=subprocess.PIPE, text=True)
        try:
            with server.accept()[0] as peer, peer.makefile("rb") as stream:
                peer.sendall(
                    challenge := b"Roundel 2 rendezvous".ljust(50) + b"\n" + os.urandom(16)
                )
                body, signature = stream.read(32), stream.read(32)
                peer.sendall(os.urandom(32))
                assert stream.read() == b""
            assert "differ in ROUNDEL_SECRET" in rank.communicate(timeout=60)[1]
        finally:
            kill_tree(rank)
    assert struct.unpack("16x4i", body) == (1, 2, 0, 0)
    assert signature == hmac.digest(SECRET.encode(), b"caller" + challenge + body, "sha256")


@needs_mpi
def test_the_secret_is_checked_under_mpirun_too():
    rank = f"ROUNDEL_SECRET=s$OMPI_COMM_WORLD_RANK exec {shlex.join(INIT)}"
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", 2]
    result = run_command([*mpirun, "sh", "-c", rank])
    assert "ranks 0 and 1 differ in ROUNDEL_SECRET" in result.stderr


def test_the_secret_is_checked_under_torch_distributed(tmp_path):
    source = f"""
import os, torch, torch.distributed as dist, roundel.torch.distributed
def main(rank):
    os.environ.update(ROUNDEL_SECRET=f"secret{{rank}}", ROUNDEL_START_TIMEOUT="30")
    dist.init_process_group("roundel", "file://{tmp_path}/store", rank=rank, world_size=2)
torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
"""
    assert "differ in ROUNDEL_SECRET" in run_command([sys.executable, "-c", source]).stderr


@pytest.mark.parametrize("homes", ["aaa", "aab"])
def test_a_store_holds_the_secret_only_if_the_ranks_share_no_home(homes, tmp_path):
    source = f"""
import os, torch, torch.distributed as dist
from roundel._store import StoreRendezvous
def main(rank):
    os.environ["HOME"] = "{tmp_path}/" + {homes!r}[rank]
    os.makedirs(os.environ["HOME"], exist_ok=True)
    secret = StoreRendezvous(dist.FileStore("{tmp_path}/store"), rank, 3, "60").secret()
    os.write(1, f"{{secret}}\\n".encode())
torch.multiprocessing.start_processes(main, nprocs=3, start_method="fork")
"""
    assert_succeeded(result := run_command([sys.executable, "-c", source]))
    (secret,) = set(result.stdout.split())
    stored = (tmp_path / "store").read_text(errors="replace")
    assert (secret in stored) == (homes == "aab")
    (file,) = (tmp_path / "a").iterdir()
    assert file.stat().st_mode & 0o777 == 0o600 and file.read_text() not in stored


LISTENERS = """
import json, os, psutil, roundel.numpy as rd
rd.init()
mine = psutil.Process().net_connections()
os.write(1, json.dumps(sorted(c.laddr.ip for c in mine if c.status == "LISTEN")).encode() + b"\\n")
rd.barrier()
"""


@needs_hosts
def test_iface_limits_where_a_rank_listens():
    flags = ["--no-mpi", "--iface", "10.77.0.0/16"]
    result = run_script_on_hosts([1, 1], LISTENERS, *flags, network=["-d"])
    assert_succeeded(result)
    found = sorted(json.loads(line.partition(":")[2]) for line in result.stdout.splitlines())
    assert found == [["10.77.0.1", "127.0.0.1"], ["10.77.0.2", "127.0.0.1"]]


@needs_hosts
def test_iface_limits_where_the_rendezvous_listens():
    script = f"""
    {shlex.join(INIT)} &
    until ss -Hltn | grep -q 172.17.0.1:7000; do sleep 0.05; done
    ss -Hltn 'sport = 7000' | awk '{{print $4}}' | sort
    """
    variables = {"ROUNDEL_RANK": "0", "ROUNDEL_SIZE": "2", "ROUNDEL_SECRET": SECRET}
    variables |= {"ROUNDEL_IFACE": "10.77.0.0/16", "ROUNDEL_RENDEZVOUS": "tcp://172.17.0.1:7000"}
    result = run_on_hosts(1, ["bash", "-c", script], env=variables, network=["-d"])
    assert result.stdout.split() == ["10.77.0.1:7000", "127.0.0.1:7000", "172.17.0.1:7000"]
