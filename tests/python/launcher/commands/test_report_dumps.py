"""`roundel report` on dumps that are written here, for cases that a small job cannot show."""

import json
import random

import pytest

from roundel_launcher import cli

TIME = 1_767_225_600_000_000


def operation(name, seq=None, **more):
    record = {"set": "2", "op": "allreduce", "name": name, "dtype": "float32", "shape": [4]}
    record |= {"state": "pending"} if seq is None else {"state": "done", "seq": seq}
    return record | more


def mismatched(name, seq, **more):
    return operation(name, seq, state="failed", error="mismatch", **more)


def failure(code, message, delay=0, **more):
    return {"code": code, "message": message, "time": TIME + delay} | more


def write_job(folder, ranks, job="j", size=None, sets=None, failures=None, **more):
    """`ranks` has each rank's operations, or None for one that left no dump."""
    size = size or len(ranks)
    for rank, operations in enumerate(ranks):
        if operations is None:
            continue
        listed = []
        for index, (key, members) in enumerate((sets or {"2": [*range(size)]}).items()):
            numbers = [each.get("seq", -1) for each in operations if each["set"] == key]
            matched = max(numbers, default=-1) + 1
            if rank in members:
                listed.append({"set": key, "id": index, "ranks": members, "matched": matched})
        dump = {"format": "roundel-dump", "version": 1, "job": job, "rank": rank, "size": size}
        dump |= {"host": f"node{rank}", "pid": 100 + rank, "time": TIME, "dropped": 0}
        dump |= {"failure": (failures or {}).get(rank), "sets": listed, "operations": operations}
        (folder / f"{job}.rank-{rank}.json").write_text(json.dumps(dump | more))


@pytest.fixture
def report(tmp_path, capsys):
    def run(*flags, status=0):
        assert cli.main(["report", str(tmp_path), *flags]) == status
        captured = capsys.readouterr()
        return captured.err if status else captured.out

    return run


def test_names_in_another_order_are_no_difference(tmp_path, report):
    a, b = operation("a", 0), operation("b", 1)
    x, y = operation("x"), operation("y")
    write_job(tmp_path, [[a, b, x, y], [b, a, y, x]])
    text = report()
    assert "Last completed by all: #1, allreduce 'b'" in text
    assert "First difference" not in text


@pytest.mark.parametrize(
    ("instead", "kind"),
    [([], "."), (["typo"], "; the names differ."), (["b"], "; the order differs")],
)
def test_what_the_absent_rank_does_tells_the_kind(tmp_path, report, instead, kind):
    past = [operation("a", 0), operation("b", 1)]
    most = [*past, operation("a")]
    write_job(tmp_path, [[*past, *map(operation, instead)], most, most])
    text = report()
    assert f"allreduce 'a' is missing on rank 0{kind}" in text
    assert "ranks 1, 2: submitted allreduce 'a' of float32 [4]" in text


def test_ranks_that_wait_in_different_sets(tmp_path, report):
    ranks = [[operation("x")], [operation("y", set="3")], [operation("x")]]
    write_job(tmp_path, ranks, sets={"2": [0, 1, 2], "3": [0, 1]})
    text = report()
    assert "'x' is missing on rank 1; the ranks wait in different sets" in text
    assert "rank 1: submitted allreduce 'y' of float32 [4] in process set 1 (ranks 0, 1)" in text


@pytest.mark.parametrize(
    ("other", "trait"),
    [
        ({"shape": [5]}, "shape"),
        ({"dtype": "int32"}, "dtype"),
        ({"op": "broadcast"}, "operation"),
        ({"reduce": "max"}, "reduce op"),
    ],
)
def test_a_mismatch_names_what_differs(tmp_path, report, other, trait):
    write_job(tmp_path, [[mismatched("w", 0)], [mismatched("w", 0, **other)]])
    assert f"First difference: #0, in the {trait}." in report()


def test_swapped_unnamed_operations_are_a_matter_of_order(tmp_path, report):
    one = [mismatched("", 0), mismatched("", 1, shape=[9])]
    other = [mismatched("", 0, shape=[9]), mismatched("", 1)]
    write_job(tmp_path, [one, other])
    assert "First difference: #0, in the order." in report()


def test_rows_of_an_allgather_may_differ(tmp_path, report):
    ranks = [[operation("g", 0, op="allgather", shape=[n, 3], state="running")] for n in (1, 2)]
    write_job(tmp_path, ranks)
    text = report()
    assert "Matched, but not completed by ranks 0, 1: #0" in text
    assert "First difference" not in text


def test_a_rank_that_has_not_learned_of_a_match_is_not_ahead(tmp_path, report):
    done = [operation("", 0), operation("", 1)]
    write_job(tmp_path, [done, [done[0], operation("")]])
    text = report()
    assert "Last completed by all: #0" in text
    assert "not completed by rank 1: #1" in text
    assert "missing" not in text


def test_a_joined_rank_is_not_missing(tmp_path, report):
    join = {"set": "2", "op": "join", "name": "", "state": "pending"}
    write_job(tmp_path, [[join], [operation("")], []])
    text = report()
    assert "an unnamed allreduce is missing on rank 2." in text
    assert "rank 0: joined" in text


def test_rings_that_wrapped_at_different_places_are_aligned(tmp_path, report):
    past = [operation("", seq) for seq in range(5000, 5010)]
    write_job(tmp_path, [[*past[3:], operation("")], past], dropped=5000)
    text = report()
    assert "Last completed by all: #5009" in text
    assert "missing on rank 1." in text


def test_the_larger_side_of_a_partition_is_believed(tmp_path, report):
    def silence(of, to, delay):
        text = f"rank {of} (node{of}, pid 1) has sent rank {to} no heartbeat for 30 s"
        return failure("peer_lost", text, delay=delay)

    failures = {0: silence(1, 0, 0), 1: silence(2, 1, -5000), 2: silence(1, 2, 1000)}
    write_job(tmp_path, [[operation("a")]] * 3, failures=failures)
    assert "saw it:\n  rank 1 (node1, pid 1) has sent rank 0 no heartbeat" in report()


def test_the_first_cause_does_not_depend_on_the_clocks(tmp_path, report):
    failures = {
        0: failure("peer_lost", "rank 2 has failed", delay=-9000),
        1: failure("device", "rank 2 reports: a fault", delay=-5000, heard=True),
        2: failure("device", "a fault"),
    }
    write_job(tmp_path, [[operation("a")]] * 3 + [None], failures=failures)
    text = report()
    assert "First cause: rank 2 (node2, pid 102) failed.\n  a fault" in text
    assert "No dump from rank 3." in text
    assert "'a' waits for rank 3, with no dump" in text


def test_1024_ranks_get_a_short_answer(tmp_path, report):
    ranks = [
        None if rank % 7 == 3 else [operation("a", 0), operation(f"loss.{rank}")]
        for rank in range(1024)
    ]
    write_job(tmp_path, ranks)
    text = report()
    assert "the names differ" in text
    assert len(text.splitlines()) < 25
    assert len(text) < 2000


def test_the_latest_of_several_jobs_is_explained(tmp_path, report):
    write_job(tmp_path, [[operation("early", 0)]], job="z")
    write_job(tmp_path, [[operation("late", 0)]] * 2, job="a", time=TIME + 10**6)
    text = report()
    assert "'late'" in text and "'early'" not in text and "z: 1 rank" in text
    assert "'early'" in report("--job", "z")
    assert "no dumps of job y, only of a, z" in report("--job", "y", status=2)


def test_a_damaged_file_is_named_and_left_out(tmp_path, report):
    write_job(tmp_path, [[operation("a", 0)]] * 2)
    file = tmp_path / "j.rank-1.json"
    file.write_text(file.read_text()[:150])
    text = report()
    assert "#0, allreduce 'a'" in text
    assert f"{file}: it is cut off" in text


def test_no_dumps_and_newer_dumps_are_errors(tmp_path, report):
    assert "holds no dumps" in report(status=2)
    write_job(tmp_path, [[]], version=2)
    assert "version 2, but this Roundel reads up to version 1" in report(status=2)


def test_names_cannot_control_the_terminal(tmp_path, report):
    write_job(tmp_path, [[operation("\x1b[2J\n\u202e\ud800é", 0)]])
    assert r"'\x1b[2J\n\u202e\ud800é'" in report()


def test_any_value_may_be_damaged(tmp_path, capsys):
    ranks = [[operation("a", 0), mismatched("b", 1, shape=[n]), operation(f"c{n}")] for n in (1, 2)]
    write_job(tmp_path, ranks, failures={1: failure("peer_lost", "gone")})
    file = tmp_path / "j.rank-1.json"
    valid, chance = file.read_text(), random.Random(1)
    for _ in range(100):
        dump = json.loads(valid)
        record = chance.choice([dump, dump["failure"], *dump["sets"], *dump["operations"]])
        record[chance.choice([*record])] = chance.choice([None, -1, 10**30, "x", [], [[]], {}, 0.5])
        file.write_text(json.dumps(dump))
        status = cli.main(["report", str(tmp_path)])
        out, err = capsys.readouterr()
        assert "Process set" in out if status == 0 else "version" in err
