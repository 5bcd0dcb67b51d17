"""usage: cd tests/python && ../testbed/hosts -n 4 python -m chaos --faults 108 --epochs 30"""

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

from chaos import nursery, trainer
from chaos.diary import Diary
from chaos.faults import KINDS, Faults

LONGEST_WAIT = 120


class Run:
    def __init__(self, folder, options):
        self._folder = folder
        self._dice = random.Random(options.seed)
        self._faults = Faults(folder, self._dice)
        self.diary = Diary(folder / "diary")
        self.seconds = collections.defaultdict(list)
        self._ration(0)
        flags = f"-np 4 --min-np 2 --blacklist-cooldown-range 1 1 --peer-timeout {options.timeout}"
        self.launcher = subprocess.Popen(
            [
                *(sys.executable, "-m", "roundel", "run", *flags.split()),
                *("--host-discovery-script", f"cat {folder}/hosts", "--dump-dir", folder),
                *(sys.executable, "-I", "-S", nursery.__file__, folder / "nursery"),
            ],
            stdin=subprocess.DEVNULL,
        )

    def disturb(self, kinds, steps):
        """Each fault strikes at a random moment in its share of the steps."""
        share = (steps - 1) / len(kinds)
        for number, kind in enumerate(self._dice.sample(kinds, len(kinds))):
            members = self._await(self._full_strength)
            self._ration(int((number + 1) * share))
            moment = int((number + self._dice.random()) * share)
            self._await(lambda moment=moment: self.diary.step() >= moment)
            time.sleep(self._dice.uniform(0, 0.02))
            print(f"fault {number + 1}: {kind}", flush=True)
            with getattr(self._faults, kind)(members):
                start = time.monotonic()
                self._await(lambda old=members: self._has_regrouped(old))
                self.seconds[kind].append(time.monotonic() - start)
        self._await(self._full_strength)
        self._ration(steps)
        assert self.launcher.wait(LONGEST_WAIT) == 0
        self.diary.read()

    def _full_strength(self):
        members = self.diary.whole_generation()
        is_whole = len(members) == self._faults.size()
        return is_whole and all(psutil.pid_exists(member.pid) for member in members) and members

    def _has_regrouped(self, old):
        members = self.diary.whole_generation()
        return members and {m.pid for m in members} != {m.pid for m in old}

    def _ration(self, steps):
        (self._folder / "ration.new").symlink_to(str(steps))
        (self._folder / "ration.new").replace(self._folder / "ration")

    def _await(self, condition):
        deadline = time.monotonic() + LONGEST_WAIT
        while not (answer := condition()):
            assert self.launcher.poll() is None, "the job has ended"
            assert time.monotonic() < deadline, "the job hangs"
            time.sleep(0.02)
            self.diary.read()
        return answer


def prove(folder, options, steps, bystanders):
    run = Run(folder, options)
    run.disturb(list(itertools.islice(itertools.cycle(options.kinds), options.faults)), steps)
    generations = run.diary.check()
    (accuracy,) = {entry.accuracy for entry in run.diary.entries if entry.event == "finished"}
    expected = trainer.undisturbed_accuracy(steps)
    for kind, seconds in sorted(run.seconds.items()):
        median, longest = statistics.median(seconds), max(seconds)
        print(f"{len(seconds):4} {kind:15} training again in {median:.2f} s, at most {longest:.2f}")
    print(f"{options.faults} faults, {generations} generations, {steps} steps: none lost, replicas")
    print(f"identical, accuracy {accuracy:.2%} against {expected:.2%} undisturbed")
    assert abs(accuracy - expected) <= 0.01

    def leftovers():
        others = [p for p in psutil.process_iter(["cmdline"]) if p.pid not in bystanders]
        # A connection that was cut may keep its sshd until TCP gives up.
        return [p.info for p in others if p.info["cmdline"][:1] == [sys.executable]]

    deadline = time.monotonic() + LONGEST_WAIT
    while leftovers():
        assert time.monotonic() < deadline, leftovers()
        time.sleep(0.1)


def main():
    parser = argparse.ArgumentParser(usage=__doc__.removeprefix("usage: "))
    parser.add_argument("--faults", type=int, default=len(KINDS))
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--timeout", type=float, default=2, help="the job's --peer-timeout")
    options = parser.parse_args()
    if socket.gethostname() != "node1" or os.getppid() > 1:
        parser.error("it breaks links and processes, so it runs only on test hosts")
    steps = options.epochs * trainer.STEPS_PER_EPOCH
    trainer.undisturbed_accuracy(2)  # PyTorch imports much at its first step.
    folder = Path(tempfile.mkdtemp(dir="/run"))  # It goes with the hosts.
    if (parent := nursery.serve(str(folder / "nursery"))) == 0:
        trainer.work(folder, steps)
        return
    try:
        prove(folder, options, steps, {os.getpid(), parent})
    finally:
        os.kill(parent, signal.SIGKILL)


main()
