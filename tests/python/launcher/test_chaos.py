"""A short, seeded run of the fault injection in chaos/."""

import sys

import pytest

from harness import SUPPORT, assert_succeeded
from testbed import needs_hosts, run_on_hosts


@pytest.mark.slow
@needs_hosts
def test_training_outlasts_faults():
    kinds = ["kill_twice", "freeze_host", "partition", "resize", "cut"]
    chaos = [sys.executable, "-m", "chaos", "--faults", 5, "--kinds", *kinds, "--timeout", 2]
    assert_succeeded(run_on_hosts(3, chaos, cwd=SUPPORT, timeout=280))
