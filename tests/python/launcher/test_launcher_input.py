"""The launcher's flags and host lists as people type them, and its choice of a network."""

import pytest

from harness import ROUNDEL, assert_succeeded, run_command
from roundel_launcher.agent.messages import Endpoint
from roundel_launcher.cli.run_flags import mark_program
from roundel_launcher.common import hosts
from roundel_launcher.common.errors import LaunchError
from roundel_launcher.common.hosts import Host
from roundel_launcher.common.interfaces import Address
from roundel_launcher.network.routes import find_routes


def read(tmp_path, content):
    (tmp_path / "hosts").write_bytes(content)
    return list(hosts.read_file(str(tmp_path / "hosts")).items())


@pytest.mark.parametrize(
    "content",
    [
        b"a slots=2\nb slots=1\n",
        b"a:2\nb:1",
        b"\xef\xbb\xbf# caf\xe9\r\n\r\n  a\tslots=2  # fast\r\n#c\r\nb\r\n",
        b"a SLOTS = 2 max_slots=8\rb Max-Slots=1\r",
        b"a\nb\na\n",
        b"a : 2\nb: 1\n",
        b"a\xc2\xa0cpu=2\nb count=1\n",
    ],
)
def test_host_files(content, tmp_path):
    assert read(tmp_path, content) == [(Host("a"), 2), (Host("b"), 1)]


def test_users_ports_and_addresses(tmp_path):
    content = b"me@a.b-c_d port=2222\n10.0.0.1:3\nfd00::1 slots=2\nme@[FD00:0::2]:4\nfe80::1%eth0"
    assert read(tmp_path, content) == [
        (Host("a.b-c_d", "me", 2222), 1),
        (Host("10.0.0.1"), 3),
        (Host("fd00::1"), 2),
        (Host("fd00::2", "me"), 4),
        (Host("fe80::1%eth0"), 1),
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"b slots=four", "slots is 'four'"),
        (b"b:-1", "slots is '-1'"),
        (b"b:", "slots is ''"),
        (b"b slots=" + b"9" * 5000, "up to 65535"),
        (b"b 4", "'4' is none of"),
        (b"b gpus=4", "'gpus=4' is none of"),
        (b"b:2 slots=3", "slots is given twice"),
        (b"b slots=4 max_slots=2", "more than max_slots=2"),
        (b"slots=4", "neither a host name nor an address"),
        (b"-oPort", "neither a host name nor an address"),
        (b"b;c", "neither a host name nor an address"),
        (b"-l@b", "not a user name"),
        ("b".encode("utf-16"), "in UTF-8"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_line_is_named(line, cause, tmp_path):
    with pytest.raises(LaunchError, match=f"hosts, line 3: .*{cause}"):
        read(tmp_path, b"a\n\n" + line)


@pytest.mark.parametrize(
    ("path", "cause"),
    [("/dev/null", "names no host"), ("/dev/zero", "longer than 1 MiB"), ("/", "cannot read")],
)
def test_files_that_are_no_host_files(path, cause):
    with pytest.raises(LaunchError, match=cause):
        hosts.read_file(path)


@pytest.mark.parametrize("text", ["a:2,b:1", " a:2, b,", "a,b,a", "a : 2 b: 1"])
def test_host_lists(text):
    assert list(hosts.parse_list(text).items()) == [(Host("a"), 2), (Host("b"), 1)]


def test_ranks_fill_the_hosts_in_order():
    slots = hosts.parse_list("a:2,b:0,c:4,d:1")
    assert hosts.place(3, slots) == {Host("a"): [0, 1], Host("c"): [2]}
    with pytest.raises(LaunchError, match="-np is 8, but the hosts have only 7 slots"):
        hosts.place(8, slots)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("-np 2 -H a:2 p -host x", "-np 2 -H a:2 -- p -host x"),
        ("--bind p --bind cores", "--bind -- p --bind cores"),
        ("--bind none --no-mpi -np=2 --ports=1 p", "--bind=none --no-mpi -np=2 --ports=1 -- p"),
        ("--log-level info -- p", "--log-level info -- p"),
    ],
)
def test_where_the_program_starts(typed, meant):
    assert mark_program(["run", *typed.split()]) == ["run", *meant.split()]


def test_bind_and_output_files_on_this_host(tmp_path):
    flags = ["--no-mpi", "-np", 11, "-H", "localhost:11", "--output-filename", tmp_path, "--bind"]
    result = run_command([*ROUNDEL, "run", *flags, "printenv", "ROUNDEL_BIND"])
    assert_succeeded(result)
    assert result.stdout.count("<stdout>:cores\n") == 11
    assert (tmp_path / "rank.03/stdout").read_text() == "cores\n"
    assert (tmp_path / "rank.10/stderr").read_text() == ""


def endpoint(name, *addresses):
    return Endpoint(name, [Address(nic, ip, 24, speed) for nic, ip, speed in addresses], 1, name)


@pytest.mark.parametrize(
    ("iface", "dead", "chosen"),
    [
        ("", (), ["ib0", "ib1"]),
        ("", ("10.2.0.2",), ["eth0", "eno1"]),
        ("", ("10.2.0.2", "10.1.0.1"), ["ib0", "eno1"]),
        ("10.1.0.0/16,ib*", (), ["eth0", "eno1"]),
        ("^ib*", (), ["eth0", "eno1"]),
    ],
)
def test_the_fastest_subnet_that_works_is_chosen(iface, dead, chosen):
    endpoints = [
        endpoint("a", ("eth0", "10.1.0.1", 1000), ("ib0", "10.2.0.1", 100_000)),
        endpoint("b", ("ib1", "10.2.0.2", 100_000), ("eno1", "10.1.0.2", 1000)),
    ]

    def prober(targets, _):
        return [["no answer" * (target.ip in dead) for target in own] for own in targets]

    assert [route[0].interface for route in find_routes(endpoints, iface, prober)] == chosen


def test_a_host_that_is_late_to_listen_is_probed_again():
    endpoints = [
        endpoint("a", ("eth0", "10.1.0.1", 1000)),
        endpoint("b", ("eth0", "10.1.0.2", 1000)),
    ]
    problems = iter(["Connection refused", ""])

    def prober(targets, _):
        problem = next(problems)
        return [[problem] * len(own) for own in targets]

    assert [route[0].ip for route in find_routes(endpoints, "", prober)] == ["10.1.0.1", "10.1.0.2"]
