"""Finding the first cause of a failed job from its events, in whatever order they arrive."""

import dataclasses
import itertools
import random
import select
import socket
import subprocess
import sys

import pytest

from roundel_launcher.agent import messages as m
from roundel_launcher.agent.cgroups import oom_kills
from roundel_launcher.agent.server import AgentServer
from roundel_launcher.driver import summary
from roundel_launcher.driver.result import NodeFailure, RunResult


def exited(code, **more):
    return m.Exited(0, code, **more)


def lost(culprit, kind="died", pid=0):
    return m.PeerLost(0, "it is gone", culprit, pid, kind)


def failed(text):
    return m.Failed(0, text)


def summary_of(result):
    return summary.render(summary.of_failure(result))


STOPPED = m.Stopped(0, is_stopped=True)


def play(histories, seed=0, runtime_rank=lambda rank: rank, step=0.001):
    """Each rank's events keep their order, and the ranks' are shuffled into each other."""
    result = RunResult({rank: f"h{rank}" for rank in range(len(histories))})
    for rank in result.ranks:
        result.record(m.Initialized(rank, runtime_rank(rank), 100 + rank), 0)
    turns = [rank for rank, history in enumerate(histories) for _ in history]
    random.Random(seed).shuffle(turns)
    events = [iter(history) for history in histories]
    for rank, now in zip(turns, itertools.count(step, step)):
        result.record(dataclasses.replace(next(events[rank]), worker=rank), now)
    return result


@pytest.mark.parametrize(
    ("history", "status", "words"),
    [
        ([exited(-11)], 139, "was killed by signal 11 (Segmentation fault)"),
        ([exited(-9, is_oom=True)], 137, "because memory ran out"),
        ([failed("KeyError: 3"), exited(5)], 5, "status 5:\nroundel:     KeyError: 3"),
        ([failed("KeyError: 3")], 1, "had this error:\nroundel:     KeyError: 3"),
        ([exited(0)], 1, "exited with status 0 while other ranks needed it"),
        ([STOPPED], 1, "froze"),
        ([], 1, "still running, but the others lost it. Rank 1 saw:\nroundel:     it is gone"),
        ([lost(0), exited(1)], 1, "the others lost it"),
    ],
)
def test_the_cause_does_not_depend_on_the_order(history, status, words):
    victim = [lost(2), failed("RuntimeError: so I give up"), exited(1)]
    histories = [[lost(1), exited(1)], victim, history, [lost(-1), exited(1)], victim]
    for seed in range(50):
        result = play(histories, seed)
        text = summary_of(result)
        assert text.startswith("roundel: the job failed: rank 2 (h2, pid 102) "), text
        assert words in text and "ranks 1, 4: lost rank 2, then exited with status 1" in text
        assert result.status() == status


def test_a_rank_that_is_held_up_on_its_way_out_has_left():
    result = play([[], [lost(0, "exited"), exited(1)]])
    assert "rank 0 (h0, pid 100) left the job while" in summary_of(result)


def test_ranks_that_recover_are_no_failure():
    assert play([[failed("a deadlock"), exited(0)], [lost(0), exited(0)]]).status() == 0


def test_an_error_that_a_rank_recovered_from_long_ago_is_not_the_cause():
    result = play([[exited(0)], [lost(0), failed("OSError: disk full"), exited(1)]], step=60)
    assert result.first_cause().rank == 1 and "disk full" in summary_of(result)


def test_a_sub_communicators_rank_is_told_by_its_pid():
    histories = [[], [], [lost(1, "exited", pid=103), exited(1)], [exited(0)]]
    assert play(histories, runtime_rank=lambda rank: rank % 2).first_cause().rank == 3


def test_a_lost_host_is_the_cause_of_what_its_ranks_are_blamed_for():
    result = play([[lost(1), exited(1)], []])
    result.node_failures.append(NodeFailure("h1", "no answer", 255, 5, is_host_lost=True))
    lines = summary_of(result).splitlines()
    assert lines[0] == "roundel: the job failed: h1: no answer"
    assert lines[-1] == "roundel: rank 1: out of reach"


@pytest.mark.parametrize(
    ("runtime_rank", "seconds", "is_named"), [(None, 1, True), (None, 60, False), (1, 1, False)]
)
def test_mpi_quits_for_a_rank_that_has_just_left_without_init(runtime_rank, seconds, is_named):
    result = play(
        [[exited(-15, is_aborted=True)], [exited(0)]], runtime_rank=lambda _: runtime_rank
    )
    result.ranks[1].released_at = 3
    result.record_mpi_quit(3 + seconds)
    result.node_failures.append(
        failure := NodeFailure("h0", "MPI's launcher exited", 5, 4 + seconds)
    )
    assert result.first_cause() is (result.ranks[1] if is_named else failure)
    assert "h0: MPI's launcher exited" in summary_of(result)
    assert result.status() == 5


def test_a_large_jobs_summary_is_short_and_only_text():
    note = m.Note(0, "dumped in /x")
    histories = [[lost(7), note, exited(1 + rank % 50)] for rank in range(1024)]
    histories[7] = [failed("\x1b[2J" + "x" * 9000 + "\nline" * 900 + "\nthe point"), exited(1)]
    text = summary_of(play(histories))
    assert len(text.splitlines()) < 55 and len(text) < 3000 and "\x1b" not in text
    assert "the point" in text and text.endswith("like these\nroundel: dumped in /x\n")


@pytest.fixture
def server():
    yield (server := AgentServer())
    server.close()


def test_the_server_skips_bad_packets_and_keeps_a_dead_ranks_last_one(server):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as rank:
        rank.connect("\0" + server.name)
        assert list(server.receive()) == []
        server.send("ended 1 101", "which is never read")
        for packet in (b"\n", b"hello", b"lost 1 x\n", b"news 1\n", b"\xff", b"failed 3\n\xc3"):
            rank.send(packet)
    assert select.select([server], [], [], 10)[0]
    assert [packet[1:] for packet in server.receive()] == [("failed", [3], "\ufffd", None)]


def test_the_server_admits_no_other_user(server):
    source = f"""if True:
        import os, socket
        os.setuid(65534)
        rank = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        rank.connect("\\0{server.name}"), rank.send(b"failed 0\\nforged")
    """
    result = subprocess.run([sys.executable, "-Sc", source], capture_output=True, timeout=60)
    if b"PermissionError" in result.stderr:
        pytest.skip("only root can become another user")
    assert result.returncode == 0, result.stderr
    assert list(server.receive()) == []


@pytest.mark.parametrize(
    ("membership", "file", "kills"),
    [
        ("0::/job", "job/memory.events", 2),
        ("0::/not/visible", "memory.events", 2),
        ("4:memory:/job\n0::/", "memory/job/memory.oom_control", 2),
        ("0::/", "job/memory.events", 0),
    ],
)
def test_the_count_of_oom_kills(membership, file, kills, tmp_path):
    counts = "oom 9\noom_kill_disable 1\noom_kill 2"
    for name, text in {"proc/self/cgroup": membership, f"sys/fs/cgroup/{file}": counts}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert oom_kills(tmp_path) == kills
