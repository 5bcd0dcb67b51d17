"""The demo, run as a user would run it."""

import re
import sys

import pytest

from harness import ROOT, ROUNDEL, run_command


def test_digits():
    for module in ("rich", "sklearn"):
        pytest.importorskip(module)
    script = ROOT / "examples" / "digits.py"
    result = run_command([*ROUNDEL, "run", "-np", 2, sys.executable, script], timeout=240)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "with 2 ranks" in result.stdout
    (accuracy,) = re.findall(r"Test accuracy: ([\d.]+)%", result.stdout)
    assert float(accuracy) >= 97
