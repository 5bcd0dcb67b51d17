"""usage: cd tests/python/support && ../../testbed/hosts -n 2 python -m chaos --faults 100

The launcher is on node1, and the workers are on the last two hosts. So with -n 3 either of those
can be lost, and they can be cut off from each other alone.
"""

import argparse
import collections
import itertools
import os
import random
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from chaos import fork_server, trainer
from chaos.event_log import EventLog
from chaos.faults import KINDS, Faults, hosts
from chaos.leftovers import Leftovers

TIMEOUT = 120
# Some descriptors come and go, whereas a leak grows with each fault.
MAX_EXTRA_DESCRIPTORS = 24


class Run:
    def __init__(self, folder, options):
        self._folder = folder
        self._rng = random.Random(options.seed)
        self._faults = Faults(folder, self._rng)
        self.events = EventLog(folder / "events")
        self.seconds = collections.defaultdict(list)
        self._descriptors = {}
        flags = f"-np 4 --min-np 2 --peer-timeout {options.timeout}"
        self.launcher = subprocess.Popen(
            [
                *(sys.executable, "-m", "roundel", "run", *flags.split()),
                *("--host-discovery-script", f"cat {folder}/hosts"),
                *(sys.executable, "-I", "-S", fork_server.__file__, folder),
            ],
            stdin=subprocess.DEVNULL,
            cwd=folder / "work",
            env=os.environ | {"TMPDIR": str(folder / "tmp")},
        )

    def disturb(self, kinds):
        for number, kind in enumerate(self._rng.sample(kinds, len(kinds)), 1):
            members = self._await_training()
            time.sleep(self._rng.uniform(0, 0.05))
            print(f"fault {number}: {kind}", flush=True)
            with getattr(self._faults, kind)(members):
                start = time.monotonic()
                self._await(lambda old=members: self._has_regrouped(old))
                self.seconds[kind].append(time.monotonic() - start)
        self._await_training()
        (self._folder / "stop").touch()
        assert self.launcher.wait(TIMEOUT) == 0
        self.events.read()

    def _await_training(self):
        """The members, once they are all back and have committed some steps."""
        members = self._await(self._full_generation)
        step = self.events.step
        self._await(lambda: self.events.step >= step + 3)
        if members != self._full_generation():  # A starved worker was taken for a frozen one.
            return self._await_training()
        for pid in self.launcher.pid, *(member.pid for member in members):
            process = psutil.Process(pid)
            first = self._descriptors.setdefault(process, count := process.num_fds())
            assert count <= first + MAX_EXTRA_DESCRIPTORS, subprocess.getoutput(
                f"ps -f {pid}; ls -l /proc/{pid}/fd"
            )
        return members

    def _full_generation(self):
        members = self.events.whole_generation()
        is_whole = len(members) == self._faults.size()
        return is_whole and all(psutil.pid_exists(member.pid) for member in members) and members

    def _has_regrouped(self, old):
        members = self.events.whole_generation()
        return members and {m.pid for m in members} != {m.pid for m in old}

    def _await(self, condition):
        deadline = time.monotonic() + TIMEOUT
        while not (answer := condition()):
            assert self.launcher.poll() is None, "the job has ended"
            assert time.monotonic() < deadline, "the job hangs"
            time.sleep(0.02)
            self.events.read()
        return answer


def run_and_check(folder, options):
    leftovers, start = Leftovers(hosts(), [folder / "work", folder / "tmp"]), time.monotonic()
    run = Run(folder, options)
    run.disturb(list(itertools.islice(itertools.cycle(options.kinds), options.faults)))
    generations = run.events.check(trainer.undisturbed(run.events.step))
    deadline = time.monotonic() + 30
    while found := leftovers.find():
        assert time.monotonic() < deadline, f"left behind: {found}"
        time.sleep(0.1)
    for kind, seconds in sorted(run.seconds.items()):
        median, longest = statistics.median(seconds), max(seconds)
        print(f"{len(seconds):4} {kind:15} training again in {median:.2f} s, at most {longest:.2f}")
    print(
        f"{options.faults} faults, {generations} generations and {run.events.step} steps in "
        f"{time.monotonic() - start:.0f} s: no step lost, replicas identical, nothing left behind"
    )


def main():
    parser = argparse.ArgumentParser(usage=__doc__.removeprefix("usage: "))
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--kinds", nargs="+", choices=sorted({*KINDS, "partition", "resize"}))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--timeout", type=float, default=1, help="the job's --peer-timeout")
    options = parser.parse_args()
    if socket.gethostname() != "node1" or os.getppid() > 1:
        parser.error("it breaks links and processes, so it runs only on test hosts")
    options.kinds = options.kinds or KINDS + ["partition"] * (len(hosts()) > 2)
    trainer.undisturbed(2)  # PyTorch imports much at its first step.
    folder = Path(tempfile.mkdtemp(dir="/run"))  # It goes with the hosts.
    for name in "work", "tmp":
        (folder / name).mkdir()
    if (parent := fork_server.serve(folder)) == 0:
        trainer.work(folder)
        return
    try:
        run_and_check(folder, options)
    finally:
        os.kill(parent, signal.SIGKILL)


main()
