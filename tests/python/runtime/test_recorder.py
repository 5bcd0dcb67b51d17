"""The flight recorder and the counters."""

import json
import os
import signal
import stat
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import roundel.numpy as rd
from harness import on_ranks, run_command, run_on_ranks, run_script


def dumped(folder):
    return json.loads(Path(rd.dump_recorder(folder)).read_bytes())


def dumps_in(folder):
    dumps = [json.loads(path.read_bytes()) for path in Path(folder).glob("*.json")]
    return {dump["rank"]: dump for dump in dumps}


def without_times(operation):
    assert operation["submitted"] <= operation.get("ended", operation["submitted"])
    assert abs(operation["submitted"] / 1e6 - time.time()) < 300
    return {key: value for key, value in operation.items() if key not in ("submitted", "ended")}


@on_ranks(2, transports=("shm", "tcp"))
def test_a_dump_describes_each_operation(tmp_path):
    awkward = 'a "name"\\\n\x00é'
    rd.allreduce(np.ones((3, 1, 2, 1, 2), np.float16), name=awkward, op=rd.Max)
    rd.broadcast(np.ones(5), root_rank=1)
    with pytest.raises(rd.RoundelInternalError) as refusal:
        rd.allreduce(np.ones(1 + rd.rank()), name="x" + "é" * 200)
    second = rd.add_process_set([1])
    if rd.rank() == 1:
        rd.barrier(process_set=second)
        rd.send(np.ones(1), 0)
    else:
        rd.receive(np.ones(1), 1)

    dump = dumped(tmp_path / "made" / "here")
    assert (dump["format"], dump["version"], dump["failure"]) == ("roundel-dump", 1, None)
    assert (dump["rank"], dump["size"], dump["pid"]) == (rd.rank(), 2, os.getpid())
    reduced, broadcast, refused, added, *rest = map(without_times, dump["operations"])
    world = dump["sets"][0]
    assert (world["id"], world["ranks"], world["matched"]) == (0, [0, 1], 4)
    assert reduced == {
        **{"set": world["set"], "seq": 0, "op": "allreduce", "name": awkward, "state": "done"},
        **{"dtype": "float16", "shape": [3, 1, 2, 1, 2], "tensors": 1, "bytes": 24},
        **{"device": "cpu", "reduce": "max"},
    }
    assert (broadcast["op"], broadcast["root"], broadcast["seq"]) == ("broadcast", 1, 1)
    assert (refused["state"], refused["error"], refused["seq"]) == ("failed", "mismatch", 2)
    assert refused["message"] in str(refusal.value)
    assert refused["name"] == "x" + "é" * 127 + "\ufffd"  # Truncated inside a character.
    assert added["op"] == "add_process_set"
    assert (rest[-1]["set"], rest[-1]["op"]) == ("1>0", ("receive", "send")[rd.rank()])
    if rd.rank() == 1:
        (own,) = (one for one in dump["sets"] if one["set"] == rest[0]["set"])
        assert (own["id"], own["ranks"]) == (second.process_set_id, [1])


@on_ranks(2, transports=("shm",))
def test_members_number_operations_alike_whatever_their_order(tmp_path):
    names = ["a", "b", "c"][:: 1 if rd.rank() == 0 else -1]
    for handle in [rd.allreduce_async(np.ones(2), name=name) for name in names]:
        rd.synchronize(handle)
    if rd.rank() == 0:
        rd.allreduce(np.ones(2), name="alone")
    rd.join()
    for _ in range(20):  # These take the eager path if both ranks are on time.
        rd.allreduce_(np.ones(2), name="last")
    operations = dumped(tmp_path)["operations"]
    assert [operation["name"] for operation in operations[:3]] == names
    numbers = {one["name"]: one["seq"] for one in operations if one["name"] != "alone"}
    assert rd.allgather_object(numbers) == [numbers, numbers]
    # In a process that has had optimizers, a join ends by comparing their steps.
    assert numbers["last"] == 3 + 1 + 1 + ("optimizer.steps" in numbers) + 19


@on_ranks(2, transports=("shm",))
def test_the_last_2000_are_kept_and_so_is_an_older_one_that_is_stuck(tmp_path):
    stuck = rd.allreduce_async(np.ones(2), name="stuck") if rd.rank() == 0 else None
    for first in range(0, 2500, 500):
        names = map(str, range(first, first + 500))
        for handle in [rd.allreduce_async(np.ones(2), name=name) for name in names]:
            rd.synchronize(handle)
    dump = dumped(tmp_path)
    rd.barrier()
    rd.synchronize(rd.allreduce_async(np.ones(2), name="stuck") if stuck is None else stuck)
    expected = [("stuck", "pending")] * (rd.rank() == 0)
    expected += [(str(number), "done") for number in range(500, 2500)]
    assert [(one["name"], one["state"]) for one in dump["operations"]] == expected
    assert dump["dropped"] == 500


def test_the_default_folder_is_private_and_made_only_for_a_dump(tmp_path):
    def body():
        assert list(tmp_path.iterdir()) == []
        path = Path(rd.dump_recorder())
        job = json.loads(path.read_bytes())["job"]
        # A process's later runtimes add a suffix to the launch's id, and share its folder.
        launch = job.partition("-")[0]
        assert path == tmp_path / f"roundel-{launch}" / f"{job}.rank-0.json"
        assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700

        path.parent.rename(tmp_path / "elsewhere")
        path.parent.symlink_to(tmp_path / "elsewhere")
        with pytest.raises(rd.RoundelInternalError, match="not this user's folder"):
            rd.dump_recorder()
        with pytest.raises(rd.RoundelInternalError, match=r"cannot make the folder .*: Not a dir"):
            rd.dump_recorder(path / "below")

    run_on_ranks(1, body, settings={"TMPDIR": str(tmp_path), "ROUNDEL_DUMP_DIR": ""})


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_survivors_dump_when_a_rank_is_killed_even_one_that_makes_no_call(tmp_path, transport):
    source = """
    import os, pathlib, signal, time, numpy as np, roundel.numpy as rd
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    rd.init()
    rd.allreduce(np.ones(2), name="first")
    rd.barrier()
    if rd.rank() == 2:
        time.sleep(0.2)
        os.kill(os.getpid(), 9)
    if rd.rank() == 0:
        try:
            rd.allreduce(np.ones(2), name="second")
        except rd.RoundelInternalError:
            pass
    while len(list(pathlib.Path(os.environ["ROUNDEL_DUMP_DIR"]).glob("*.json"))) < 2:
        time.sleep(0.02)
    os._exit(0)
    """
    env = {"ROUNDEL_DUMP_DIR": str(tmp_path), "ROUNDEL_TRANSPORT": transport}
    result = run_script(3, source, "--no-mpi", env=env)
    dumps = dumps_in(tmp_path)
    assert sorted(dumps) == [0, 1], result
    for dump in dumps.values():
        assert dump["failure"]["code"] == "peer_lost"
        assert "rank 2" in dump["failure"]["message"]
    assert not dumps[0]["failure"]["heard"]
    assert [one["name"] for one in dumps[0]["operations"]] == ["first", "", "second"]
    assert [one["name"] for one in dumps[1]["operations"]] == ["first", ""]


def test_a_mismatch_leaves_dumps_only_if_the_program_ends_on_it(tmp_path):
    def disagree(goes_on):
        with pytest.raises(rd.RoundelInternalError):
            rd.allreduce(np.ones(1 + rd.rank()), name="weights")
        if goes_on:
            rd.barrier()

    run_on_ranks(2, lambda: disagree(True), settings={"ROUNDEL_DUMP_DIR": str(tmp_path)})
    assert dumps_in(tmp_path) == {}
    run_on_ranks(2, lambda: disagree(False), settings={"ROUNDEL_DUMP_DIR": str(tmp_path)})
    assert [dump["failure"]["code"] for dump in dumps_in(tmp_path).values()] == ["mismatch"] * 2


@on_ranks(2, transports=("shm", "tcp"))
def test_stats_count_operations_bytes_and_time():
    began = time.monotonic()
    assert rd.stats()["operations"] == 0
    for _ in range(10):
        rd.allreduce_(np.ones(4, np.float32))
    rd.grouped_allreduce([np.ones(100), np.ones(200)])
    rd.allgather(np.ones(1 + rd.rank(), np.int8))
    with pytest.raises(rd.RoundelInternalError):
        rd.broadcast(np.ones(1), root_rank=rd.rank())
    late = rd.allreduce_async(np.ones(1), name="late") if rd.rank() == 0 else None
    assert rd.stats()["in_flight"] == (rd.rank() == 0)
    rd.barrier()
    if late is None:
        time.sleep(0.2)
        late = rd.allreduce_async(np.ones(1), name="late")
    rd.synchronize(late)

    stats, elapsed = rd.stats(), time.monotonic() - began
    assert stats["by_collective"]["allreduce"] == {"operations": 12, "bytes": 160 + 2400 + 8}
    assert stats["by_collective"]["allgather"] == {"operations": 1, "bytes": 1 + rd.rank()}
    assert (stats["operations"], stats["failures"], stats["in_flight"]) == (14, 1, 0)
    assert (stats["bytes"], stats["transfers"]) == (2569 + rd.rank(), 14)
    assert stats["rounds"] >= 15
    assert 0 < stats["transfer_seconds"] + stats["waiting_seconds"] < elapsed
    if rd.rank() == 0:
        assert stats["waiting_seconds"] > 0.1
        assert 0 < stats["blocked_seconds"] < elapsed
    else:
        assert stats["blocked_seconds"] < elapsed - 0.2


def test_sigterm_leaves_a_dump_and_still_ends_the_process(tmp_path):
    source = """
import signal, numpy as np, roundel.numpy as rd
rd.init()
rd.allreduce(np.ones(2), name="last")
signal.raise_signal(signal.SIGTERM)
"""
    result = run_command([sys.executable, "-c", source], env={"ROUNDEL_DUMP_DIR": str(tmp_path)})
    assert result.returncode == -signal.SIGTERM
    (dump,) = tmp_path.iterdir()
    assert json.loads(dump.read_text())["operations"][-1]["name"] == "last"
