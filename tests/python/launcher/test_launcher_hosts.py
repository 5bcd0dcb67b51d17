"""`roundel run` on several hosts, through real sshds and a real mpirun."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

from harness import (
    ROUNDEL,
    assert_succeeded,
    kill_tree,
    needs_mpi,
    needs_mpich,
    path_with_mpich,
    run_command,
)
from roundel_launcher.agent.cgroups import usable_cores
from roundel_launcher.common.environment import THREAD_VARIABLES
from testbed import needs_hosts, persistent_hosts, run_on_hosts, run_script_on_hosts

pytestmark = needs_hosts

SUM_OF_RANKS = """
import os, socket, numpy as np, roundel.numpy as rd
rd.init()
total = rd.allreduce(np.array(rd.rank()), op=rd.Sum)
print(socket.gethostname(), total, rd.mpi_enabled(), os.environ["NCCL_SOCKET_IFNAME"])
"""
# Each rank has a child, which ignores Ctrl-C.
WAITING = "trap 'echo interrupted; exit 0' INT; sleep 100 & echo up; wait"


@pytest.fixture(scope="module")
def hosts():
    """With a docker0, a NIC that leads nowhere, and unlike names for the one that works."""
    with persistent_hosts(3, "-dxu") as standing:
        yield standing


@pytest.fixture(
    params=[
        pytest.param("open-mpi", marks=needs_mpi),
        pytest.param("mpich", marks=needs_mpich),
        "no-mpi",
    ]
)
def launcher(request, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("OMPI_MCA_odls_base_sigkill_timeout", "0")  # It only makes tests slow.
    if request.param == "mpich":
        monkeypatch.setenv("PATH", path_with_mpich(tmp_path_factory.mktemp("mpich")))
    return [*ROUNDEL, "run", *(["--no-mpi"] if request.param == "no-mpi" else [])]


def lines_of(text):
    """What each rank printed, if each printed one line."""
    return [line.split(":", 1)[1] for line in sorted(text.splitlines())]


@contextlib.contextmanager
def waiting_job(hosts, launcher, **options):
    """Give nsenter, and the launcher in it, once a rank is up on each of two hosts."""
    command = hosts.on_node1([*launcher, "-np", 2, "-H", "node2,node1", "sh", "-c", WAITING])
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes, **options) as job:
        watchdog = threading.Timer(90, kill_tree, [job])
        watchdog.start()
        try:
            assert lines_of(job.stdout.readline() + job.stdout.readline()) == ["up", "up"]
            yield job, psutil.Process(job.pid).children()[0]
        finally:
            watchdog.cancel()
            kill_tree(job)


def assert_nothing_is_left(hosts):
    deadline = time.monotonic() + 30
    while left := hosts.processes():
        assert time.monotonic() < deadline, f"{left} are left behind"
        time.sleep(0.05)


def test_ranks_fill_the_hosts_and_meet(hosts, launcher, tmp_path):
    (tmp_path / "hosts").write_text("node2 slots=1\nroot@10.77.0.1:1\nnode3:4\nnode2\nunused\n")
    places = ["-np", 4, "--hostfile", tmp_path / "hosts", "--ports", "21000-21009"]
    result = run_command(hosts.on_node1([*launcher, *places, sys.executable, "-c", SUM_OF_RANKS]))
    assert_succeeded(result)
    mpi = "--no-mpi" not in launcher
    assert lines_of(result.stdout) == [f"node{k} 6 {mpi} =net{k}" for k in (2, 2, 1, 3)]
    assert result.stderr == ""
    assert_nothing_is_left(hosts)


def test_what_a_remote_rank_gets_and_gives(hosts, launcher, tmp_path, monkeypatch):
    for name in THREAD_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    words = ["a b", ":", "", "'", '"q"', "$HOME", "*", "a\nb", "\\", "é", "--", "-host", "-np", "7"]
    source = """if True:
        import json, os, sys
        seen = [os.getenv(name) for name in ("ODD", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")]
        print(json.dumps([sys.argv[1:], os.getcwd(), len(sys.stdin.read()), *seen]))
        for piece in ["x" * 50_000] * 4 + ["\\nlast"]:
            sys.stderr.write(piece)
    """
    (folder := tmp_path / "it's here").mkdir()
    (folder / "secrets.py").write_text("raise SystemExit('a module of the user')")
    (tmp_path / "input").write_text("x" * 300_000)
    flags = ["-np", 3, "-H", "node2:2,node3", "--output-filename", tmp_path / "logs"]
    # Without -I, the launcher's own `python -m` would import the user's module.
    start = [sys.executable, "-I", *launcher[1:], *flags, sys.executable, "-c", source, *words]
    variables = {"ODD": "a'\n$b é", "CUDA_VISIBLE_DEVICES": "5"}
    with (tmp_path / "input").open() as stdin:
        result = run_command(hosts.on_node1(start, folder), env=variables, stdin=stdin)
    assert_succeeded(result)
    for rank, line in enumerate(lines_of(result.stdout)):
        threads = str(usable_cores() if rank == 2 else max(1, usable_cores() // 2))
        expected = [words, str(folder), 0 if rank else 300_000, variables["ODD"], None, threads]
        assert json.loads(line) == expected
        assert (tmp_path / f"logs/rank.{rank}/stdout").read_text() == line + "\n"
        assert (tmp_path / f"logs/rank.{rank}/stderr").read_text() == "x" * 200_000 + "\nlast"
    assert lines_of(result.stderr) == ["last", "x" * 200_000] * 3


def test_ctrl_c_ends_everything_and_ps_shows_no_variable(hosts, launcher):
    marked = os.environ | dict.fromkeys(["TOKEN", "OMPI_MCA_token", "LC_PAPER"], "hush-hush")
    with waiting_job(hosts, launcher, env=marked) as (job, process):
        processes = [*hosts.processes(), *process.children(recursive=True)]
        ranks = [p.environ() for p in processes if p.cmdline() == ["sh", "-c", WAITING]]
        assert [rank["TOKEN"] for rank in ranks] == ["hush-hush"] * 2
        shown = " ".join(word for p in processes for word in p.cmdline())
        assert "hush-hush" not in shown
        assert ranks[0].get("ROUNDEL_SECRET", "hush-hush") not in shown
        process.send_signal(signal.SIGINT)
        assert job.wait() == 130
        assert lines_of(job.stdout.read()) == ["interrupted"] * 2
    assert_nothing_is_left(hosts)


def test_a_killed_launcher_takes_every_rank_along(hosts, launcher):
    with waiting_job(hosts, launcher) as (job, process):
        process.kill()
        job.wait()
        assert_nothing_is_left(hosts)


def test_a_failing_rank_ends_the_other_hosts(hosts, launcher):
    program = ["sh", "-c", '[ "$(hostname)" = node2 ] && kill -USR2 $$; sleep 100']
    result = run_command(hosts.on_node1([*launcher, "-np", 2, "-H", "node1,node2", *program]))
    assert result.returncode == 128 + signal.SIGUSR2, result.stderr
    assert re.match(
        r"roundel: the job failed: rank 1 \(node2, pid \d+\) was killed by signal 12 ",
        result.stderr,
    )
    assert_nothing_is_left(hosts)


def test_a_ranks_end_is_announced_on_other_hosts(hosts, tmp_path):
    source = f"""if True:
        import os, socket, time
        line = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        line.connect("\\0" + os.environ["ROUNDEL_LAUNCHER"])
        if os.environ["ROUNDEL_RANK"] == "0":
            open("{tmp_path}/listening", "w")
            raise SystemExit(print(line.recv(100)))
        while not os.path.exists("{tmp_path}/listening"):
            time.sleep(0.02)
        line.send(b"hello 7 1234\\n")
        os.kill(os.getpid(), 9)
    """
    flags = ["--no-mpi", "-np", 2, "-H", "node1,node2"]
    result = run_command(hosts.on_node1([*ROUNDEL, "run", *flags, sys.executable, "-c", source]))
    assert lines_of(result.stdout) == [repr(b"ended 7 1234\nwas killed by signal 9 (Killed)")]


def test_a_lost_connection_ends_the_job(hosts):
    with waiting_job(hosts, [*ROUNDEL, "run", "--no-mpi"]) as (job, process):
        (ssh,) = (child for child in process.children() if child.name() == "ssh")
        ssh.kill()
        assert job.wait() == 255
        assert job.stderr.read().startswith("roundel: the job failed: node2: the connection was")
    assert_nothing_is_left(hosts)


def test_the_users_choice_of_network_wins(hosts):
    names = ["NCCL_SOCKET_IFNAME", "OMPI_MCA_btl_tcp_if_include", "OMPI_MCA_oob_tcp_if_include"]
    program = ["sh", "-c", "echo " + " ".join(f"${{{name}-unset}}" for name in names)]
    command = [*ROUNDEL, "run", "--no-mpi", "-np", 2, "-H", "node1,node2", *program]
    variables = {"NCCL_SOCKET_IFNAME": "mine", "OMPI_MCA_btl_tcp_if_exclude": "docker0"}
    result = run_command(hosts.on_node1(command), env=variables)
    assert lines_of(result.stdout) == ["mine unset 10.77.0.0/24"] * 2


def test_each_host_with_a_problem_is_named(hosts, tmp_path):
    command = [*ROUNDEL, "run", "--no-mpi", "-np", 5, "--hostfile", tmp_path / "hosts", "./program"]
    (tmp_path / "hosts").write_text("node1\nnode2\nnode3 port=23\nnode9\nnobody@node3")
    (tmp_path / "mount").mkdir()
    only_here = 'mount -t tmpfs none mount && mkdir mount/work && cd mount/work && exec "$@"'
    result = run_command(
        hosts.on_node1(["unshare", "--mount", "sh", "-c", only_here, "sh", *command], tmp_path)
    )
    assert result.returncode == 2
    causes = [
        "node1: cannot run './program'",
        "node2: cannot enter the working directory .*mount/work",
        "node3: ssh failed .*Connection refused",
        "node9: ssh failed .*resolve",
        "nobody@node3: ",
    ]
    for cause, line in zip(causes, result.stderr.splitlines(), strict=True):
        assert re.match(f"roundel: {cause}", line)


@pytest.mark.parametrize(
    ("ssh", "cause"),
    [
        ("echo Welcome; echo roundel-agent 0.0.1; cat >/dev/null", "it has Roundel 0.0.1"),
        ("sed -u 's|^exec [^ ]*|exec /no/python|; /^exec/q' | sh", "/no/python: not found"),
        ("exec sleep 100", "no answer in 1 s"),
    ],
    ids=["version", "python", "silence"],
)
def test_a_host_that_is_set_up_wrongly(hosts, ssh, cause, tmp_path, monkeypatch):
    (tmp_path / "ssh").write_text(f"#!/bin/sh\n{ssh}\n")
    (tmp_path / "ssh").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    flags = ["--no-mpi", "-np", 1, "-H", "node2", "--start-timeout", 1 if "sleep" in ssh else 60]
    result = run_command(hosts.on_node1([*ROUNDEL, "run", *flags, "true"]))
    assert result.returncode == 2
    assert result.stderr.startswith("roundel: node2: ") and cause in result.stderr
    assert_nothing_is_left(hosts)


@pytest.mark.parametrize(
    ("iface", "cause"),
    [
        ("docker*", "docker0 172.17.0.1 (on other hosts too)"),
        ("10.66.0.0/16", "spare0 10.66.0.1, from node2: No route to host"),
    ],
    ids=["docker", "dead-end"],
)
def test_an_interface_that_reaches_nobody_is_named(hosts, iface, cause):
    flags = ["--no-mpi", "-np", 2, "-H", "node1,node2", "--iface", iface]
    result = run_command(hosts.on_node1([*ROUNDEL, "run", *flags, "true"]))
    assert result.returncode == 2
    assert cause in result.stderr


@pytest.mark.parametrize("flags", [pytest.param([], marks=needs_mpi), ["--no-mpi"]], ids=str)
def test_ipv6_alone_and_an_ssh_that_needs_options(flags):
    ssh = ["-p", 2222, "-i", "/run/key"]
    result = run_script_on_hosts([1, 1], SUM_OF_RANKS, *flags, *ssh, network=["-6dk", "-p", 2222])
    assert_succeeded(result)
    assert lines_of(result.stdout) == [f"node{k} 1 {not flags} =eth0" for k in (1, 2)]


def test_ipv6_addresses_as_hosts():
    command = [*ROUNDEL, "run", "--no-mpi", "-np", 3, "-H", "[fd77::2]:2,fd77::1", "hostname"]
    result = run_on_hosts(2, command, network=["-6"])
    assert lines_of(result.stdout) == ["node2", "node2", "node1"], result.stderr
