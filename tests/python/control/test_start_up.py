"""CPU binding, the log file and the start-up report, on real processes."""

import os
import re
import socket
import threading
from pathlib import Path
from unittest import mock

import psutil
import pytest

import roundel.numpy as rd
from harness import HAS_MPI, assert_succeeded, run_on_ranks, run_script

NUMA_MAPS = Path("/proc/self/numa_maps")
LINE = re.compile(r"\d\d:\d\d:\d\d\.\d{6} roundel rank \d \w+: (?!.*roundel rank).*")


def restart(**settings):
    rd.shutdown()
    with mock.patch.dict(os.environ, {f"ROUNDEL_{k}": str(v) for k, v in settings.items()}):
        rd.init()


def has_memory_policies():
    return NUMA_MAPS.exists() and "Seccomp:\t2" not in Path("/proc/self/status").read_text()


def affinities():
    return {frozenset(os.sched_getaffinity(thread.id)) for thread in psutil.Process().threads()}


def confine(cpus):
    for thread in psutil.Process().threads():
        os.sched_setaffinity(thread.id, cpus)


def on_two_cpus(ranks, body):
    """Run `body(cpus)` on ranks that may use only two CPUs, and return what they printed."""
    allowed = os.sched_getaffinity(0)
    assert len(allowed) >= 2, "binding needs two CPUs"
    cpus = set(sorted(allowed)[:2])

    def confined():
        confine(cpus)
        try:
            body(cpus)
        finally:
            rd.shutdown()
            confine(allowed)

    return run_on_ranks(ranks, confined)


def test_binding_covers_every_thread_and_survives_another_init():
    def body(cpus):
        done = threading.Event()
        earlier = threading.Thread(target=done.wait)
        earlier.start()
        for _ in range(2):
            restart(BIND="cores")
            [own] = affinities()
            shares = rd.allgather_object(own)
            assert shares[0] | shares[1] == cpus
            assert not shares[0] & shares[1]
        done.set()
        earlier.join()

    assert "already bound" not in on_two_cpus(2, body)


@pytest.mark.skipif(not has_memory_policies(), reason="the kernel or seccomp forbids mbind")
def test_a_bound_ranks_shared_memory_prefers_its_numa_node():
    def body(cpus):
        restart(BIND="cores")
        rd.barrier()  # It opens the channel.
        [cpu] = os.sched_getaffinity(0)
        [node] = Path(f"/sys/devices/system/cpu/cpu{cpu}").glob("node*")
        policy = rf"prefer[^:]*:{node.name.removeprefix('node')} file=/memfd:roundel"
        assert re.search(policy, NUMA_MAPS.read_text())

    on_two_cpus(2, body)


def test_ranks_that_are_already_bound_keep_their_binding():
    def body(cpus):
        own = frozenset({sorted(cpus)[1 - rd.rank()]})
        confine(own)
        restart(BIND="cores")
        assert affinities() == {own}

    assert on_two_cpus(2, body).count("already bound") == 1


def test_ranks_that_outnumber_the_cores_are_not_bound():
    def body(cpus):
        restart(BIND="cores")
        assert affinities() == {frozenset(cpus)}

    assert on_two_cpus(3, body).count("3 ranks outnumber the cores") == 1


def test_each_rank_can_have_a_log_file(tmp_path):
    def body():
        restart(LOG_FILE=tmp_path / "%h-%p-%r 100%%.log", LOG_LEVEL="trace")
        rd.barrier()
        name = f"{socket.gethostname()}-{os.getpid()}-{rd.rank()} 100%.log"
        assert f"roundel rank {rd.rank()} trace" in (tmp_path / name).read_text()

    assert "roundel rank" not in run_on_ranks(2, body)
    assert len(list(tmp_path.iterdir())) == 2


def test_ranks_share_a_log_file_in_whole_lines(tmp_path):
    log = tmp_path / "log"
    log.write_text("earlier\n")

    def body():
        restart(LOG_FILE=log, LOG_LEVEL="trace")
        for step in range(50):
            rd.allreduce([1.0], name=f"{step}" + "x" * 200)

    run_on_ranks(3, body)
    first, *lines = log.read_text().splitlines()
    assert first == "earlier"
    assert all(LINE.fullmatch(line) for line in lines)
    for rank in range(3):
        assert sum(f"rank {rank} trace" in line and "one_shot" in line for line in lines) == 50


def test_a_log_file_that_one_rank_cannot_open_is_an_error_on_all(tmp_path):
    (tmp_path / "0").mkdir()

    def body():
        with pytest.raises(ValueError, match=r"rank 1 .*ROUNDEL_LOG_FILE '.*/1/log'.*No such file"):
            restart(LOG_FILE=tmp_path / "%r/log")
        for pattern in ("%d.log", "log%"):
            with pytest.raises(ValueError, match=r"only h, p, r or % may follow.*2 of 2 ranks"):
                restart(LOG_FILE=tmp_path / pattern)

    run_on_ranks(2, body)


def test_the_report_matches_the_job(tmp_path):
    def body():
        restart(LOG_FILE=tmp_path / "info", LOG_LEVEL="info", FUSION_BYTES="8M")
        places = rd.allgather_object((os.getpid(), min(os.sched_getaffinity(0))))
        report = (tmp_path / "info").read_text()
        for rank, (pid, cpu) in enumerate(places):
            assert re.search(rf" {rank} +{pid} +{re.escape(socket.gethostname())} +{cpu}\b", report)
        for part in ("2 ranks on 1 host", "hwloc 2.", "shm within", "FUSION_BYTES=8388608"):
            assert report.count(part) == 1
        assert ("started with MPI" in report) == HAS_MPI
        assert len(report.splitlines()) <= 24
        assert "one_shot" not in report

        restart(LOG_FILE=tmp_path / "debug", LOG_LEVEL="debug")
        rd.barrier()
        assert re.search(r"allreduce +3-8 +any +8K +one_shot", (tmp_path / "debug").read_text())

    run_on_ranks(2, body)


def test_the_report_does_not_show_the_secret():
    script = """
        import os, roundel.numpy as rd
        rd.init()
        print(os.environ["ROUNDEL_SECRET"])
    """
    result = run_script(2, script, "--no-mpi", "--log-level", "debug")
    assert_succeeded(result)
    assert "started without MPI" in result.stderr
    assert result.stdout.split(":")[-1].strip() not in result.stderr
