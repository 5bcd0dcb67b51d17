"""Failure, preemption and suspension of real jobs, on one host and two, under each launcher.

The jobs mostly wait, so each test runs all its cases at once.
"""

import contextlib
import inspect
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from harness import HAS_MPI, HAS_MPICH, ROUNDEL, assert_gone, kill_tree, path_with_mpich
from testbed import needs_hosts, persistent_hosts

PRELUDE = """
import os, signal, subprocess, sys, time
os.environ["OPENBLAS_NUM_THREADS"] = "1"
import roundel.numpy as rd
rd.init()
rank = rd.rank()
"""


class Job:
    def __init__(self, process, is_on_hosts):
        self.process = process
        self._is_on_hosts = is_on_hosts

    @property
    def launcher(self):
        top = psutil.Process(self.process.pid)
        return top.children()[0] if self._is_on_hosts else top

    def expect(self, word, count):
        for _ in range(count):
            assert word in self.process.stdout.readline(), self.process.communicate()

    def end(self):
        """The status, the ranks' remaining output, and the summary."""
        with ThreadPoolExecutor() as pool:
            out, err = pool.map(
                lambda pipe: pipe.read(), [self.process.stdout, self.process.stderr]
            )
        summary = re.sub(r"(?m)^\[\d\]<stderr>:.*\n", "", err)
        return self.process.wait(), sorted(out.splitlines()), summary


@contextlib.contextmanager
def started(way, ranks, source, *flags, hosts=None, around=()):
    program = [*around, sys.executable, "-c", PRELUDE + inspect.cleandoc(source)]
    command = ["env", *way, "-np", str(ranks), *flags, *program]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = hosts.on_node1(command) if hosts else command
    with subprocess.Popen(command, text=True, **pipes) as process:
        watchdog = threading.Timer(90, kill_tree, [process])
        watchdog.start()
        try:
            yield Job(process, hosts is not None)
        finally:
            watchdog.cancel()
            kill_tree(process)


@pytest.fixture(scope="module")
def ways(tmp_path_factory):
    """`roundel run`, without MPI and with each that there is."""
    ways = [[*ROUNDEL, "run", "--no-mpi"], *[[*ROUNDEL, "run"]] * HAS_MPI]
    if HAS_MPICH:
        path = path_with_mpich(tmp_path_factory.mktemp("mpich"))
        ways.append([f"PATH={path}", *ROUNDEL, "run"])
    return [["OMPI_MCA_odls_base_sigkill_timeout=0", *way] for way in ways]


def at_once(check, cases):
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(check, cases))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_the_summary_names_the_cause_and_the_job_ends(ways):
    source = """
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    print(os.getpid())
    rd.barrier()
    if rank == 1:
        {}
    try:
        rd.barrier()
    except rd.RoundelInternalError as error:
        print(error)
        {}
    """
    killed = ("os.kill(os.getpid(), 9)", "time.sleep(100)", 137, "was killed by signal 9")
    frozen = ("os.kill(os.getpid(), signal.SIGSTOP)", "pass", 1, "froze")
    raises = ("raise KeyError('shard')", "raise", 1, "KeyError: 'shard'")
    leaves = ("sys.exit(0)", "raise", 1, "status 0 while other ranks needed it")
    mimics = ("os._exit(137)", "raise", 137, "exited with status 137")

    def check(case):
        way, (fault, reaction, status, words) = case
        flags = ["--peer-timeout", "3"] if words == "froze" else []
        with started(way, 2, source.format(fault, reaction), *flags) as job:
            actual, out, summary = job.end()
        pids = [line.split(":")[1] for line in out if line.split(":")[1].isdigit()]
        assert actual == status, summary
        assert re.match(rf"roundel: the job failed: rank 1 \(\S+, pid {pids[1]}\)", summary), (
            summary
        )
        assert words in summary and "roundel: rank 0: lost rank 1, then" in summary, summary
        assert all(line.startswith("roundel: ") for line in summary.splitlines()), summary
        assert len(out) == 3, out
        with contextlib.suppress(psutil.NoSuchProcess):
            assert_gone([psutil.Process(int(pids[1]))])

    faults = [(frozen, raises), (killed, leaves), (mimics,)]
    at_once(check, [(way, fault) for way, own in zip(ways, faults, strict=False) for fault in own])


SAVING = """
asked = []
for number in (signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda number, _: asked.append(number))
loader = subprocess.Popen(["sleep", "100"])
rd.barrier()
print("up")
while not asked:
    time.sleep(0.02)
if rank == 0:
    os._exit(3)
time.sleep(3.5)  # Longer than a failure would leave it.
print("saved", asked[0], loader.poll())
"""


def test_a_preempted_rank_gets_its_whole_grace(ways):
    def check(case):
        way, number, is_for_all = case
        around = ["sh", "-c", '"$@"; exit', "sh"]
        with started(way, 2, SAVING, around=around) as job:
            job.expect("up", 2)
            family = job.launcher.children(recursive=True)
            for process in (*family * is_for_all, job.launcher, job.launcher):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
            status, out, summary = job.end()
        assert out == [f"[1]<stdout>:saved {number:d} {-number if is_for_all else None}"], summary
        assert status == 128 + number
        assert summary.startswith(f"roundel: the job was asked to stop by {number.name}\n")
        assert_gone(family)

    cases = [(way, signal.SIGTERM, True) for way in ways]
    at_once(check, [*cases, (ways[len(ways) // 2], signal.SIGUSR1, False)])


def test_the_grace_period_ends(ways):
    with started(
        ways[0], 1, "rd.should_stop(); print('up'); time.sleep(100)", "--grace-period", "0.2 S"
    ) as job:
        job.expect("up", 1)
        job.launcher.terminate()
        status, _, summary = job.end()
    assert status == 143
    assert "0.2 s" in summary and "rank 0: killed by the launcher" in summary


def suspend_and_resume(hosts, way, folder):
    source = f"""
    rd.barrier()
    print("up")
    while not os.path.exists("{folder}/resumed"):
        time.sleep(0.02)
    rd.barrier()
    """
    with started(way, 2, source, "-H", "node1,node2", "--peer-timeout", "3", hosts=hosts) as job:
        job.expect("up", 2)
        launcher = job.launcher
        everyone = [*hosts.processes(), *launcher.children(recursive=True)]
        ranks = [p for p in everyone if p.cmdline()[:2] == [sys.executable, "-c"]]
        assert len(ranks) == 2
        launcher.send_signal(signal.SIGTSTP)
        wait_until(lambda: all(p.status() == psutil.STATUS_STOPPED for p in [launcher, *ranks]))
        time.sleep(8.5)  # The launcher and its hosts allow each other 5 s more than ranks do.
        (folder / "resumed").touch()
        launcher.resume()
        job.process.send_signal(signal.SIGCONT)  # nsenter has stopped with its child.
        return job.end()


def preempt_every_process(hosts, way, _):
    with started(way, 2, SAVING, "-H", "node1,node2", hosts=hosts) as job:
        job.expect("up", 2)
        remote = [process for process in hosts.processes() if not process.name().startswith("sshd")]
        for process in (job.launcher, *job.launcher.children(recursive=True), *remote):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()
        return job.end()


def cut_off(hosts, way, _):
    flags = ["-H", "node2", "--peer-timeout", "1"]
    with started(way, 1, "print('up'); time.sleep(100)", *flags, hosts=hosts) as job:
        job.expect("up", 1)
        cut = hosts.on_node1(["ip", "-n", "node2", "link", "set", "eth0", "down"])
        subprocess.run(cut, check=True, timeout=60)
        end = job.end()
    wait_until(lambda: all(p.name().startswith("sshd") for p in hosts.processes()))
    return end


@pytest.fixture(scope="module", autouse=True)
def long_waits(request, ways, tmp_path_factory):
    """These jobs mostly sleep, so they run beside the other tests."""

    def run(scenario, folder):
        with persistent_hosts(2) as hosts:
            return scenario(hosts, ways[len(ways) // 2], folder)

    has_hosts = needs_hosts.name == "requires" and needs_hosts.args[0]
    chosen = {item.name for item in request.session.items} if has_hosts else ()
    scenarios = {
        test_a_suspended_job_goes_on: suspend_and_resume,
        test_a_cut_off_host_ends_its_ranks: cut_off,
        test_a_scheduler_signals_every_process_on_every_host: preempt_every_process,
    }
    with ThreadPoolExecutor() as pool:
        yield {
            scenario: pool.submit(run, scenario, tmp_path_factory.mktemp("job"))
            for test, scenario in scenarios.items()
            if test.__name__ in chosen
        }


@needs_hosts
def test_a_suspended_job_goes_on(long_waits):
    assert long_waits[suspend_and_resume].result() == (0, [], "")


@needs_hosts
def test_a_cut_off_host_ends_its_ranks(long_waits):
    status, _, summary = long_waits[cut_off].result()
    assert status == 255
    assert summary.startswith("roundel: the job failed: node2: it gave no answer for 6 s")


@needs_hosts
def test_a_scheduler_signals_every_process_on_every_host(long_waits):
    status, out, summary = long_waits[preempt_every_process].result()
    assert (status, out) == (143, ["[1]<stdout>:saved 15 -15"]), summary
    assert re.search("rank 0: exited with status 3\nroundel: rank 1: .*with status 0", summary)


@needs_hosts
def test_a_signal_that_interrupts_the_agents_handler_does_not_hang_it(ways):
    """An agent gets a scheduler's signal itself, and again from the parent of each rank."""
    with (
        persistent_hosts(2) as hosts,
        started(ways[0], 2, SAVING, "-H", "node1,node2", hosts=hosts) as job,
    ):
        job.expect("up", 2)
        everyone = [*job.launcher.children(recursive=True), *hosts.processes()]
        agents = {p for p in everyone if "roundel_launcher.agent" in p.cmdline()}
        assert len(agents) == 2
        for _ in range(5000):
            for agent in agents:
                with contextlib.suppress(psutil.NoSuchProcess):  # The job may be over.
                    agent.terminate()
            time.sleep(0.0001)
        status, out, summary = job.end()
    assert (status, out) == (143, ["[1]<stdout>:saved 15 None"]), summary
    assert re.search("rank 0: exited with status 3\nroundel: rank 1: .*with status 0", summary)
