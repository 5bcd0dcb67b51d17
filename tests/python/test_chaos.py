"""A short, seeded run of the proof in chaos/."""

import sys

import pytest

from harness import HERE, assert_succeeded
from testbed import needs_hosts, run_on_hosts


@pytest.mark.slow
@needs_hosts
def test_training_outlasts_faults():
    kinds = ["kill_twice", "freeze_host", "partition", "add_or_remove"]
    chaos = [sys.executable, "-m", "chaos", "--faults", 4, "--kinds", *kinds, "--epochs", 2]
    assert_succeeded(run_on_hosts(4, chaos, cwd=HERE, timeout=280))
