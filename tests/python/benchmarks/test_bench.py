"""roundel-bench checks its own results, and so does its MPI baseline."""

import json
import sys

import pytest

from harness import ROUNDEL, assert_succeeded, needs_mpi, run_command

BENCH = [sys.executable, "-m", "roundel_launcher.bench"]
COLLECTIVES = "allreduce allgather broadcast alltoall reducescatter reduce gather scatter sendrecv"


def bench(ranks, *flags, launch=("--no-mpi",)):
    done = run_command([*ROUNDEL, "run", "-np", ranks, *launch, *BENCH, "-n", 2, "-w", 1, *flags])
    assert_succeeded(done)
    return done.stdout


def rows_of(output):
    return json.loads(output[output.index("{") :])["rows"]


@pytest.mark.parametrize("library", ["roundel", pytest.param("mpi", marks=needs_mpi)])
@pytest.mark.parametrize("collective", COLLECTIVES.split())
def test_every_collective_gives_right_answers(collective, library):
    flags = ["--collective", collective, "-b", "12", "-e", "1M", "-f", "256", "-r", "1", "--json"]
    output = (
        bench(3, *flags)
        if library == "roundel"
        else bench(3, *flags, "--baseline", "mpi", launch=())
    )
    rows = rows_of(output)
    assert [row["size"] for row in rows] == [12, 3072, 786432]
    for row in rows:
        assert row["out_of_place"]["wrong"] == 0
        assert (
            row["in_place"] is None if collective == "sendrecv" else row["in_place"]["wrong"] == 0
        )


@pytest.mark.parametrize(("dtype", "op"), [("half", "avg"), ("bfloat16", "max"), ("INT8", "prod")])
def test_types_ops_and_bandwidths(dtype, op):
    (row,) = rows_of(bench(3, "-b", "6K", "-e", "6K", "-d", dtype, "-o", op, "--json"))
    result = row["in_place"]
    assert result["wrong"] == 0
    assert result["algbw_gbs"] == pytest.approx(6144 / result["time_us"] / 1e3)
    assert result["busbw_gbs"] == pytest.approx(result["algbw_gbs"] * 4 / 3)


def test_the_table_has_the_columns_of_nccl_tests():
    lines = [line.split()[1:] for line in bench(2, "-b", "4K", "-e", "4K").splitlines()]
    assert [
        "size",
        "count",
        "type",
        "redop",
        "root",
        *["time", "algbw", "busbw", "#wrong"] * 2,
    ] in lines
    assert lines[-2][:5] == ["4096", "1024", "float32", "sum", "-1"] and len(lines[-2]) == 13


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["-b", "2M", "-e", "1M"], "-b is larger than -e"),
        (["-d", "quad"], "quad"),
        (["-r", "1"], "the root is 1"),
    ],
)
def test_bad_flags_are_named(flags, complaint):
    done = run_command([*BENCH, *flags])
    assert done.returncode != 0 and complaint in done.stderr
