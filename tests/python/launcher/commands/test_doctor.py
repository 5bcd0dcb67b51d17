"""`roundel doctor` on this host, and its judgement of clusters that no test can set up."""

import itertools
import json
import random
import re
from collections import Counter
from dataclasses import replace

import pytest

from harness import ROUNDEL, needs_mpi, run_command, run_script
from roundel_launcher.agent.facts import Facts
from roundel_launcher.commands.doctor import display, hardware, links, trial
from roundel_launcher.commands.doctor.findings import Severity, named

DOCTOR = [*ROUNDEL, "doctor"]
HUNDRED = [f"node{number:03}" for number in range(1, 101)]


def problems_of(check):
    return [(f.severity, ",".join(f.hosts), f.problem) for f in check.findings]


@needs_mpi
def test_bad_settings_and_a_broken_mpi_are_found_together(tmp_path):
    (kept := tmp_path / "log").write_text("the user's own")
    variables = {"ROUNDEL_PORTS": "many", "ROUNDEL_BIND": "all", "OMPI_MCA_pml": "nonesuch"}
    result = run_command([*DOCTOR, "--json", "--log-file", kept], env=variables)
    report = json.loads(result.stdout)
    assert (result.returncode, report["format"], report["version"]) == (1, "roundel-doctor", 1)
    errors = [f for f in report["findings"] if f["severity"] == "error"]
    assert [f["check"] for f in errors] == ["settings", "settings", "allreduce"]
    assert "ROUNDEL_PORTS" in errors[0]["problem"] and "ROUNDEL_BIND" in errors[1]["problem"]
    assert "works without Open MPI" in errors[2]["problem"] and "--no-mpi" in errors[2]["fix"]
    assert kept.read_text() == "the user's own"


@pytest.mark.parametrize(("flags", "status"), [([], 0), (["--strict"], 1)])
def test_a_warning_fails_only_with_strict(flags, status, tmp_path):
    (tmp_path / "random.py").write_text("raise SystemExit('a file of the user was imported')")
    start = [ROUNDEL[0], "-I", *DOCTOR[1:], "--no-mpi", *flags]
    result = run_command(start, env={"ROUNDEL_FUSION_BYTE": "1M"}, cwd=tmp_path)
    assert result.returncode == status, result.stdout + result.stderr
    assert "fix: did you mean ROUNDEL_FUSION_BYTES?" in result.stdout
    assert re.search("ok +allreduce +right on 2 ranks", result.stdout)


def test_one_wrong_sum_on_one_rank_fails_the_trial():
    source = """
        from roundel_launcher.commands.doctor import trial_rank

        def faulty(data, op, right=trial_rank.allreduce_):
            total = right(data, op=op)
            total[1000:1001] += trial_rank.rd.rank()
            return total

        trial_rank.allreduce_ = faulty
        trial_rank.main([0])
    """
    outcome = trial.Outcome()
    for line in run_script(2, source, "--no-mpi").stdout.splitlines():
        outcome.take(line)
    assert re.match(r"rank 1 \(.*\) got 1 of 1021 sums wrong", outcome.failure)
    assert not outcome.is_checked


@pytest.mark.parametrize("flags", [["--timeout", "nan"], ["-H", "a:b"], ["-np", "3", "-H", "a"]])
def test_a_bad_command_line_gives_2(flags):
    result = run_command([*DOCTOR, *flags])
    assert (result.returncode, result.stdout) == (2, "")
    assert flags[0] in result.stderr


@pytest.mark.parametrize("hosts", [*range(2, 13), 100, 1023])
def test_rounds_are_few_and_fair(hosts):
    schedule = links.rounds(hosts)
    assert len(schedule) <= 9
    for pairs in schedule:
        assert len(set(itertools.chain(*pairs))) == 2 * len(pairs)
    pairs = sorted(itertools.chain(*schedule))
    assert len(set(pairs)) == len(pairs)
    if hosts <= 10:
        assert pairs == list(itertools.combinations(range(hosts), 2))
    partners = Counter(itertools.chain(*pairs))
    assert all(partners[host] >= min(8, hosts - 1) for host in range(hosts))


def test_one_slow_host_and_one_slow_link_among_a_hundred(capsys):
    noise = random.Random(1)
    pairs = list(itertools.chain(*links.rounds(100)))
    healthy = [
        links.Link(x, y, noise.uniform(20e-6, 200e-6), noise.uniform(50e9, 95e9))
        for a, b in pairs
        for x, y in ((a, b), (b, a))
    ]
    display.show_check(links.check_links(healthy, HUNDRED))
    assert re.fullmatch("ok +links +450 of 4,950 links: .*\n", capsys.readouterr().out)

    timed = [k._replace(bits_per_second=9e9) if 41 in k[:2] else k for k in healthy]
    timed = [k._replace(seconds=3e-3) if set(k[:2]) == set(pairs[5]) else k for k in timed]
    host, link = links.check_links(timed, HUNDRED).findings
    assert host.hosts == ("node042",) and "9.0 Gbit/s" in host.problem
    assert {*link.hosts, *re.findall(r"node\d+", link.problem)} == {HUNDRED[k] for k in pairs[5]}
    assert "3.0 ms" in link.problem and "both hosts" in link.fix


def test_many_hosts_have_a_short_name():
    assert named(HUNDRED) == "node[001-100]"
    assert named(["b", "n10.lan", "n9.lan", "n8.lan", "n12.lan"]) == "b, n[8-10].lan, n12.lan"
    assert named(HUNDRED[::2]).endswith("node011 and 44 more")


GOOD = Facts(
    rdma_devices=["mlx5_0"],
    rdma_ports="mlx5_0:1 (InfiniBand, active, 200 Gbit/s, MTU 4096)",
    gpus=8,
    gpus_on_bus=8,
    driver="580.65",
    has_cuda_module=True,
    nccl="2.27.3",
    has_peer_memory=True,
)
OLD_DRIVER = "the NVIDIA driver runs CUDA 12.4 at most; update the driver"
NO_PORT = "no RDMA port can be used. a:1: rejected, since it has no GID; x. b:1: rejected, since y"


@pytest.mark.parametrize(
    ("change", "severity", "problem"),
    [
        ({"gpus": 7}, Severity.WARNING, "number of GPUs is 7, but 8"),
        ({"driver": "570.1"}, Severity.WARNING, "driver is 570.1, but 580.65"),
        ({"cuda_problem": OLD_DRIVER}, Severity.ERROR, "CUDA 12.4 at most$"),
        ({"nccl": "2.21.5"}, Severity.WARNING, "NCCL is 2.21.5, but 2.27.3"),
        ({"nccl": "2.9.9"}, Severity.WARNING, "NCCL 2.9.9 is too old"),
        ({"nccl": ""}, Severity.WARNING, "NCCL is missing"),
        ({"has_peer_memory": False}, Severity.NOTE, "nvidia-peermem"),
        ({"rdma_problem": NO_PORT}, Severity.WARNING, "^RDMA fails: a:1: .* no GID$"),
        ({"memlock_limit": 8 << 20}, Severity.WARNING, "memlock is 8 MiB"),
        ({"rdma_ports": GOOD.rdma_ports.replace("200", "50")}, Severity.WARNING, " 50 Gbit/s"),
        ({"rdma_ports": GOOD.rdma_ports + ", mlx5_1:1 (RoCE, down)"}, Severity.NOTE, "mlx5_1:1"),
    ],
)
def test_made_up_hardware_with_one_odd_host(change, severity, problem):
    facts = dict.fromkeys(HUNDRED, GOOD) | {"node001": replace(GOOD, **change)}
    found = problems_of(hardware.check_gpus(facts)) + problems_of(hardware.check_rdma(facts))
    assert {finding[:2] for finding in found} == {(severity, "node001")}
    assert re.search(problem, found[0][2])
