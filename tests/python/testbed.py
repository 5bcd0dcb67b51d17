"""Runs commands on throw-away hosts, node1 to nodeN, which tests/testbed/hosts makes."""

import inspect
import os
import shutil
import subprocess
import sys

import pytest

from harness import HERE, ROUNDEL, run_command

HOSTS = HERE.parent / "testbed/hosts"


def _obstacle():
    if os.geteuid() != 0:
        return "test hosts need root"
    for program in ("ip", "tc", "ssh", "/usr/sbin/sshd", "unshare", "nsenter"):
        if shutil.which(program) is None:
            return f"test hosts need {program} (iproute2, openssh-client, openssh-server)"
    namespaces = ["--net", "--mount", "--uts", "--pid", "--fork", "--mount-proc"]
    trial = ["unshare", *namespaces, "ip", "link", "add", "type", "veth"]
    result = subprocess.run(trial, capture_output=True, text=True, timeout=60)
    return f"test hosts need namespaces: {result.stderr.strip()}" if result.returncode else ""


_OBSTACLE = _obstacle()
needs_hosts = pytest.mark.skipif(bool(_OBSTACLE), reason=_OBSTACLE)


def run_on_hosts(hosts, command, *, network=(), **options):
    """Run a command on node1 of that many hosts, all of which end with it.

    `network` holds flags of tests/testbed/hosts, such as ["-d", "-r", "1gbit"]. The `options` are
    `run_command`'s, and so are the time limit and the result.
    """
    return run_command([HOSTS, "-n", hosts, *network, *command], **options)


def run_script_on_hosts(slots, source, *flags, **options):
    """Run Python source as a job with `slots[k]` ranks on the k-th host."""
    places = ",".join(f"node{number}:{count}" for number, count in enumerate(slots, 1))
    launcher = [*ROUNDEL, "run", "-np", sum(slots), "-H", places, *flags]
    program = [sys.executable, "-c", inspect.cleandoc(source)]
    return run_on_hosts(len(slots), [*launcher, *program], **options)
