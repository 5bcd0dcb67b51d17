"""PyTorch's own tests of a backend, from its wheel."""

import json
import sys

import pytest

from backends import needs_c10d_backend
from harness import SUPPORT, assert_succeeded, run_command

# Of the 91 that Gloo passes on CPUs in PyTorch 2.16. Fewer would mean that the driver skips some.
LEAST_PASSED = 88


@needs_c10d_backend
@pytest.mark.timeout(600)
def test_roundel_passes_what_gloo_passes():
    command = [sys.executable, "-m", "c10d_suite", "roundel"]
    result = run_command(command, timeout=550, cwd=SUPPORT)
    assert_succeeded(result)
    reports = map(json.loads, result.stdout.splitlines())
    outcomes = {report["test"]: report["outcome"] for report in reports}
    failures = {name: text for name, text in outcomes.items() if text not in ("passed", "skipped")}
    assert not failures, "\n\n".join(f"{name}: {text}" for name, text in failures.items())
    assert list(outcomes.values()).count("passed") >= LEAST_PASSED
