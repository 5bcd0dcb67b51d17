"""The launcher's decisions in an elastic job, on simulated hosts and a simulated clock."""

import itertools
import random
import signal

import pytest

from roundel_launcher.common.hosts import Host
from roundel_launcher.network.links import BrokenLink, hosts_to_evict
from simulated_job import FREEZE, TIMEOUT, Job

KILLED = "was killed by signal 9 (Killed)"


def test_on_one_host_a_dead_rank_is_replaced_and_each_change_is_one_line():
    job = Job("a:3").run().exit(0).run()
    assert job.generations == [[0, 1, 2], [1, 2], [1, 2, 3]]
    assert job.processes[3].slot == 0
    assert job.lines == [
        "generation 0 has 3 ranks (a:3)",
        f"generation 1 has 2 ranks (a:2): worker 0 (rank 0, a) {KILLED}",
        "generation 2 has 3 ranks (a:3): worker 3 joined on a",
    ]


def test_survivors_below_the_minimum_wait_for_the_replacement():
    assert Job("a:2", min_ranks=2).run().exit(1).run().generations == [[0, 1], [0, 2]]


def test_the_first_generation_waits_for_np_and_takes_up_to_max_np():
    job = Job("a:2", size=3, max_ranks=5).run(100)
    assert not job.generations
    assert job.list("a:2,b:2,c:2").run().layout() == "aabbc"
    assert len(job.generations) == 1


def test_hosts_come_and_go_and_the_older_keep_the_lower_ranks():
    job = Job("b:2").run()
    assert job.list("a:2,b:2").run().layout() == "bbaa"
    assert job.list("a:2,b:1").run().layout() == "baa"
    assert job.list("a:2").run().layout() == "aa"
    assert [line.partition(": ")[2] for line in job.lines[1:]] == [
        "workers 2, 3 joined on a",
        "b is down to 1 slot",
        "b is no longer listed",
    ]
    assert {"change 0 added", "change 1 removed"} < set(job.notices)
    assert job.connected == {"a"}


def test_the_state_is_handed_over_when_all_hosts_change_at_once():
    job = Job("a:2").run().list("").run(100)
    assert len(job.generations) == 1
    assert job.list("b:2").run().generations == [[0, 1], [0, 2, 3], [2, 3]]


def test_a_preempted_host_leaves_at_a_commit():
    job = Job("a:1,b:1").run()
    job.membership.host_preempted(Host("a"))
    assert job.run().layout() == "b"
    assert job.notices == ["change 0 removed"] * 2 + ["dismissed"]


@pytest.mark.parametrize(("code", "longest"), [(-signal.SIGKILL, 60), (1, 300)])
def test_by_default_a_failing_host_backs_off_and_comes_back(code, longest):
    job = Job("a:2,b:2").run()

    def pause():
        failed_at, started = job.time, len(job.starts)
        job.exit(job.members[-1], code)
        while len(job.starts) == started:
            job.run(1)
        assert job.run().layout() == "aabb"
        return job.starts[-1][0] - failed_at

    for failures in range(11):
        assert pause() == pytest.approx(min(2**failures, longest), abs=1.5)
    job.run(300)
    assert pause() < 3, "a host that has worked for long starts afresh"


def test_a_host_that_was_down_is_tried_until_it_is_back():
    job = Job("a:1,b:1", min_ranks=2, discovery_script=None).run().unplug("b").run(500)
    job.down.clear()
    assert job.run(70).layout() == "ab"
    assert job.is_training()


def test_the_cooldown_doubles_up_to_its_maximum():
    job = Job("a:1,b:2", cooldown=(10, 60)).run()
    for low, high in (10, 20), (20, 30), (40, 50), (60, 60), (60, 60):
        failed_at = job.time
        job.exit(job.members[1]).exit(job.members[2]).run(100)
        assert low <= job.starts[-1][0] - failed_at <= high + 3
        assert job.layout() == "abb"


def test_the_reset_limit_stops_growth_and_ends_the_job_at_a_loss():
    job = Job("a:3", reset_limit=1).run().exit(0).run(100)
    assert job.members == [1, 2]
    assert "--reset-limit 1" in job.exit(1).run().end_reason


def test_a_job_without_hosts_says_what_it_waits_for():
    job = Job("", size=3).run()
    assert job.lines == ["waiting up to 600 s for hosts, since the job needs 3 ranks and has none"]


def test_too_few_ranks_for_too_long():
    job = Job("a:1,b:1", min_ranks=2).run().unplug("b").run(TIMEOUT - 5)
    assert not job.is_over
    assert sum(line.startswith("waiting up to 600 s") for line in job.lines) == 1
    assert "needs 2 ranks, but has had 1 for 600 s" in job.run().end_reason
    assert "b was lost: it is down" in job.end_reason


def test_fixed_hosts_that_do_not_suffice_at_the_start_end_the_job_at_once():
    job = Job("a:1,b:1", min_ranks=2, discovery_script=None).unplug("b").run(3)
    assert job.end_reason == "it needs 2 ranks, but its hosts have room for 1"


@pytest.mark.parametrize(("is_visible", "words"), [(True, "frozen"), (False, "stayed silent")])
def test_a_frozen_worker_is_evicted(is_visible, words):
    job = Job("a:3").run().freeze(0, is_visible).run(FREEZE - 1)
    assert len(job.generations) == 1
    assert job.run(2 * FREEZE).members == [1, 2, 3]
    assert words in job.lines[1]


def test_a_busy_worker_is_awaited_until_the_elastic_timeout():
    job = Job("a:3").run()
    job.busy.add(0)
    assert len(job.exit(2).run(TIMEOUT - 5).generations) == 1
    assert 0 not in job.run().members


@pytest.mark.parametrize("cooldown", [None, (1, 1)])
def test_of_two_hosts_that_cannot_reach_each_other_the_smaller_stays_out(cooldown):
    job = Job("a:1,b:1,c:2", cooldown=cooldown).run().cut("b", "c").run(1000)
    assert job.generations == [[0, 1, 2, 3], [0, 2, 3]]
    assert "b was lost: b cannot reach c" in job.lines[1]


def test_the_fewest_hosts_are_evicted():
    a, b, c, d = map(Host, "abcd")
    cuts = [BrokenLink(a, other, "refused") for other in (b, c, d)]
    assert hosts_to_evict(cuts, [a, b, c], lambda host: host == a) == {
        a: "a cannot reach b (refused)"
    }


def test_new_hosts_that_cannot_reach_an_old_one_never_disturb_it():
    job = Job("a:1", cooldown=(5, 5)).run().cut("a", "b").cut("a", "c")
    assert len(job.list("a:1,b:2,c:2").run(100).generations) == 1
    job.cuts.clear()
    assert job.run(30).layout() == "abbcc"


@pytest.mark.parametrize("status", [0, 1])
def test_a_program_that_never_calls_init_is_started_once(status):
    job = Job("a:2,b:2", cooldown=(1, 1))
    job.status_at_start = status
    assert job.run().is_over
    assert (job.end_reason, len(job.starts), job.lines) == (None, 4, [])


@pytest.mark.parametrize("status", [0, 1])
def test_ranks_that_end_one_by_one_are_not_replaced(status):
    job = Job("a:3").run()
    job.busy.update(job.members)
    for worker in job.members:
        job.exit(worker, status).run(5)
    assert (job.is_over, job.end_reason, len(job.starts)) == (True, None, 3)


def test_once_a_rank_has_finished_the_rest_may_be_too_few():
    job = Job("a:3", min_ranks=3).run().exit(0, 0).fail_together().run()
    assert (job.members, len(job.starts)) == ([1, 2], 3)


@pytest.mark.parametrize(
    ("code", "commits", "is_given_up"),
    [(1, 0, True), (-signal.SIGSEGV, 1, True), (1, 2, False), (-signal.SIGKILL, 0, False)],
)
def test_a_program_that_fails_without_progress_is_given_up(code, commits, is_given_up):
    job = Job("a:2", min_ranks=2)
    job.commits_per_generation = commits
    for generation in range(6):
        while len(job.generations) <= generation and not job.is_over:
            job.run(1)
        job.run(2).exit(job.members[1], code)
    assert job.is_over == is_given_up
    assert not is_given_up or "failed 5 times" in job.end_reason


def test_errors_that_no_broken_link_explains_do_not_loop_for_ever():
    job = Job("a:1,b:1").run()
    job.commits_per_generation = 0
    for _ in range(10):
        job.fail_together().run(5)
    assert "without getting any further: rank -1 is gone" in job.end_reason


def test_replacements_that_cannot_start_are_tried_less_and_less():
    job = Job("a:2").run()
    job.status_at_start = 1
    job.exit(1).run(600)
    assert job.generations == [[0, 1], [0]]
    assert 10 < len(job.starts) < 20


def test_newcomers_never_go_on_without_the_state():
    job = Job("a:1").run().list("a:1,b:1")
    while len(job.generations) == 1:
        job.run(0.01)
    assert job.exit(0).run().end_reason.startswith("no worker that holds its state is left")


FAULTS = [
    lambda job, rng: job.exit(rng.choice(list(job.processes))),
    lambda job, rng: job.freeze(rng.choice(list(job.processes)), rng.random() < 0.5),
    lambda job, rng: job.unplug(rng.choice("abcd")),
    lambda job, rng: job.cut(*rng.sample("abcd", 2)),
    lambda job, rng: job.list(",".join(f"{host}:{rng.randrange(3)}" for host in "abcd")),
    lambda job, rng: job.membership.host_preempted(Host(rng.choice(sorted(job.connected)))),
    lambda job, _: job.fail_together(),
    lambda job, _: (job.down.clear(), job.cuts.clear()),
]


def assert_recovers(seed, faults):
    """However the faults overlap, the job is whole again once they end, if its state lives."""
    rng = random.Random(seed)
    limits = {"min_ranks": rng.randint(1, 3), "max_ranks": rng.randint(4, 8)}
    job = Job("a:2,b:2,c:2,d:2", seed=seed, cooldown=(1, 10), **limits).run()
    for fault in faults:
        if job.processes and not job.is_over:
            fault(job, rng)
            job.run(rng.choice([0.01, 0.1, 0.4, 3, 5, 40]))
    job.down.clear()
    job.cuts.clear()
    job.list("a:2,b:2,c:2,d:2,e:2").run(150)
    if len(job.members) != job.spec.max_ranks or not job.is_training():
        job.run(2 * TIMEOUT)  # A freeze that nobody can see takes that long.
    if any(p.commits is not None and not p.is_frozen for p in job.processes.values()):
        assert not job.is_over, (seed, job.end_reason)
        assert job.is_training() and len(job.members) == job.spec.max_ranks, seed


def test_every_pair_of_faults():
    for seed, pair in enumerate(itertools.product(FAULTS, repeat=2)):
        assert_recovers(seed, pair)


def test_random_runs_of_faults():
    for seed in range(40):
        assert_recovers(seed, random.Random(seed).choices(FAULTS, k=12))
