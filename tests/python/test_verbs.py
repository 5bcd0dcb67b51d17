"""The verbs transport on real libibverbs, with Soft-RoCE devices in a virtual machine.

Booting is slow, so one boot runs every step, and each test then looks at the output of one.
"""

import os
import platform
import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PROGRAMS = Path("build/release/bin")

# The first two mostly wait for retries to run out, so they do that beside the others.
STEPS = f"""
source tests/cpp/verbs/guest.sh
PATH={PROGRAMS}:$PATH
step exit test_verbs '[exit]' &
step cut test_verbs '[cut]' &
step traffic test_verbs '[traffic]'
step start obeying_memlock test_verbs '[start]'
report
"""

pytestmark = pytest.mark.timeout(700)


@pytest.fixture(scope="module")
def steps():
    """The exit status and the output of each step."""
    if platform.machine() != "x86_64":
        pytest.skip("the RDMA guest runs this machine's programs, which must be for x86-64")
    if not (ROOT / PROGRAMS / "test_verbs").exists():
        pytest.skip("test_verbs is not built; `./dev test` builds it")
    for tool in ("qemu-system-x86_64", "busybox", "modprobe", "rdma", "apt-get"):
        if not shutil.which(tool, path=f"{os.environ['PATH']}:/usr/sbin:/sbin"):
            pytest.skip(f"the RDMA guest needs {tool}; `./dev test` installs it on Debian")
    guest = subprocess.run(
        ["tests/testbed/rdma-vm", "bash", "-c", STEPS],
        cwd=ROOT,
        env={**os.environ, "RDMA_VM_TIMEOUT": "600"},
        capture_output=True,
        text=True,
    )
    if guest.returncode == 126:
        pytest.skip(guest.stderr.strip())
    assert guest.returncode == 0, guest.stdout + guest.stderr
    found = re.findall(r"(.*?)^=== (\S+) ended with (\d+)[^\n]*\n", guest.stdout, re.S | re.M)
    return {name: (int(status), output) for output, name, status in found}


@pytest.mark.parametrize("name", ["traffic", "start", "exit", "cut"])
def test_the_module_on_soft_roce(steps, name):
    status, output = steps[name]
    assert status == 0, output
    assert "All tests passed" in output
