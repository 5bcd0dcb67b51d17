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

# The first three mostly wait for retries to run out, so they do that beside the others.
STEPS = f"""
source tests/cpp/verbs/guest.sh
PATH={PROGRAMS}:$PATH
step exit test_verbs '[exit]' &
step cut test_verbs '[cut]' &
step stray two_hosts env ROUNDEL_RDMA_DEVICE=stray0 &
step traffic test_verbs '[traffic]'
step start obeying_memlock test_verbs '[start]'
export ROUNDEL_RDMA_DEVICE=rxe0,rxe1
step one_host counting_packets env ROUNDEL_TRANSPORT=verbs test_conformance --small aa
step hosts counting_packets env ROUNDEL_TRANSPORT=verbs test_conformance --small aab
step default counting_packets two_hosts obeying_memlock prlimit --memlock={8 << 20}
step down counting_packets two_hosts env ROUNDEL_RDMA_DEVICE=down0
step memlock counting_packets two_hosts obeying_memlock prlimit --memlock=65536
export ROUNDEL_TRANSPORT=verbs
step down_by_name two_hosts env ROUNDEL_RDMA_DEVICE=down0
step memlock_by_name two_hosts obeying_memlock prlimit --memlock=65536
wait
"""
SLOW_STEPS = ("one_host", "hosts", "memlock", "memlock_by_name", "down_by_name")

EXPLANATIONS = {
    "down": ["rank 1", "down0:1", "is down", "ip link"],
    "memlock": ["rank 1", "memlock", "64 KiB", "ulimit -l"],
    "stray": ["ROUNDEL_RDMA_DEVICE"],
}

pytestmark = pytest.mark.timeout(700)


def cases(*names):
    return [
        pytest.param(name, marks=[pytest.mark.slow] if name in SLOW_STEPS else []) for name in names
    ]


@pytest.fixture(scope="module")
def steps(request):
    """The exit status and the output of each step."""
    if platform.machine() != "x86_64":
        pytest.skip("the RDMA guest runs this machine's programs, which must be for x86-64")
    if not (ROOT / PROGRAMS / "test_verbs").exists():
        pytest.skip("test_verbs is not built; `./dev test` builds it")
    for tool in ("qemu-system-x86_64", "busybox", "modprobe", "rdma", "apt-get"):
        if not shutil.which(tool, path=f"{os.environ['PATH']}:/usr/sbin:/sbin"):
            pytest.skip(f"the RDMA guest needs {tool}; `./dev test` installs it on Debian")
    script = STEPS
    if not any(
        item.module is request.module and item.get_closest_marker("slow")
        for item in request.session.items
    ):
        script = re.sub(rf"(?m)^step ({'|'.join(SLOW_STEPS)}) .*", "", STEPS)
    guest = subprocess.run(
        ["tests/testbed/rdma-vm", "bash", "-c", script],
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


def packets_in(output):
    return int(re.search(r"rxe1 received (\d+) packets", output)[1])


@pytest.mark.parametrize("name", cases("one_host", "hosts", "default"))
def test_collectives_conform_over_verbs(steps, name):
    status, output = steps[name]
    assert status == 0, output
    assert "conforms" in output
    assert "failed" not in output
    assert "warning" not in output
    assert packets_in(output) > 10


@pytest.mark.parametrize("fault", cases("down", "memlock", "stray"))
def test_one_ranks_fault_sends_all_to_tcp_with_one_warning(steps, fault):
    _, output = steps[fault]
    assert "conforms" in output
    assert "exited with 0 and 0" in output
    (warning,) = [line for line in output.splitlines() if "warning" in line]
    for words in ["using TCP", *EXPLANATIONS[fault]]:
        assert words in warning
    if fault != "stray":
        assert packets_in(output) == 0


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["down", "memlock"])
def test_verbs_asked_for_by_name_fails_on_all_ranks(steps, fault):
    _, output = steps[f"{fault}_by_name"]
    assert "exited with 1 and 1" in output
    for words in ["ROUNDEL_TRANSPORT is verbs", *EXPLANATIONS[fault]]:
        assert output.count(words) >= 2, output
