"""Settings as users type them, and what the log shows."""

import os
import sys
from unittest import mock

import numpy as np
import pytest

import roundel.numpy as rd
from answers import all_inputs, assert_equal, reduction
from harness import ROUNDEL, on_ranks, run_command, run_on_ranks


def restart(**settings):
    rd.shutdown()
    with mock.patch.dict(os.environ, {f"ROUNDEL_{k}": v for k, v in settings.items()}):
        rd.init()


@on_ranks(2, transports=["shm"])
def test_spellings_of_one_value_agree():
    for spelling in ["8M", "8m", " 8 MiB ", "8MB", "8192k", "0.0078125G"]:
        restart(FUSION_BYTES=spelling if rd.rank() else "8388608")
    restart(LOG_LEVEL="WARNING", TRANSPORT="Shm", START_TIMEOUT="90.5s", CACHE_CAPACITY="")


@on_ranks(1, transports=["shm"])
def test_bad_values():
    cases = [
        ("FUSION_BYTES", "-1", "0 to 1G"),
        ("FUSION_BYTES", "2G", "0 to 1G"),
        ("FUSION_BYTES", "8X", "0 to 1G"),
        ("CACHE_CAPACITY", "1.5", "an integer from 1"),
        ("START_TIMEOUT", "nan", "seconds from"),
        ("LOG_LEVEL", "loud", "one of trace"),
    ]
    for name, value, accepted in cases:
        with pytest.raises(ValueError, match=f"ROUNDEL_{name} is '{value}'.*{accepted}"):
            restart(**{name: value})
        assert not rd.is_initialized()


@on_ranks(2, transports=["shm"])
def test_ranks_must_share_the_jobs_settings():
    with pytest.raises(ValueError, match="ROUNDEL_ALLREDUCE"):
        restart(ALLREDUCE=["one_shot", "two_shot"][rd.rank()])


@on_ranks(3)
def test_no_setting_changes_the_bits():
    inputs = [all_inputs(size, seed=size) for size in (1, 5, 1000, 3000, 200_000)]
    for settings in [
        {"ALLREDUCE": "one_shot"},
        {"ALLREDUCE": "two_shot"},
        {"FUSION_BYTES": "0"},
        {"CACHE_CAPACITY": "1", "BATCH_DELAY_US": "0"},
    ]:
        restart(**settings)
        for _ in range(3):
            handles = [rd.allreduce_async(arrays[rd.rank()], op=rd.Sum) for arrays in inputs]
            for handle, arrays in zip(handles, inputs, strict=True):
                assert_equal(rd.synchronize(handle), reduction(arrays, rd.Sum))


def test_trace_shows_negotiation_fusion_and_algorithm():
    script = (
        "import numpy as np, roundel.numpy as rd; rd.init();"
        "[rd.synchronize(h) for h in [rd.allreduce_async(np.ones(9999), name=n) for n in 'ab']]"
    )
    command = [*ROUNDEL, "run", "-np", 2, "--no-mpi", "--allreduce", "two_shot"]
    command += ["--batch-delay-us", "1000000"]  # So that the two are sure to meet.
    log = run_command([*command, "--log-level", "trace", sys.executable, "-c", script]).stderr
    for part in (
        "allreduce 'a'",
        "allreduce 'b'",
        "negotiation",
        "fused with 1 more",
        "by two_shot over shm",
    ):
        assert part in log


def test_nothing_is_logged_by_default():
    assert "roundel" not in run_on_ranks(2, lambda: rd.allreduce(np.ones(3))).lower()


def test_info_reports_a_bad_value():
    result = run_command([*ROUNDEL, "info"], env={"ROUNDEL_TRANSPORT": "pigeon"})
    assert result.returncode == 1
    assert "ROUNDEL_TRANSPORT is 'pigeon'" in result.stdout
