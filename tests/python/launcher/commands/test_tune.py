"""`roundel tune`, and the file that it writes."""

import os
import random
import re
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import roundel.numpy as rd
from harness import ROUNDEL, assert_succeeded, run_command, run_on_ranks
from roundel import _core
from roundel_launcher.commands.tune.table import Case, Timing, tuning_file
from testbed import needs_hosts, run_on_hosts

QUICK = ["--rounds", "2", "--max-bytes", "2k"]


def restart_with(path, **settings):
    rd.shutdown()
    with mock.patch.dict(os.environ, ROUNDEL_TUNING_FILE=str(path), **settings):
        rd.init()


def rules_in(text):
    return [line.split() for line in text.splitlines()[1:] if line and line[0] != "#"]


def modelled_rules(first, second, seed):
    """The rules for two cost models, timed with 10% noise and one outlier at every size."""
    chance, case = random.Random(seed), Case("cross_broadcast", 8, 4)
    timings = []
    for size in (256 << step for step in range(17)):
        for algorithm, cost in zip(case.algorithms, (first, second), strict=True):
            factors = [chance.uniform(0.9, 1.1) for _ in range(4)] + [chance.uniform(1, 100)]
            timings += [Timing(case, algorithm, size, cost(size) * f, 0) for f in factors]
    return [rule[3:] for rule in rules_in(tuning_file(timings, "a test"))]


@pytest.mark.parametrize("seed", range(5))
def test_noise_does_not_move_the_threshold(seed):
    def tree(size):  # It ties with `chain` at 92,000 bytes, but is slow at 1K throughout.
        return (1000 + 3 * size) * (100 if size == 1024 else 1)

    def chain(size):
        return 185_000 + size

    assert modelled_rules(tree, chain, seed) == [["64K", "tree"], ["any", "chain"]]
    assert modelled_rules(lambda _: 2, lambda _: 1, seed) == [["any", "chain"]]
    assert modelled_rules(lambda _: 1, lambda _: 2, seed) == [["16M", "tree"]]


@pytest.mark.parametrize(("hosts", "large"), [(2, "direct"), (16, "direct"), (17, "halving")])
def test_algorithms_and_sizes_come_from_the_runtimes_table(hosts, large):
    case = Case("cross_allreduce", hosts, hosts)
    assert list(case.algorithms) == ["doubling", large]
    assert [case.sizes(name, 1 << 30)[-1] for name in case.algorithms] == [4 << 20] * 2


@pytest.mark.parametrize(
    ("middle_latency", "rules"),
    [
        (3000, [["1K", "small"], ["16K", "middle"], ["any", "large"]]),
        (10**6, [["1K", "small"], ["any", "large"]]),
    ],
)
def test_any_number_of_algorithms_is_compared(monkeypatch, middle_latency, rules):
    limits = {"small": 1024, "middle": 1 << 40, "large": 1 << 40}
    rows = [SimpleNamespace(collective="allreduce", name=n, max_bytes=limits[n]) for n in limits]
    monkeypatch.setattr(_core, "algorithms", lambda _hosts: rows)
    latencies = {"small": 0, "middle": middle_latency, "large": 25_000}
    case = Case("allreduce", 4, 1)
    timings = [
        Timing(case, name, size, latencies[name] + size * (1 if name == "large" else 2), 0)
        for name in case.algorithms
        for size in case.sizes(name, 1 << 20)
    ]
    text = tuning_file(timings, "a test")
    assert [rule[3:] for rule in rules_in(text)] == rules
    assert re.search(r"(?m)^# +2K +- +[\d.]+ +[\d.]+$", text)


def test_tune_writes_a_file_that_loads(tmp_path):
    table = tmp_path / "my table"
    table.write_text("an older one, and malformed")
    command = [*ROUNDEL, "tune", "-np", 2, "--no-mpi", *QUICK, "-o", table]
    result = run_command(command, env={"ROUNDEL_TUNING_FILE": str(table), "FORCE_COLOR": "1"})
    assert_succeeded(result)
    assert "100%" in result.stderr
    assert f"ROUNDEL_TUNING_FILE='{table}'" in result.stdout
    assert list(tmp_path.iterdir()) == [table]
    assert {tuple(rule[:3]) for rule in rules_in(table.read_text())} == {("allreduce", "2", "1")}
    rows = re.findall(r"(?m)^# +(\w+) +([\d.]+) +([\d.]+)$", table.read_text())
    assert [row[0] for row in rows] == ["256", "512", "1K", "2K"]
    assert all(float(time) > 0 for row in rows for time in row[1:])
    run_on_ranks(2, rd.barrier, settings={"ROUNDEL_TUNING_FILE": str(table)})


def test_the_worker_times_every_algorithm_on_unequal_hosts():
    worker = "roundel_launcher.commands.tune.worker"
    script = f'ROUNDEL_HOST_ID=$((ROUNDEL_RANK > 0)) exec "$0" -m {worker} 1 256'
    result = run_command(
        [*ROUNDEL, "run", "-np", 3, "--no-mpi", "sh", "-c", script, sys.executable]
    )
    assert_succeeded(result)
    timings = [Timing.from_line(line) for line in result.stdout.splitlines()]
    assert [(t.case.ranks, t.case.hosts, t.algorithm) for t in timings] == [
        *((2, 1, name) for name in ("one_shot", "two_shot")),
        *((3, 2, name) for name in ("doubling", "direct", "tree", "chain")),
    ]
    assert all(timing.seconds > 0 and timing.planned == 6 for timing in timings)


@needs_hosts
def test_tune_and_the_report_on_real_hosts(tmp_path):
    table = tmp_path / "table"
    # Rank 0, which reports the timings, is not on the launcher's host.
    command = [*ROUNDEL, "tune", "-np", 2, "-H", "node2:1,node1:1", "--no-mpi", "-o", table]
    command += ["--rounds", 1, "--max-bytes", "1K", "--log-level", "info"]
    result = run_on_hosts(2, command, network=["-d"])
    assert_succeeded(result)
    layouts = {tuple(rule[:3]) for rule in rules_in(table.read_text())}
    assert layouts == {("cross_allreduce", "2", "2"), ("cross_broadcast", "2", "2")}
    assert result.stderr.count("2 ranks on 2 hosts") == 1
    for line in (r"eth0 10\.77\.0\.\d: chosen", "docker0 .*: rejected", "tcp for data between"):
        assert re.search(line, result.stderr)


def test_a_run_that_fails_leaves_the_old_file(tmp_path):
    table = tmp_path / "table"
    table.write_text("good")
    command = [*ROUNDEL, "tune", "-np", 2, "--no-mpi", "--log-file", tmp_path / "no/log"]
    result = run_command([*command, "-o", table])
    assert result.returncode == 1
    assert "was not written" in result.stderr
    assert table.read_text() == "good"
    assert list(tmp_path.iterdir()) == [table]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-np", 1], "at least 2 ranks"),
        (["-np", 2, "--rounds", 0], "from 1 to 100"),
        (["-np", 2, "-o", "no/table"], "cannot write no/table: No such file"),
        (["-np", 2, "-o", "."], "not a regular file"),
    ],
)
def test_bad_flags_are_refused_before_measuring(flags, cause, tmp_path):
    result = run_command([*ROUNDEL, "tune", *flags], cwd=tmp_path)
    assert result.returncode == 2
    assert cause in result.stderr
    assert not list(tmp_path.iterdir())


def test_the_file_decides_the_algorithm(tmp_path):
    # The same rules, in other files and other spellings.
    (tmp_path / "0").write_text("roundel-tuning 1\nallreduce 2 1 1K two_shot\n")
    (tmp_path / "1").write_text("\ufeffRoundel-Tuning 1\r\n# Ours\r\nALLREDUCE\t2 1 1024 two_shot")

    def body():
        restart_with(tmp_path / str(rd.rank()), ROUNDEL_LOG_LEVEL="trace")
        for count in (128, 129):
            assert (rd.allreduce(np.ones(count), op=rd.Sum) == 2).all()

    log = run_on_ranks(2, body)
    assert log.count("1024 bytes of float64 by two_shot") == 2
    assert log.count("1032 bytes of float64 by one_shot") == 2


def test_one_ranks_trouble_with_the_file_is_an_error_on_all(tmp_path):
    (tmp_path / "good").write_text("roundel-tuning 1\nallreduce 2 1 1K two_shot\n")
    (tmp_path / "other").write_text("roundel-tuning 1\nallreduce 2 1 2K two_shot\n")
    (tmp_path / "bad").write_text("roundel-tuning 1\nallreduce 2 1 1K ring\n")

    def body():
        rank = rd.rank()
        for path, cause in [
            (tmp_path / "missing", r"rank 1 .*cannot read .*missing.*No such file"),
            (tmp_path / "bad", r"rank 1 .*bad', line 2: the algorithm is 'ring'"),
            (tmp_path / "other", r"ROUNDEL_TUNING_FILE must be the same on all ranks"),
            ("", r"ROUNDEL_TUNING_FILE must be the same.* empty on rank 1"),
        ]:
            with pytest.raises(ValueError, match=cause):
                restart_with(path if rank == 1 else tmp_path / "good")

    run_on_ranks(3, body)
