"""Runs commands on throw-away hosts, node1 to nodeN, which tests/testbed/hosts makes."""

import contextlib
import inspect
import os
import shutil
import subprocess
import sys

import psutil
import pytest

from harness import ROOT, ROUNDEL, requires, run_command, time_limit

HOSTS = ROOT / "tests/testbed/hosts"


def _missing_dependency():
    for program in ("ip", "tc", "ssh", "/usr/sbin/sshd", "unshare", "nsenter"):
        if shutil.which(program) is None:
            return f"{program} (iproute2, openssh-client, openssh-server)"
    namespaces = ["--net", "--mount", "--uts", "--pid", "--fork", "--mount-proc"]
    trial = ["unshare", *namespaces, "ip", "link", "add", "type", "veth"]
    result = subprocess.run(trial, capture_output=True, text=True, timeout=60)
    return f"namespaces: {result.stderr.strip()}" if result.returncode else ""


if os.geteuid() == 0:
    _MISSING = _missing_dependency()
    needs_hosts = requires(not _MISSING, _MISSING)
else:
    needs_hosts = pytest.mark.skip(reason="test hosts need root")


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


class PersistentHosts:
    """Hosts that stay up for many commands, and can be watched from outside."""

    def __init__(self, process):
        self._top = psutil.Process(process.pid)
        self._own = set(self._top.children(recursive=True))
        (inside,) = (child for child in self._own if child.name() == "sh")
        self._namespaces = ["nsenter", "-t", str(inside.pid), "--net", "--uts", "--mount", "--pid"]

    def on_node1(self, command, folder="."):
        """A command line that runs `command` there."""
        return [*self._namespaces, "env", "-C", os.path.abspath(folder), *map(str, command)]

    def processes(self):
        """Return what runs on the hosts, except their daemons and this process's children."""
        alive = []
        for process in set(self._top.children(recursive=True)) - self._own:
            with contextlib.suppress(psutil.NoSuchProcess):
                alive += [process] if process.status() != psutil.STATUS_ZOMBIE else []
        return alive


@contextlib.contextmanager
def persistent_hosts(hosts, *network, timeout=900):
    command = [HOSTS, "-n", str(hosts), *network, "sh", "-c", "echo up; read -r nothing"]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    with process, time_limit(process, timeout):
        assert process.stdout.readline() == b"up\n"
        yield PersistentHosts(process)
