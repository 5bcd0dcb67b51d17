"""horovodrun's flags, its YAML file and the HOROVOD_ variables."""

import argparse
import os
import re
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import roundel.numpy as rd
from harness import (
    ROOT,
    ROUNDEL,
    assert_succeeded,
    each_launch,
    needs_mpi,
    run_command,
    run_on_ranks,
)
from roundel import _core
from roundel_launcher import cli
from roundel_launcher.agent import mpirun
from roundel_launcher.cli import config_file, elastic_flags, run_flags
from roundel_launcher.cli import horovod_flags as flags
from roundel_launcher.cli.horovod_options import OPTIONS
from roundel_launcher.commands import run
from roundel_launcher.common import environment
from roundel_launcher.common.errors import LaunchError
from roundel_launcher.common.hosts import Host
from roundel_launcher.driver import pool
from roundel_launcher.driver.placement import Placement
from roundel_launcher.driver.spec import ElasticSpec

HOROVODRUN = [sys.executable, "-c", "from roundel_launcher.cli import *; exit(horovodrun())"]
FILE = """\
controller: gloo
params:
  fusion_threshold_mb: 0.5
  cycle_time_ms: 2.5
  cache_capacity: 0
  hierarchical_allreduce: false
timeline:
  filename: t.json
  mark_cycles: true
stall_check:
  enabled: false
  warning_time_seconds: 120
logging:
  level: INFO
  with_timestamp: true
"""
# What Horovod 0.28.1 gave its ranks for this file, but for the controller and a ".0".
FILE_VARIABLES = {
    "HOROVOD_CONTROLLER": "gloo",
    "HOROVOD_FUSION_THRESHOLD": "524288",
    "HOROVOD_CYCLE_TIME": "2.5",
    "HOROVOD_CACHE_CAPACITY": "0",
    "HOROVOD_HIERARCHICAL_ALLREDUCE": "0",
    "HOROVOD_TIMELINE": "t.json",
    "HOROVOD_TIMELINE_MARK_CYCLES": "1",
    "HOROVOD_STALL_CHECK_DISABLE": "1",
    "HOROVOD_STALL_CHECK_TIME_SECONDS": "120",
    "HOROVOD_LOG_LEVEL": "INFO",
    "HOROVOD_LOG_HIDE_TIME": "0",
}


@pytest.fixture
def clean(tmp_path, monkeypatch):
    """An environment without settings, which the test may change at will."""
    monkeypatch.chdir(tmp_path)
    others = {k: v for k, v in os.environ.items() if not k.startswith(("ROUNDEL_", "HOROVOD_"))}
    with mock.patch.dict(os.environ, others, clear=True):
        yield


def pairs(text, prefix=""):
    return {prefix + word.partition("=")[0]: word.partition("=")[2] for word in text.split()}


def changed_settings():
    assert not any(setting.problem for setting in _core.settings())
    return {s.name: s.value for s in _core.settings() if s.value != s.default_value}


def parsed(line):
    run.define(parser := argparse.ArgumentParser())
    return parser.parse_args(run_flags.mark_program(["run", "-np", "2", *line.split(), "true"])[1:])


def settings_after(line):
    options = parsed(line)
    assert options.command == ["--", "true"]
    environment.prepare(flags.variables(options) | run_flags.settings_of(options))
    return changed_settings()


def read(text):
    Path("c.yaml").write_bytes(text.encode())
    return config_file.read("c.yaml")


@pytest.mark.parametrize(
    ("horovod", "roundel"),
    [
        ("FUSION_THRESHOLD=524288.0 CACHE_CAPACITY=0", "FUSION_BYTES=524288 CACHE_CAPACITY=1"),
        ("FUSION_THRESHOLD=8589934592", "FUSION_BYTES=1073741824"),
        ("HIERARCHICAL_ALLREDUCE=1", "GPU_ALLREDUCE=hierarchical_host"),
        ("HIERARCHICAL_ALLREDUCE=1 TORUS_ALLREDUCE=1", "GPU_ALLREDUCE=hierarchical"),
        ("HIERARCHICAL_ALLREDUCE=true TIMELINE=DYNAMIC START_TIMEOUT=0 CYCLE_TIME=5", ""),
        ("TIMELINE=t.json TIMELINE_MARK_CYCLES=2", "TIMELINE=t.json TIMELINE_MARK_CYCLES=1"),
        ("STALL_SHUTDOWN_TIME_SECONDS=59 START_TIMEOUT=30", "STALL_TIMEOUT=59"),
        ("STALL_CHECK_DISABLE=1", "STALL_WARNING=0 STALL_TIMEOUT=0"),
        ("START_TIMEOUT=900", "START_TIMEOUT=900"),
        (
            "STALL_SHUTDOWN_TIME_SECONDS=59 STALL_CHECK_TIME_SECONDS=2",
            "STALL_TIMEOUT=59 STALL_WARNING=2",
        ),
        ("STALL_SHUTDOWN_TIME_SECONDS=99 STALL_CHECK_DISABLE=1", "STALL_WARNING=0 STALL_TIMEOUT=0"),
        ("LOG_LEVEL=DEBUG LOG_HIDE_TIME=1", "LOG_LEVEL=debug LOG_TIME=0"),
        ("GLOO_TIMEOUT_SECONDS=90 GLOO_IFACE=eth1", "PEER_TIMEOUT=90 IFACE=eth1"),
    ],
)
def test_variables_are_converted(horovod, roundel, clean):
    os.environ.update(pairs(horovod, "HOROVOD_"))
    assert changed_settings() == pairs(roundel, "ROUNDEL_")


@pytest.mark.parametrize("value", ["-1", "true", "64M", "nan", "1e999", "9" * 30, "(None,)", " \r"])
def test_no_value_of_horovods_is_refused(value, clean):
    os.environ.update({variable.name: value for variable in _core.horovod_variables()})
    assert [setting.problem for setting in _core.settings() if setting.problem] == []


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("ROUNDEL_FUSON_BYTES", "ROUNDEL_FUSION_BYTES"),
        ("ROUNDLE_LOG_LEVEL", "ROUNDEL_LOG_LEVEL"),
        ("horovod_log_level", "HOROVOD_LOG_LEVEL"),
        ("HOROVOD_FUSION_THRESHOLD_MB", "HOROVOD_FUSION_THRESHOLD"),
        ("ROUNDEL_CYCLE_TIME", "HOROVOD_CYCLE_TIME"),
        ("HOROVOD_TIMELNIE", "HOROVOD_TIMELINE"),
        ("HOROVOD_GPU_OPERATIONS", None),
        ("ROUNDEL_MY_OWN_THING", None),
        ("ROUND_SIZE", None),
    ],
)
def test_misspelt_variables(typed, meant, clean):
    os.environ[typed] = "1"
    expected = [f"{typed} is unknown, and ignored; did you mean {meant}?"] if meant else []
    assert _core.environment_warnings() == expected


def test_a_job_says_each_thing_once_and_takes_rank_0s_value():
    def work():
        handles = [rd.allreduce_async(np.ones(9999), name=name, op=rd.Sum) for name in "abc"]
        assert all((rd.synchronize(handle) == 2).all() for handle in handles)
        rd.shutdown()
        rd.init()

    settings = pairs("LOG_LEVEL=info CYCLE_TIME=5 AUTOTUN=1 LOG_HIDE_TIME=1x", "HOROVOD_")
    settings["HOROVOD_FUSION_THRESHOLD"] = "{rank}000000"
    log = run_on_ranks(2, work, settings=settings)
    for line in (
        "info: HOROVOD_CYCLE_TIME has no effect",
        "warning: HOROVOD_AUTOTUN is unknown, and ignored; did you mean HOROVOD_AUTOTUNE?",
        "warning: HOROVOD_LOG_HIDE_TIME is '1x', which counts as 1",
    ):
        assert log.count(f"<stderr>:roundel rank 0 {line}") == log.count(line) == 1


def test_ranks_of_another_launcher_do_not_each_train_alone(clean):
    os.environ.update(HOROVOD_RANK="1", HOROVOD_SIZE="2")
    with pytest.raises(ValueError, match="a job of several ranks"):
        rd.init()


@pytest.mark.parametrize(
    ("line", "roundel"),
    [
        ("--fusion-threshold-mb 32 --cycle-time-ms 0.1", "FUSION_BYTES=33554432"),
        ("--fusion-thr=0 --start-t 40", "FUSION_BYTES=0 START_TIMEOUT=40"),
        ("--cache-capacity 0 --start-timeout 0", "CACHE_CAPACITY=1"),
        ("--torus-allreduce --no-hierarchical-allreduce", "GPU_ALLREDUCE=hierarchical"),
        ("--timeline-filename t --timeline-mark-cycles", "TIMELINE=t TIMELINE_MARK_CYCLES=1"),
        ("--no-stall-check --log-without-timestamp", "STALL_WARNING=0 STALL_TIMEOUT=0 LOG_TIME=0"),
        ("--stall-check --stall-check-shutdown-time-seconds 90", "STALL_TIMEOUT=90"),
        ("--network-interface a --network-interfaces b,c -p22", "IFACE=a,b,c"),
        ("--autotune --thread-affinity 1 --max-np 4 --blacklist-cooldown-range 1 2", ""),
        ("--mpi-args -v --binding-args=-v --disable-cache --mpi-threads-disable", ""),
    ],
)
def test_flags(line, roundel, clean):
    assert settings_after(line) == pairs(roundel, "ROUNDEL_")


@pytest.mark.parametrize(
    ("line", "fusion_bytes"),
    [
        ("", "2"),
        ("--config-file c.yaml", "524288"),
        ("--fusion-threshold-mb 1 --config-file c.yaml", "1048576"),
        ("--fusion-bytes 3 --fusion-threshold-mb 1 --config-file c.yaml", "3"),
    ],
)
def test_precedence(line, fusion_bytes, clean):
    Path("c.yaml").write_text(FILE)
    os.environ.update(HOROVOD_FUSION_THRESHOLD="1", ROUNDEL_FUSION_BYTES="2")
    assert settings_after(line)["ROUNDEL_FUSION_BYTES"] == fusion_bytes


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--cycle-time-ms -1", "must not be negative"),
        ("--autotune-gaussian-process-noise 2", "from 0 to 1"),
        ("--fusion-treshold-mb 1", "did you mean --fusion-threshold-mb?"),
        ("--autotune-", "it could be --autotune-bayes"),
        ("--gloo --mpi", "cannot go with"),
        ("--host-discovery-script s -H a:2", "cannot go with -H"),
        ("--min-np 2 --mpi", "cannot use --mpi"),
        ("--host-discovery-script s --min-np 3 --max-np 2", "--max-np is 2"),
        ("--host-discovery-script s --blacklist-cooldown-range 9 5", "from 9 to 3600"),
    ],
)
def test_bad_flags(line, cause, clean, capsys):
    with pytest.raises(SystemExit, match="2"):
        sys.exit(cli.horovodrun(["-np", "2", *line.split(), "true"]))
    assert cause in capsys.readouterr().err


def test_horovodruns_start_timeout_is_for_the_hosts_and_not_for_init(clean):
    with mock.patch.object(run.Driver, "run", return_value=0):
        assert cli.horovodrun(["-np", "2", "--gloo", "--start-timeout", "7", "true"]) == 0
    assert pool.start_timeout() == 7
    assert changed_settings().keys() == {"ROUNDEL_JOB"}


def test_elastic_flags(clean):
    os.environ["HOROVOD_ELASTIC_TIMEOUT"] = "45"
    line = "--host-discovery-script s --max-num-proc 8 --slots 4 --blacklist-cooldown-range 10 99"
    expected = ElasticSpec(2, 8, "s", 4, 45, None, (10, 99))
    assert elastic_flags.read(parsed(line)) == expected
    assert elastic_flags.read(parsed("--reset-limit 3")) is None


@pytest.mark.parametrize(
    "text",
    [
        FILE,
        "\ufeff# tuned\r\n\r\n" + FILE.replace("\n", "  # why\r\n") + "autotune:\r\n",
        FILE.replace("params", "Params").replace("_time_", "-time-").replace("gloo", "Gloo"),
        FILE.replace("false", "'False'").replace("true", "yes").replace("120", '"120"'),
    ],
    ids=["clean", "windows", "case", "quoted"],
)
def test_config_files(text, clean, capsys):
    assert read(text) == FILE_VARIABLES
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("params: {cache_capcity: 1}", "params.cache_capacity"),
        ("timelime: {filename: t, mark_cycles: 1}", "timeline"),
        ("cycle_time_ms: 1", "params.cycle_time_ms"),
    ],
)
def test_misspelt_keys(text, meant, clean, capsys):
    assert read(text) == {}
    (warning,) = capsys.readouterr().err.splitlines()
    assert warning.endswith(f"did you mean {meant}?")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("params:\n\tcache_capacity: 1", "c.yaml, line 2: this is not YAML"),
        ("params:\n  cache_capacity:1", "params must hold lines of `key: value`"),
        ("params: {cycle_time_ms: -1}", "params.cycle_time_ms is '-1', but it must not be"),
        ("timeline: {filename: [a]}", "must be a single word"),
        ("controller: nccl", "must be gloo or mpi"),
        ("- " * 999, "is not YAML"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_config_files(text, cause, clean):
    with pytest.raises(LaunchError, match=cause):
        read(text)


def test_rank_variables_on_unequal_hosts(clean):
    placement = Placement({Host("a"): [0], Host("b"): [1, 2]})
    names = ["RANK", "LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE", "HOSTNAME"]
    per_rank = placement.variables(Host("b"), "10.0.0.1", 99, has_mpi=False)
    assert ["".join(own[f"HOROVOD_{name}"] for name in names) for own in per_rank] == [
        "10212b",
        "21201b",
    ]


@each_launch
def test_only_a_launch_without_mpi_sets_horovods_rank(launch):
    echo = ["sh", "-c", "echo ${HOROVOD_RANK-none} ${RANK-none} $NCCL_IB_DISABLE"]
    controller = "--gloo" if launch else "--mpi"
    command = [*HOROVODRUN, "-np", 2, controller, "--tcp", "-prefix-timestamp", *echo]
    result = run_command(command, env={"HOROVOD_RANK": "7"})
    lines = re.findall(r"(?m)^\w{3} \w{3} +\d+ [\d:]{8} \d{4}\[(\d)]<stdout>:(.*)", result.stdout)
    assert sorted(lines) == [(rank, f"{rank if launch else 'none'} none 1") for rank in "01"]


@each_launch
def test_roundel_run_sets_torchruns_variables(launch):
    echo = ["sh", "-c", "echo $RANK $LOCAL_RANK $WORLD_SIZE $MASTER_ADDR $MASTER_PORT"]
    lines = run_command([*ROUNDEL, "run", "-np", 2, *launch, *echo]).stdout.splitlines()
    port = int(lines[0].split()[-1])
    assert sorted(lines) == [f"[{r}]<stdout>:{r} {r} 2 127.0.0.1 {port}" for r in (0, 1)]


@needs_mpi
def test_arguments_reach_mpirun():
    extra = "-x 'WORD=a b' -bind-to none -mca plm_rsh_args '-p 1' --allow-run-as-root"
    command = [*HOROVODRUN, "-np", 1, "--mpi-args", extra, "--verbose", "printenv", "WORD"]
    assert_succeeded(result := run_command(command))
    assert result.stdout == "[0]<stdout>:a b\n"
    assert "through Open MPI" in result.stderr


@needs_mpi
def test_the_users_network_for_mpi_holds(clean):
    mpirun.find(["--mca", "btl_tcp_if_include", "eth7"])
    assert os.environ["OMPI_MCA_btl_tcp_if_include"] == "eth7"  # noqa: SIM112


def test_check_build_and_help(capsys):
    shown = {}
    for flag in ("-cb", "--help", "--help-all"):
        with pytest.raises(SystemExit, match="0"):
            cli.horovodrun([flag])
        shown[flag] = capsys.readouterr().out
    assert "[ ] TensorFlow" in shown["-cb"] and "[X] Gloo" in shown["-cb"]
    assert len(shown["--help"].splitlines()) < 50
    assert "--cycle-time-ms" in shown["--help-all"] and "--fusion-bytes" in shown["--help-all"]


def test_the_page_lists_every_flag_key_and_variable():
    page = ROOT / "docs/reference/horovodrun.md"
    if not page.exists():
        pytest.skip("the tests were copied without the docs")
    names = [variable.name.removeprefix("HOROVOD_") for variable in _core.horovod_variables()]
    names += [name for option in OPTIONS for name in (option.key, option.flag.removeprefix("--"))]
    assert [name for name in names if name not in page.read_text()] == []
