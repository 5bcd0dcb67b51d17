"""The demo, run as a user would run it."""

import importlib.util
import re
import sys

from harness import ROOT, ROUNDEL, requires, run_command


@requires(importlib.util.find_spec("sklearn"), "scikit-learn")
def test_digits():
    script = ROOT / "examples" / "digits.py"
    result = run_command([*ROUNDEL, "run", "-np", 2, sys.executable, script], timeout=240)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "with 2 ranks" in result.stdout
    (accuracy,) = re.findall(r"Test accuracy: ([\d.]+)%", result.stdout)
    assert float(accuracy) >= 97
