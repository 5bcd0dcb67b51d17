"""`roundel doctor` on test hosts that are broken for real."""

import json
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import roundel
import roundel_launcher
from harness import HAS_MPI, ROUNDEL
from testbed import needs_hosts, run_on_hosts

pytestmark = needs_hosts

# `on K COMMAND` runs a command on a host. `fast_network N` joins N hosts by a second NIC.
TOOLS = """
on() { pid=$(cat /run/node$1.pid); shift; nsenter -t $pid --net --mount --uts "$@"; }
limit() { prlimit --pid $(cat /run/node$1.pid) $2; }
at_login() { echo "$2" >/run/login$1; on $1 mount --bind /run/login$1 /etc/bash.bashrc; }
fast_network() {
  ip link add fast0 up type bridge
  ip addr add 10.88.0.1/24 dev fast0
  for k in $(seq 2 $1); do
    ip link add port$k up mtu 9000 master fast0 type veth peer name fast0 mtu 9000 netns node$k
    ip -n node$k addr add 10.88.0.$k/24 dev fast0
    ip -n node$k link set fast0 up
  done
}
"""


def doctor(count, damage, *flags, network=(), more=""):
    hosts = ",".join(f"node{number}" for number in range(1, count + 1)) + more
    command = shlex.join([*ROUNDEL, "doctor", "-H", hosts, *flags])
    return run_on_hosts(count, ["sh", "-ec", f"{TOOLS}{damage}\n{command}"], network=network)


class Report:
    def __init__(self, result):
        assert result.stdout, result.stderr
        self.status = result.returncode
        self.json = json.loads(result.stdout)

    def __repr__(self):
        return json.dumps(self.json["findings"], indent=1)

    def expect(self, severity, check, hosts, problem, fix):
        lines = [
            f"{f['severity']} {f['check']} {','.join(f['hosts'])}: {f['problem']} FIX {f['fix']}"
            for f in self.json["findings"]
        ]
        pattern = f"{severity} {check} {hosts}: .*{problem}.* FIX .*{fix}"
        assert any(re.match(pattern, line) for line in lines), "\n".join([pattern, *lines])

    def hosts_with_errors(self):
        errors = [f for f in self.json["findings"] if f["severity"] == "error"]
        return {host for finding in errors for host in finding["hosts"]}

    def timed_hosts(self):
        return {link["sender"] for link in self.json["links"]}


def test_a_healthy_cluster_gets_a_short_report():
    result = doctor(2, "", network=["-d", "-r", "100mbit"], more=":2")
    assert result.returncode == 0, result.stdout + result.stderr
    assert len(result.stdout.splitlines()) <= 20
    way = "through Open MPI" if HAS_MPI else ""
    for line in (
        "ok +ssh +2 hosts reached",
        "ok +network +all hosts connect through eth0 in 10.77.0.0/24, MTU 1500",
        "note +network +node1, node2: each has docker0 172.17.0.1.*\n +fix: .*=10.77.0.0/24",
        f"ok +allreduce +right on 3 ranks of 2 hosts, started {way}",
    ):
        assert re.search(f"(?m)^{line}", result.stdout), result.stdout


@pytest.fixture(scope="module")
def bad_logins():
    package = Path(roundel.__file__)
    damage = f"""
        kill $(cat /run/node2.pid)
        ssh-keygen -q -t ed25519 -N "" -f /run/other
        echo "node3 $(cat /run/other.pub)" >/run/known
        usual=$(cat /run/ssh_config)
        printf '%s\n' "Host node3 node4" "StrictHostKeyChecking yes" \
          "UserKnownHostsFile /run/known" "Host *" "$usual" >/run/ssh_config
        on 5 mount --bind /run/other.pub /run/key.pub
        on 6 mount -t tmpfs tmpfs {Path(roundel_launcher.__file__).parent}
        (cat {package}; echo '__version__ = "0.0.9"') >/run/older.py
        on 7 mount --bind /run/older.py {package}
        at_login 8 'printf "Welcome!"'
    """
    flags = ["--json", "--no-mpi"]
    return Report(doctor(8, damage, *flags, network=["-r", "100mbit"], more=",nowhere,neither"))


@pytest.mark.parametrize(
    "finding",
    [
        ("error", "ssh", "(nowhere,neither|neither,nowhere)", "name is unknown", "spelling"),
        ("error", "ssh", "node2", "refused", "start sshd"),
        ("error", "ssh", "node3", "not the one in known_hosts", "ssh-keygen -R node3"),
        ("error", "ssh", "node4", "not in known_hosts", "ssh node4"),
        ("error", "ssh", "node5", "none of your keys", "ssh-copy-id node5"),
        ("error", "software", "node6", "cannot start Roundel", "install Roundel"),
        (
            "error",
            "software",
            "node7",
            "it has Roundel 0.0.9",
            f"install Roundel {roundel.__version__}",
        ),
        ("note", "ssh", "node8", "prints 'Welcome!'", "only on a terminal"),
    ],
    ids=lambda finding: finding[3],
)
def test_each_failed_login_gets_its_own_fix(bad_logins, finding):
    bad_logins.expect(*finding)


def test_the_hosts_that_are_left_are_still_tried(bad_logins):
    assert bad_logins.status == bad_logins.json["exit_status"] == 1
    assert bad_logins.json["checks"]["allreduce"] == "ok", str(bad_logins)
    assert bad_logins.timed_hosts() == {"node1", "node8"}
    assert bad_logins.json["hosts"]["node2"] is None


@pytest.fixture(scope="module")
def bad_hosts():
    """Only the RDMA device and the GPU are made up, in sysfs."""
    damage = """
        fast_network 5
        ip -n node3 link set fast0 down
        ip -n node3 link set eth0 mtu 1400
        for k in 2 3; do ip -n node$k addr add 10.77.0.99/24 dev eth0; done
        tc -n node2 qdisc replace dev eth0 root tbf rate 10mbit burst 16kb latency 200ms
        ip -n node4 rule add ipproto tcp sport 22 lookup main priority 1
        ip -n node4 rule add prohibit ipproto tcp dport 20000-20009 priority 2
        on 2 mount -o remount,size=64m /dev/shm
        limit 3 --nofile=200
        limit 5 --fsize=1073741824
        limit 5 --memlock=65536
        on 5 mount -t tmpfs tmpfs /sys/class
        on 5 mkdir -p /sys/class/infiniband/mlx5_0
        on 5 mount -t tmpfs tmpfs /sys/bus
        on 5 sh -c 'mkdir -p $0 && echo 0x10de >$0/vendor && echo 0x030200 >$0/class' \
          /sys/bus/pci/devices/0000:17:00.0
        at_login 5 'export ROUNDEL_BIND=sockets'
    """
    flags = ["--json", "--no-mpi", "--ports", "20000-20009"]
    return Report(doctor(5, damage, *flags, network=["-r", "200mbit"]))


@pytest.mark.parametrize(
    "finding",
    [
        ("warning", "limits", "node2", "/dev/shm holds only 64 MiB", "--shm-size"),
        ("warning", "limits", "node3", "may open 200 files", "ulimit -n"),
        ("error", "limits", "node5", "limited to 1 GiB", "ulimit -f"),
        ("error", "settings", "node5", "ROUNDEL_BIND.*sockets", "login files"),
        ("warning", "rdma", "node5", "memlock is 64 KiB", "ulimit -l"),
        ("warning", "rdma", "node1,node2,node3,node4", "no RDMA device, unlike node5", "driver"),
        ("warning", "gpu", "node5", "no /dev/nvidia0", "NVIDIA driver"),
        ("error", "network", "node4", r"cannot connect to node\[1-3\], node5", "firewall"),
        ("warning", "network", "node3", "cut off from 10.88.0.0/24", r"down there: .*fast0"),
        ("warning", "network", "node3", "MTU is 1400, but 1500", "ip link set"),
        ("warning", "network", "node2,node3", "address 10.77.0.99", "its own address"),
        ("warning", "links", "node2", "slow to (and from )?node1, node3", "of this host"),
    ],
    ids=lambda finding: finding[3],
)
def test_each_fault_is_found_beside_the_others(bad_hosts, finding):
    bad_hosts.expect(*finding)


def test_only_the_hosts_at_fault_are_blamed(bad_hosts):
    assert bad_hosts.hosts_with_errors() == {"node4", "node5"}
    assert bad_hosts.timed_hosts() == {"node1", "node2", "node3"}
    capped = [k["bits_per_second"] for k in bad_hosts.json["links"] if k["sender"] == "node2"]
    assert max(capped) < 12e6


def _hanging_login():
    command = shlex.join([*ROUNDEL, "doctor", "-H", "node2", "--json", "--timeout", "1"])
    return Report(run_on_hosts(2, ["sh", "-ec", f"{TOOLS}at_login 2 'sleep 1000'\n{command}"]))


def _lost_jumbo_frames():
    # Without offloading, a virtual link sees packets as a wire would.
    damage = """
        fast_network 3
        for k in 1 2 3; do ip -n node$k link set fast0 mtu 9000 gso_max_segs 1; done
        ip link set port3 mtu 1500
        ip link set fast0 mtu 9000
    """
    return Report(doctor(3, damage, "--json", "--no-mpi", "--iface", "fast0"))


@pytest.fixture(scope="module", autouse=True)
def in_background():
    """These mostly wait, so they run beside the other tests."""
    with ThreadPoolExecutor(1) as pool:
        yield {case: pool.submit(case) for case in (_hanging_login, _lost_jumbo_frames)}


def test_a_login_that_hangs_does_not_hang_the_doctor(in_background):
    report = in_background[_hanging_login].result()
    report.expect("error", "ssh", "node2", "no answer in 1 s while logging in", "start-up file")
    assert report.status == 1


def test_a_switch_that_drops_jumbo_frames(in_background):
    report = in_background[_lost_jumbo_frames].result()
    report.expect("error", "network", "node3", "node1, node2, but full ones are lost", "MTU")
    assert report.timed_hosts() == {"node1", "node2"}, str(report)
