"""`./dev test-wheels` prepares what these tests need, and runs them with the wheel installed."""

import sys
from pathlib import Path

import pytest

import roundel


@pytest.fixture(scope="session", autouse=True)
def _wheel_is_installed():
    installed = Path(roundel.__file__).is_relative_to(sys.prefix)
    assert installed, "this would test the checkout; run `./dev test-wheels`"
