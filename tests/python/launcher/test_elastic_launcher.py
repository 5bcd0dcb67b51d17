"""Elastic jobs of real processes, on this host and on test hosts.

The jobs mostly wait, so each test runs its cases at once.
"""

import os
import queue
import re
import signal
import sys
import time
from pathlib import Path

import psutil
import pytest

import roundel
from elastic_jobs import assert_ended, run_concurrently, started
from harness import ROUNDEL, assert_gone, run_command
from roundel_launcher.common.hosts import Host
from roundel_launcher.driver.elastic import discovery
from testbed import needs_hosts, persistent_hosts


def dead_and_frozen_ranks_are_replaced(folder):
    with started(folder, "-np 2 --min-np 2 --peer-timeout 3 --output-filename out") as job:
        os.kill(job.resumed(2)[0], signal.SIGKILL)
        second = job.resumed(2)
        assert_ended(job.pids[:2])  # With its helper, while the job goes on.
        os.kill(second[1], signal.SIGSTOP)
        assert job.resumed(2)[0] == second[0]
        assert job.stop() == 0
    assert job.log()[1:] == [
        "generation 1 has 2 ranks (localhost:2): worker 0 (rank 0, localhost) was killed by "
        "signal 9 (Killed); worker 2 joined on localhost",
        "generation 2 has 2 ranks (localhost:2): worker 2 (rank 1, localhost) was frozen for 3 s; "
        "worker 3 joined on localhost",
    ]
    assert "resumed 1/2" in (folder / "out/rank.3/stdout").read_text()


def the_script_adds_and_removes_hosts(folder):
    horovodrun = [Path(sys.executable).with_name("horovodrun")]
    flags = "-np 1 --host-discovery-script 'cat hosts' --slots-per-host 2"
    with started(folder, flags, launcher=horovodrun) as job:
        job.expect("script is ignored until it works: it exited with status 1: cat: hosts")
        job.list("localhost:1\n")
        job.resumed(1)
        job.list("<html>\n")
        job.expect("its output, line 1: '<html>' is neither a host name nor an address")
        job.list("127.0.0.1\n")
        job.resumed(3)
        job.resumed(2)
        assert job.stop() == 0
    assert job.log()[-1] == "generation 2 has 2 ranks (127.0.0.1:2): localhost is no longer listed"
    assert "resumed 0/2" in job.text and not re.search("resumed ./2 .* step 0", job.text)


def a_host_whose_agent_is_told_to_stop_leaves(folder):
    with started(folder, "-np 2 --min-np 1 -H localhost:1,127.0.0.1:1") as job:
        psutil.Process(job.resumed(2)[0]).parent().terminate()
        job.resumed(1)
        assert job.stop() == 0
    assert job.log()[-1].endswith("(127.0.0.1:1): localhost was told to stop")


def too_few_ranks_end_the_job(folder):
    flags = "-np 2 --host-discovery-script 'echo localhost' --elastic-timeout 1"
    with started(folder, flags) as job:
        assert job.end() == 1
    assert re.search(r"cannot go on: it needs 2 ranks, but has had \d for 1 s", job.log()[-1])


def the_reset_limit_ends_the_job(folder):
    with started(folder, "-np 2 --min-np 1 --reset-limit 0") as job:
        os.kill(job.resumed(2)[1], signal.SIGKILL)
        assert job.end() == 128 + signal.SIGKILL
    assert "as often as --reset-limit 0 allows: worker 1 " in job.log()[1]


def a_program_that_fails_everywhere_is_not_restarted_for_ever(folder):
    with started(folder, "-np 2 --min-np 1", step="1 / (3 - state.step)") as job:
        assert job.end() == 1
    assert re.search(r"the job failed: ranks? \d.* had this error", job.text)
    assert "ZeroDivisionError: division by zero" in "\n".join(job.log())


def ctrl_c_ends_a_job_that_waits_for_hosts(folder):
    (folder / "hosts").write_text("localhost:2")
    with started(folder, "-np 2 --host-discovery-script 'cat hosts'") as job:
        job.resumed(2)
        job.list("localhost:1")
        job.expect("waiting up to 600 s for hosts, since the job needs 2 ranks and has 1")
        job.process.send_signal(signal.SIGINT)
        assert job.end() == 128 + signal.SIGINT


def suspension_costs_no_rank_and_sigterm_lets_all_save(folder):
    step = "print('armed'); rd.should_stop() and sys.exit(print('saved'))"
    with started(folder, "-np 2 --min-np 1 --peer-timeout 3", step) as job:
        job.resumed(2)
        job.process.send_signal(signal.SIGTSTP)
        while psutil.Process(job.process.pid).status() != psutil.STATUS_STOPPED:
            time.sleep(0.05)
        time.sleep(4)
        job.process.send_signal(signal.SIGCONT)
        for _ in range(20):
            job.expect("armed")
        job.process.send_signal(signal.SIGTERM)
        assert job.end() == 128 + signal.SIGTERM
    assert job.text.count("saved") == 2 and "generation 1" not in job.text


def a_killed_launcher_leaves_nothing(folder):
    with started(folder, "-np 2 --min-np 1") as job:
        job.resumed(2)
        job.pids += [child.pid for child in psutil.Process(job.process.pid).children()]
        job.process.kill()


def a_program_need_not_call_init(_):
    flags = [*ROUNDEL, "run", "-np", 2, "--min-np", 1]
    for script, status in ("echo ran", 0), ("echo ran; exit 7", 7):
        result = run_command([*flags, "sh", "-c", script])
        assert (result.returncode, result.stdout.count("ran")) == (status, 2)
    assert run_command([*flags, "no-such-program"]).returncode == 127


def a_function_gives_the_results_of_the_last_ranks(_):
    def function(last):
        import roundel.numpy as rd
        from roundel import elastic

        @elastic.run
        def train(state):
            while state.step < last:
                if state.step == 2 and os.environ["ROUNDEL_ELASTIC"] == "0":
                    os.kill(os.getpid(), signal.SIGKILL)
                state.step += 1
                state.commit()
            return rd.rank(), int(os.environ["ROUNDEL_ELASTIC"]), state.step

        rd.init()
        return train(elastic.ObjectState(step=0))

    script = "echo localhost:2"
    results = roundel.run(function, (5,), num_proc=2, host_discovery_script=script)
    assert results == [(0, 1, 5), (1, 2, 5)]
    with pytest.raises(RuntimeError, match="the job failed") as caught:
        roundel.run(lambda: 1 / 0, num_proc=1, min_num_proc=1)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_changes_of_membership(tmp_path):
    run_concurrently(
        tmp_path,
        dead_and_frozen_ranks_are_replaced,
        the_script_adds_and_removes_hosts,
        a_host_whose_agent_is_told_to_stop_leaves,
        a_function_gives_the_results_of_the_last_ranks,
        suspension_costs_no_rank_and_sigterm_lets_all_save,
    )


def test_ends_of_a_job(tmp_path):
    run_concurrently(
        tmp_path,
        too_few_ranks_end_the_job,
        the_reset_limit_ends_the_job,
        a_program_that_fails_everywhere_is_not_restarted_for_ever,
        ctrl_c_ends_a_job_that_waits_for_hosts,
        a_killed_launcher_leaves_nothing,
        a_program_need_not_call_init,
    )


@needs_hosts
def test_losing_the_launchers_host_ends_the_job(tmp_path):
    flags = "-np 2 --min-np 1 -H node2:1,node3:1,node9:1 --peer-timeout 2 --ports 20000-20002"
    with persistent_hosts(3, "-x") as hosts, started(tmp_path, flags, hosts=hosts) as job:
        job.expect("node9 cannot be used: ssh failed")
        job.resumed(2)
        run_command(hosts.on_node1(["ip", "link", "set", "eth0", "down"]))
        assert job.end() != 0
        assert re.search("cannot go on: no worker that holds its state .* was lost", job.text)
        assert_gone([p for p in hosts.processes() if not p.name().startswith("sshd")])


@pytest.mark.parametrize(
    "output",
    [
        b"a:4\nb\n",
        b"\xef\xbb\xbf# spot\r\n\r\n  a : 4 \r\nb\r\nb",
        b"a slots=4\rb:2\r",
    ],
)
def test_a_scripts_output_as_people_print_it(output):
    assert discovery.parse(output, 2) == {Host("a"): 4, Host("b"): 2}


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("sleep 100 & echo $! > $PIDS; wait", "it did not end within 1 s"),
        ("echo $$ > $PIDS; yes", "it printed more than 1 MiB"),
        ("echo $$ > $PIDS; echo a:1; kill $$", "it was killed by signal 15"),
        ("echo $$ > $PIDS; echo a:1; echo -oProxyCommand=x", "line 2"),
    ],
)
def test_a_bad_script_gets_a_warning_and_lists_nothing(script, words, tmp_path, monkeypatch):
    monkeypatch.setenv("PIDS", str(tmp_path / "pids"))
    heard = queue.SimpleQueue()
    with discovery.Discovery(script, 1, heard.put, heard.put, 1 if "sleep" in script else 60):
        assert words in heard.get(timeout=60)
    assert_ended(map(int, (tmp_path / "pids").read_text().split()))
