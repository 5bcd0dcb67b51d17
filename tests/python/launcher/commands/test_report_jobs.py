"""`roundel report` on what real jobs record, and on what the first release of the formats wrote."""

import inspect
import re

import pytest

from harness import DATA, ROUNDEL, assert_succeeded, run_command, run_script
from roundel_launcher import cli
from roundel_launcher.commands.report import figures, timeline

OPENING = """
import os, signal, time
import numpy as np
import roundel.numpy as rd
rd.init()
rank, x = rd.rank(), np.ones(4, np.float32)
"""


def run_job(ranks, source, **env):
    script = OPENING + inspect.cleandoc(source)
    return run_script(ranks, script, "--no-mpi", env={name: str(env[name]) for name in env})


@pytest.fixture
def report(capsys):
    def run(*words):
        assert cli.main(["report", *map(str, words)]) == 0
        return capsys.readouterr().out

    return run


@pytest.fixture
def post_mortem(tmp_path, report):
    def run(ranks, source):
        result = run_job(ranks, source, ROUNDEL_DUMP_DIR=tmp_path, ROUNDEL_DEADLOCK_TIMEOUT=0.3)
        assert result.returncode != 0
        return report(tmp_path)

    return run


def test_a_deadlock_after_the_rings_have_wrapped(post_mortem):
    text = post_mortem(
        2,
        """
        for _ in range(2100):
            rd.allreduce(x)
        for handle in [rd.allreduce_async(x, name=name) for name in ["ab", "ba"][rank]]:
            rd.synchronize(handle)
        rd.allreduce(x, name=f"loss.{rank}")
        """,
    )
    assert "Last completed by all: #2101" in text
    assert "'loss.0' is missing on rank 1; the names differ." in text
    assert "rank 1: submitted allreduce 'loss.1' of float32 [4]" in text


def test_a_mismatch_beside_other_sets(post_mortem):
    text = post_mortem(
        2,
        """
        for _ in range(2):
            single = rd.add_process_set([1])
            if rank == 1:
                rd.allreduce(x, name="alone", process_set=single)
            rd.remove_process_set(single)
        rd.send(x, 1) if rank == 0 else rd.receive(x, 0)
        rd.allgather(x[: rank + 1], name="rows")
        rd.allreduce(x[: rank + 1], name="w")
        """,
    )
    assert re.search(r"Last completed by all: #\d, allgather 'rows'", text)
    assert re.findall(r"First difference: #\d, (.*)", text) == ["in the shape."]
    assert "rank 1: allreduce 'w' of float32 [2]" in text


def test_a_killed_rank(post_mortem):
    text = post_mortem(
        3,
        """
        rd.allreduce(x, name="a")
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        rd.allreduce(x, name="b")
        """,
    )
    assert "No dump from rank 1." in text
    assert re.search(r"First cause.*\n  .*rank 1 ", text)


def test_a_rank_that_raises_is_the_first_cause(post_mortem):
    text = post_mortem(
        2,
        """
        rd.allreduce(x, name="a")
        if rank == 1:
            raise KeyError("no such sample")
        rd.allreduce(x, name="b")
        """,
    )
    assert re.search(r"First cause: rank 1 \(.*\) failed.\n.*no such sample", text)


def test_a_sleeping_rank_and_overlap(tmp_path):
    result = run_job(
        2,
        """
        x = np.ones(1 << 18, np.float32)
        def sleeping():
            time.sleep(0.1 * rank)
            rd.allreduce(x, name="w")
        def overlapping():
            handle = rd.allreduce_async(x, name="w")
            while not rd.poll(handle):
                time.sleep(0.01)
            rd.synchronize(handle)
        for step in sleeping, overlapping:
            rd.start_timeline(f"{os.environ['FOLDER']}/{step.__name__}.json")
            rd.barrier()
            for _ in range(4):
                step()
            rd.barrier()
            rd.stop_timeline()
        """,
        FOLDER=tmp_path,
    )
    assert_succeeded(result)
    text = run_command([*ROUNDEL, "report", tmp_path / "sleeping.json"]).stdout
    assert "Straggler: rank 1." in text
    assert "Communication hidden: 0%." in text
    assert re.search(r"allreduce +1 MiB +\d", text)
    for each in figures.measure(timeline.read(tmp_path / "overlapping.json")).ranks:
        assert each.breakdown.hidden > each.breakdown.exposed


def test_version_1_still_opens(tmp_path, report):
    folder = DATA / "version-1"
    text = report(folder)
    assert "allreduce 'loss' is missing on rank 2; the names differ." in text
    text = report(folder / "timeline.json", "-o", tmp_path / "page.html")
    assert "Straggler: rank 2." in text
    assert "Left out" not in text
