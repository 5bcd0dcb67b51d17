"""`roundel top`: on live jobs, and its layout for large ones."""

import inspect
import json
import os
import pty
import re
import select
import signal
import subprocess
import sys
import termios

import pytest
from rich.console import Console

from harness import ROUNDEL, SUPPORT, assert_succeeded, time_limit
from live_jobs import counters_of, endless_job, eventually
from roundel_launcher import cli
from roundel_launcher.commands.top import display
from testbed import needs_hosts, run_on_hosts


def rows_of(text):
    return {int(row.split()[0]): row.split() for row in re.findall(r"(?m)^ *\d+ .*", text)}


# With 10 ranks, rank 2 answers for rank 3.
@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_it_marks_the_straggler_and_gets_past_a_frozen_rank(capsys, monkeypatch, transport):
    def top(status):
        outcome, text = cli.main(["top", job]), capsys.readouterr().out
        assert outcome == status, text
        return text

    def shows_straggler():
        text = top(0)
        assert re.search(r"Straggler: rank 3 on \S+; the median rank waits \d+% of the time", text)
        rows = rows_of(text)
        assert list(rows) == list(range(10))
        assert [rank for rank, row in rows.items() if "straggler" in row] == [3]
        assert all(1 < float(row[2]) <= 22 for row in rows.values())  # A step sleeps for 50 ms.
        assert r"wait for allreduce 'fc.\x1b[2Jweight'" in text

    def shows_frozen_rank():
        text = top(1)
        assert [rank for rank, row in rows_of(text).items() if "answer" in row] == [2]
        assert "No answer: rank 2 on " in text

    monkeypatch.setenv("COLUMNS", "160")
    with endless_job(10, "3", ROUNDEL_TRANSPORT=transport) as job:
        eventually(shows_straggler)
        ranks = counters_of(job)
        assert all(rank["bytes"] == 8000 * rank["finished"] for rank in ranks)
        assert all(rank["finished"] - rank["steps"] in (0, 1) for rank in ranks)
        os.kill(ranks[2]["pid"], signal.SIGSTOP)
        eventually(shows_frozen_rank)


@pytest.mark.parametrize("ending", ["q", signal.SIGTERM])
def test_in_a_terminal_it_updates_and_then_restores_the_terminal(ending):
    def read():
        return os.read(primary, 1 << 16) if select.select([primary], [], [], 0.1)[0] else b""

    primary, terminal = pty.openpty()
    before = termios.tcgetattr(terminal)
    with endless_job(2, "1") as job:
        command, env = [*ROUNDEL, "top", "-d", "0.1", job], os.environ | {"TERM": "xterm"}
        top = subprocess.Popen(command, env=env, stdin=terminal, stdout=terminal)
        with time_limit(top, 60):
            shown = b""
            while len(set(re.findall(rb"step (\d+),", shown))) < 3:
                assert top.poll() is None
                shown += read()
            os.write(primary, b"q") if ending == "q" else top.send_signal(ending)
            while top.poll() is None:
                read()
    assert top.returncode == 0
    assert termios.tcgetattr(terminal) == before
    os.close(terminal)
    os.close(primary)


def test_it_needs_no_unicode():
    def shows_a_bar():
        env = os.environ | {"PYTHONIOENCODING": "ascii", "COLUMNS": "60"}
        top = subprocess.run([*ROUNDEL, "top", job], env=env, capture_output=True, timeout=60)
        assert top.returncode == 0 and b"##" in top.stdout, top

    with endless_job(2, "1") as job:
        eventually(shows_a_bar)


def test_without_a_job_it_says_so(capsys):
    assert cli.main(["top", "0123abcd"]) == 2
    assert "you have no job named '0123abcd' on this host" in capsys.readouterr().err


@needs_hosts
def test_a_host_without_rank_0_watches_and_records_the_whole_job(tmp_path):
    watcher = f"""
    import subprocess, sys
    sys.path.insert(0, {str(SUPPORT)!r})
    from live_jobs import counters_of, endless_job
    with endless_job(3, "0", "-H", "node2:2,node1:1") as job:
        print("hosts", *(rank["host"] for rank in counters_of(job)), flush=True)
        subprocess.run({ROUNDEL} + ["timeline", "-s", "1", "-o", {str(tmp_path / "t.json")!r}])
    """
    result = run_on_hosts(2, [sys.executable, "-c", inspect.cleandoc(watcher)])
    assert_succeeded(result)
    assert "hosts node2 node2 node1" in result.stdout
    events = json.loads((tmp_path / "t.json").read_text())
    assert {event["pid"] for event in events if event["name"] == "STEP"} == {0, 1, 2}


def large_job(size, stragglers, silent):
    def rank(number):
        identity = {
            "rank": number,
            "host": f"node{number // 8:03}",
            "answered": number not in silent,
        }
        if number in silent:
            return identity
        return identity | {
            "is_straggler": number in stragglers,
            "waiting_share": 0.01 if number in stragglers else 0.4,
            "uptime_seconds": 4e5,
            "steps": 1_234_567,
            "steps_per_second": 3.2,
            "operations_per_second": 38.4,
            "bytes_per_second": 2.4e9,
            "operations": [],
        }

    ranks = list(map(rank, range(size)))
    return {"job": "5f3a9c1e", "size": size, "command": ["python", "train.py"], "ranks": ranks}


@pytest.mark.parametrize(("width", "height"), [(80, 24), (120, 40), (200, 60)])
@pytest.mark.parametrize("size", [1000, 1024, 4096])
def test_a_large_job_fits_one_screen_with_its_problems_first(width, height, size):
    console = Console(width=width, height=height)
    with console.capture() as capture:
        console.print(display.render([large_job(size, range(600, 608), [977])], width, height))
    text = capture.get()
    assert len(text.splitlines()) <= height
    assert "Straggler: ranks 600-607 on node075; the median rank waits 40% of the time" in text
    assert "No answer: rank 977 on node122" in text
    assert re.findall(r"(?m)^ *(\d+) +node", text)[:3] == ["977", "600", "601"]
    lines = re.findall(r"(?m)^ *(\d+) ([▁-█S?]+)$", text)
    per_cell = int(lines[1][0]) // len(lines[0][1])
    cells = "".join(cells for _, cells in lines)
    assert (len(cells), cells.index("S"), cells.index("?")) == (
        size // per_cell,
        600 // per_cell,
        977 // per_cell,
    )


@pytest.mark.parametrize("width", [32, 40, 48, 60, 72])
def test_a_narrow_window_keeps_the_main_figures_whole(width):
    console = Console(width=width)
    with console.capture() as capture:
        console.print(display.render([large_job(3, [1], [])], width, 24))
    assert {"3.20", "1%", "straggler"} <= set(rows_of(capture.get())[1])
