"""Bytes go into a rank and come out of it unchanged, and foreign text stays text."""

import ast
import os
import shutil
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import ROUNDEL, needs_mpi, needs_mpich, path_with_mpich, run_command
from roundel_launcher.common.lines import TerminalLines
from testbed import HOSTS, needs_hosts

WORDS = [b"", b":", b"--", b"-np", b"--mca", b"a", b"b", b"\xff\xfe", b"a\nb", b"'", b"$x", b""]
ODD = {
    b"a.b": b"dotted",
    b"with space": b"\xff\n'",
    b"1st\xe9": b"",
    b"": b"nameless",
    b"IFS": b"x",
    b"OPTIND": b"7",
    b"PS1": b"?",
    b"word": b"the user's",
    b"PYTHONINSPECT_": b"=",
}
# /proc has them as they were before Python touched them.
SHOW = "print([open(f'/proc/self/{name}', 'rb').read() for name in ('cmdline', 'environ')])"


@pytest.mark.parametrize("host", ["localhost", pytest.param("node2", marks=needs_hosts)])
@pytest.mark.parametrize(
    "way",
    ["--no-mpi", pytest.param("open", marks=needs_mpi), pytest.param("mpich", marks=needs_mpich)],
)
def test_arguments_and_variables_arrive_exactly(host, way, tmp_path):
    path = path_with_mpich(tmp_path) if way == "mpich" else os.environ["PATH"]
    variables = ODD | {b"PATH": os.fsencode(path), b"LANG": b"C"}
    kept = [f"{k}={v}" for k, v in os.environ.items() if k in ("HOME", "LD_LIBRARY_PATH")]
    start = [shutil.which("env"), "-i", *kept, *(k + b"=" + v for k, v in variables.items())]
    flags = ["-np", "1", "-H", host, *["--no-mpi"] * (way == "--no-mpi")]
    command = [*start, *ROUNDEL, "run", *flags, sys.executable, "-c", SHOW, *WORDS]
    around = [] if host == "localhost" else [HOSTS]
    result = run_command([*around, *map(os.fsdecode, command)])
    assert result.returncode == 0, result.stderr
    arguments, block = ast.literal_eval(result.stdout.removeprefix("[0]<stdout>:"))
    assert arguments.split(b"\0")[3:-1] == WORDS
    seen = dict(entry.split(b"=", 1) for entry in block.split(b"\0")[:-1])
    assert {name: seen.get(name) for name in ODD} == ODD
    assert not seen.keys() & {b"LC_CTYPE", b"LD_PRELOAD", b"TMPDIR", b"ROUNDEL_MPI_STUBS"}


def test_a_rank_starts_with_no_signal_blocked_or_ignored_and_no_stray_file():
    script = "grep '^Sig[BI]' /proc/self/status; ls /proc/$$/fd"
    direct = run_command(["sh", "-c", script]).stdout
    launched = run_command([*ROUNDEL, "run", "-np", 1, "--no-mpi", "sh", "-c", script]).stdout
    assert launched.replace("[0]<stdout>:", "") == direct


@given(st.lists(st.text("ab\r\n", max_size=6).map(str.encode)), st.booleans())
def test_lines_do_not_depend_on_how_the_bytes_arrive(pieces, keeps_states):
    in_pieces, at_once = TerminalLines(keeps_states), TerminalLines(keeps_states)
    lines = [line for piece in pieces for line in in_pieces.add(piece)]
    assert lines == at_once.add(b"".join(pieces))
    assert in_pieces.unfinished == at_once.unfinished


@pytest.mark.timeout(60)
@pytest.mark.parametrize("keeps_states", [False, True])
def test_output_takes_linear_time(keeps_states):
    lines = TerminalLines(keeps_states)
    assert lines.add(b"x" + b"\r" * 1_000_000 + b"\n") == [b"x\r"]
    assert not any(lines.add(b"y") for _ in range(500_000))
    assert lines.add(b"\rz\n") == [b"y" * 500_000] * keeps_states + [b"z"]


@pytest.mark.parametrize("program", ["echo once", "yes"])
@pytest.mark.parametrize(
    ("redirection", "reason"), [(">/dev/full", "No space left"), (">&-", "Bad file descriptor")]
)
def test_output_that_cannot_be_written_fails_the_job(program, redirection, reason):
    launcher = [*ROUNDEL, "run", "-np", 1, "--no-mpi", *program.split()]
    result = run_command(["sh", "-c", f'exec "$@" {redirection}', "sh", *launcher])
    assert result.returncode == 1
    assert f"roundel: cannot write to standard output: {reason}" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("redirection", ["2>&-", "<&-", "2>/dev/full"])
def test_other_closed_streams_do_no_harm(redirection):
    launcher = [*ROUNDEL, "run", "-np", 1, "sh", "-c", "cat; echo warning >&2; echo done"]
    result = run_command(["sh", "-c", f'exec "$@" {redirection}', "sh", *launcher])
    assert (result.returncode, result.stdout) == (0, "[0]<stdout>:done\n")


@pytest.mark.parametrize(
    ("ssh", "cause"),
    [
        (r"printf '\033]0;title\007 denied\n' >&2; exit 255", r"\x1b]0;title\x07 denied"),
        (r"printf 'roundel-agent \033[2J\377\n'; cat >/dev/null", r"it has Roundel \x1b[2J"),
        ("echo roundel-agent $VERSION; echo '[1]'; exec sleep 100", "something besides Roundel"),
    ],
    ids=["ssh", "version", "noise"],
)
def test_what_another_host_says_is_shown_as_text(ssh, cause, tmp_path):
    (tmp_path / "ssh").write_text(f"#!/bin/sh\n{ssh}\n")
    (tmp_path / "ssh").chmod(0o755)
    version = subprocess.check_output([*ROUNDEL, "--version"], text=True, timeout=60).strip()
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "VERSION": version}
    flags = ["--no-mpi", "-np", 1, "-H", "ada@localhost"]
    result = run_command([*ROUNDEL, "run", *flags, "true"], env=variables)
    assert cause in result.stderr and "\x1b" not in result.stderr
