"""Starts an elastic job that a test can watch and disturb while it runs."""

import contextlib
import queue
import re
import shlex
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil

from harness import ROUNDEL, assert_gone, time_limit

# It counts steps until the file `stop` appears. Each step runs its first argument as code.
PROGRAM = """
import os, subprocess, sys, time
import roundel.numpy as rd
from roundel import elastic

helper = subprocess.Popen(["sleep", "200"])
rd.init()

@elastic.run
def train(state):
    print(f"resumed {rd.rank()}/{rd.size()} pids {os.getpid()} {helper.pid} step {state.step}")
    while not rd.broadcast_object(os.path.exists("stop")):
        exec(sys.argv[1])
        time.sleep(0.05)
        state.step += 1
        state.commit()

train(elastic.ObjectState(step=0))
"""


class Job:
    def __init__(self, process, folder):
        self.process, self._folder = process, folder
        self.text, self.pids = "", []
        self._lines = queue.SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        for line in self.process.stdout:
            self._lines.put(line)
        self._lines.put("")

    def expect(self, pattern):
        """Skip to the next line that matches."""
        while line := self._lines.get():
            self.text += line
            if match := re.search(pattern, line):
                return match
        assert pattern == "(?!)", f"no {pattern!r} in:\n{self.text}"
        return None

    def resumed(self, size):
        """Wait until a generation of that size is training, and return its pids by rank."""
        found = sorted(self.expect(rf"resumed \d/{size} pids (\d+) (\d+)")[0] for _ in range(size))
        self.pids += [int(pid) for line in found for pid in line.split()[3:]]
        return [int(line.split()[3]) for line in found]

    def list(self, text):
        (self._folder / "draft").write_text(text)
        (self._folder / "draft").replace(self._folder / "hosts")

    def stop(self):
        (self._folder / "stop").touch()
        return self.end()

    def end(self):
        self.expect("(?!)")
        return self.process.wait()

    def log(self):
        return re.findall(r"(?m)^roundel: (.*)", self.text)


@contextlib.contextmanager
def started(folder, flags, step="", hosts=None, launcher=(*ROUNDEL, "run")):
    command = [*launcher, *shlex.split(flags), sys.executable, "-c", PROGRAM, step]
    process = subprocess.Popen(
        hosts.on_node1(command, folder) if hosts else command,
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    with process, time_limit(process, 150):
        yield (job := Job(process, folder))
    if not hosts:
        assert_ended(job.pids)


def assert_ended(pids):
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            assert_gone([psutil.Process(pid)])


def run_concurrently(tmp_path, *cases):
    def run(case):
        (folder := tmp_path / case.__name__).mkdir()
        case(folder)

    with ThreadPoolExecutor(len(cases)) as pool:
        list(pool.map(run, cases))
