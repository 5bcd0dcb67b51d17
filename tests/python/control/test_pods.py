"""Ranks that are started without a launcher, and find the rendezvous through variables."""

import os
import shlex
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

from harness import kill_tree, needs_mpi, run_command, run_script
from reports import PROGRAM, SOURCE, check_job
from testbed import needs_hosts, run_on_hosts

INIT = [sys.executable, "-c", "import roundel.numpy as rd; rd.init()"]
RANK = shlex.join(PROGRAM)
# `pod HOST RANK [VARIABLE=VALUE...]` starts a rank with no ssh, and `finish` waits for them all.
PODS = f"""
pod() {{ nsenter --target "$(</run/$1.pid)" --net --uts --mount env RANK=$2 "${{@:3}}" {RANK} &
  pods+=($!); }}
finish() {{ for pod in "${{pods[@]}}"; do wait $pod || exit; done; }}
"""


def run_pods(hosts, script, variables, **options):
    return run_on_hosts(hosts, ["bash", "-c", PODS + script], env=variables, **options)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def rank_variables(rank, port, **others):
    rendezvous = {"ROUNDEL_RENDEZVOUS": f"tcp://127.0.0.1:{port}", "ROUNDEL_SECRET": "s3cret"}
    return {"ROUNDEL_RANK": str(rank), "ROUNDEL_SIZE": "2"} | rendezvous | others


@needs_hosts
def test_a_name_that_resolves_late_and_a_firewalls_few_ports(tmp_path):
    (secret := tmp_path / "secret").write_bytes(b"\xef\xbb\xbfs3cret\r\n")
    script = f"""
    # Drop traffic between ephemeral ports, like a firewall that opens only the given range.
    for node in node1 node2; do
      ip -n $node rule add sport 32768-65535 dport 32768-65535 blackhole
    done
    pod node1 2 ROUNDEL_SECRET=s3cret
    pod node2 1 ROUNDEL_SECRET_FILE={secret}
    sleep 1
    pod node2 0 ROUNDEL_SECRET_FILE={secret}
    sleep 0.5
    printf '%s job-0\\n' 10.77.0.99 172.17.0.1 10.77.0.2 >>/run/hosts
    finish
    """
    variables = {"WORLD_SIZE": "3", "MASTER_ADDR": "job-0", "ROUNDEL_PORTS": "7000-7002"}
    variables["RESOLV_MULTI"] = "on"
    check_job(run_pods(2, script, variables, network=["-d"]), ["node2", "node2", "node1"])


@needs_hosts
def test_ipv6_and_a_first_pod_that_is_told_localhost():
    script = "pod node1 0 MASTER_ADDR=localhost; pod node2 1 MASTER_ADDR=fd77::1; finish"
    variables = {"WORLD_SIZE": "2", "MASTER_PORT": "23456", "ROUNDEL_SECRET": "s3cret"}
    check_job(run_pods(2, script, variables, network=["-6"]), ["node1", "node2"])


SLURM = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"}


@needs_hosts
def test_a_heterogeneous_slurm_step_whose_first_task_is_not_on_the_first_node(tmp_path):
    script = "pod node2 0 SLURM_PROCID=0; pod node1 1 SLURM_PROCID=1; finish"
    variables = SLURM | {"SLURM_STEP_NODELIST": "node[1-2]", "SLURM_HET_SIZE": "2"}
    check_job(run_pods(2, script, variables | {"HOME": str(tmp_path)}), ["node2", "node1"])
    assert [file.name for file in tmp_path.iterdir()] == [".roundel-secret"]


def test_a_program_started_from_sruns_shell_is_a_job_of_one_rank():
    typed = f"SLURM_TASK_PID=$$ {RANK}; exit\n"
    variables = os.environ | SLURM | {"SLURM_PROCID": "0", "SLURM_PTY_PORT": "1"}
    result = subprocess.run(
        ["bash"], input=typed, env=variables, capture_output=True, text=True, timeout=60
    )
    check_job(result, [socket.gethostname()])


@needs_hosts
def test_one_host_needs_no_secret():
    variables = {"WORLD_SIZE": "2", "MASTER_ADDR": "localhost"}
    check_job(run_pods(1, "pod node1 1; pod node1 0; finish", variables), ["node1", "node1"])


@needs_hosts
def test_the_error_gives_the_outcome_for_each_address():
    rendezvous = {"ROUNDEL_RENDEZVOUS": "tcp://nowhere,node1,10.77.0.99,10.88.0.1:22"}
    result = run_on_hosts(1, INIT, env=rank_variables(1, 0, ROUNDEL_START_TIMEOUT="2") | rendezvous)
    assert result.returncode == 1
    assert "rank 0 could not be reached" in result.stderr
    for outcome in [
        "nowhere: ",
        "10.77.0.1: something else answers",
        "10.77.0.99: ",
        "10.88.0.1: Network",
    ]:
        assert outcome in result.stderr


@pytest.mark.parametrize(
    ("variables", "complaint"),
    [
        ({}, "needs a secret"),
        ({"MASTER_ADDR": ""}, "without MASTER_ADDR they have no way to meet"),
        ({"RANK": "2"}, "RANK is '2', but it must be an integer from 0 to 1"),
        ({"MASTER_PORT": "http"}, "MASTER_PORT is 'http'"),
        ({"ROUNDEL_SECRET_FILE": "/nonexistent"}, "cannot read the secret in /nonexistent"),
        ({"ROUNDEL_SECRET_FILE": "/dev/null"}, "must have 1 to 4096 bytes"),
        ({"ROUNDEL_SECRET_FILE": "/dev/zero"}, "must have 1 to 4096 bytes"),
    ],
)
def test_bad_variables(variables, complaint):
    pod = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "job-0", "ROUNDEL_START_TIMEOUT": "0.1"}
    result = run_command(INIT, env=pod | variables)
    assert result.returncode == 1
    assert complaint in result.stderr


def test_rank_0_listens_only_on_loopback_and_ctrl_c_ends_its_wait():
    port = free_port()
    with subprocess.Popen(
        INIT,
        env=os.environ | rank_variables(0, port),
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            deadline = time.monotonic() + 60
            while not (sockets := psutil.Process(process.pid).net_connections()):
                assert time.monotonic() < deadline
                time.sleep(0.02)
            assert [tuple(found.laddr) for found in sockets] == [("127.0.0.1", port)]
            process.send_signal(signal.SIGINT)
            assert "KeyboardInterrupt" in process.communicate(timeout=30)[1]
        finally:
            kill_tree(process)


def test_more_ranks_than_rank_0_may_open_files():
    variables = rank_variables(0, free_port(), ROUNDEL_SIZE="2000", ROUNDEL_START_TIMEOUT="30")
    result = run_command(["sh", "-c", 'ulimit -n 1024 && exec "$@"', "sh", *INIT], env=variables)
    assert "raise `ulimit -n`" in result.stderr


@needs_mpi
def test_mpirun_takes_precedence_over_inherited_variables():
    inherited = {"TORCHELASTIC_RUN_ID": "a", "WORLD_SIZE": "1", "SLURM_STEP_NUM_TASKS": "3"}
    check_job(run_script(2, SOURCE, env=inherited), [socket.gethostname()] * 2, mpi=True)


def test_a_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as server:
        variables = rank_variables(0, server.getsockname()[1], ROUNDEL_START_TIMEOUT="0.1")
        assert "the port is in use" in run_command(INIT, env=variables).stderr
