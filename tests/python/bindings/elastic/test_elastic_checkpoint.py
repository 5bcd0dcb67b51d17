"""No committed step is lost: during join(), when a job stops early, or when the source dies."""

import json
import os
import re
import shutil
import signal
import time
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

import roundel.torch as hvd
from elastic_jobs import run_concurrently, started
from elastic_scripts import PRELUDE, run_elastic, with_key
from harness import (
    DATA,
    assert_succeeded,
    run_command,
    run_on_ranks,
    shares_pools,
    started_script,
)
from roundel.elastic import _commit_file, _loop
from testbed import needs_hosts, persistent_hosts

SAMPLE = DATA / "commit-version-1/roundel-5f3a9c1e-commit-3.zip"

# Each step adds its own number, so the total shows whether any was lost or taken twice.
COUNTING = """
import enum
class Phase(enum.Enum):
    LATE = 1

@elastic.run
def train(state):
    emit(resumed=state.step, total=state.total[0], is_late=state.phase is Phase.LATE)
    while state.step < int(os.environ.get("STEPS", 10**9)):
        state.step += 1
        state.total += rd.allreduce(np.full(1000, float(state.step)))
        state.phase = Phase.LATE
        {before_commit}
        state.commit()
        emit(committed=state.step, pid=os.getpid())
        {after_commit}
        time.sleep(0.02)

rd.init()
train(elastic.ObjectState(step=0, total=np.zeros(1000), phase=None))
"""


def counting(after_commit="", before_commit=""):
    return COUNTING.format(after_commit=after_commit, before_commit=before_commit)


def assert_resumes(folder, path, step):
    """Check that a job of another size continues from that step."""
    flags = "--resume", path
    result, records = run_elastic(3, counting(), *flags, env={"STEPS": str(step + 2)}, cwd=folder)
    assert_succeeded(result)
    first = [(f["resumed"], f["total"], f["is_late"]) for f in with_key("resumed", records)]
    assert first == [(step, step * (step + 1) / 2, True)] * 3


def assert_stops_early(folder, source, *flags, step, reason, **options):
    result, _ = run_elastic(2, source, *flags, cwd=folder, **options)
    assert result.returncode != 0
    assert reason in result.stderr
    (path,) = (file for file in folder.rglob("*") if file.is_file() and "commit" in file.name)
    assert re.search(rf"the last commit, number {step}, .* --resume {path}\n", result.stderr)
    assert path.stat().st_mode & 0o077 == 0
    assert_resumes(folder, path, step)


def the_reset_limit(folder):
    flags = "--reset-limit", 0, "--commit-dir", "new/folder"
    source = counting("die_if(0, state.step == 5)")
    assert_stops_early(folder, source, *flags, step=5, reason="--reset-limit 0")


def too_few_ranks(folder):
    (folder / "hosts").write_text("localhost:2")
    leave = "open('hosts', 'w').write('localhost:1'); time.sleep(3); die_if(1)"
    flags = "--host-discovery-script", "cat hosts", "--elastic-timeout", 1
    source = counting(f"if state.step == 4 and WORKER == 1: {leave}")
    assert_stops_early(folder, source, *flags, fewest=2, step=4, reason="it needs 2 ranks")


def a_nan(folder):
    source = counting(before_commit="state.total[7] *= np.nan if state.step == 7 else 1")
    assert_stops_early(folder, source, step=6, reason="state.total is no longer finite")


def an_error_on_all_ranks(folder):
    source = counting(before_commit="1 / (state.step - 4)")
    assert_stops_early(folder, source, step=3, reason="ZeroDivisionError")


def a_failing_exit(folder):
    source = counting(before_commit="state.step == 4 and sys.exit(3)")
    assert_stops_early(folder, source, step=3, reason="status 3")


def sigterm_to_every_worker(folder):
    source = counting("if state.step == 3: rd.barrier(); os.kill(os.getpid(), 15); time.sleep(100)")
    assert_stops_early(folder, source, step=3, reason="signal 15")


def an_error_that_the_job_survives_leaves_no_file(folder):
    source = counting("assert (WORKER, state.step) != (0, 3)")
    result, _ = run_elastic(2, source, env={"STEPS": "8"}, cwd=folder)
    assert_succeeded(result)
    assert "AssertionError" in result.stderr and "--resume" not in result.stderr
    assert not list(folder.iterdir())


def test_survivors_write_the_last_commit_before_the_job_stops(tmp_path):
    run_concurrently(
        tmp_path,
        the_reset_limit,
        too_few_ranks,
        a_nan,
        an_error_on_all_ranks,
        a_failing_exit,
        sigterm_to_every_worker,
        an_error_that_the_job_survives_leaves_no_file,
    )


def await_commit_file(folder):
    deadline = time.monotonic() + 60
    while not (found := sorted(folder.glob("roundel-*-commit-*.zip"))):
        assert time.monotonic() < deadline, "no commit was written"
        time.sleep(0.05)
    return found[-1]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT])
def test_busy_workers_write_the_commit_when_the_launcher_is_lost(number, tmp_path):
    source = PRELUDE + counting("time.sleep(100 * (state.step == 3))")
    with started_script(2, source, "--min-np", "1", cwd=tmp_path) as launcher:
        third = (line for line in launcher.stdout if '"committed": 3' in line)
        next(third), next(third)
        launcher.send_signal(number)
        errors = launcher.communicate()[1]
    path = await_commit_file(tmp_path)
    assert (f"--resume {path}" in errors) == (number != signal.SIGKILL)
    assert_resumes(tmp_path, ".", 3)


@needs_hosts
def test_workers_write_the_commit_when_the_launchers_host_is_cut_off(tmp_path):
    step = "open('steps', 'a').write(f'{state.step}\\n')"
    flags = "-np 2 --min-np 1 -H node2:1,node3:1 --peer-timeout 2"
    with persistent_hosts(3) as hosts, started(tmp_path, flags, step, hosts) as job:
        job.resumed(2)
        run_command(hosts.on_node1(["ip", "link", "set", "eth0", "down"]))
        assert job.end() != 0
        assert job.log()[-1].endswith(f"--resume {tmp_path}")
        await_commit_file(tmp_path)
        time.sleep(1)
        path, commits = _commit_file.find(tmp_path)
    # A step is logged when the commit before it has returned.
    assert commits >= max(map(int, (tmp_path / "steps").read_text().split())) > 0
    assert _commit_file.read(path)["values"] == {"step": commits}


def test_a_state_with_its_own_save_is_written_too(tmp_path):
    source = """
        weights = np.zeros(3)

        class Own(elastic.State):
            def __init__(self):
                super().__init__()
                self.weights = weights

            def save(self):
                self.saved = self.weights.copy()

            def restore(self):
                self.weights[:] = self.saved

            def sync(self):
                self.weights[:] = rd.broadcast(self.weights, 0)

        @elastic.run
        def train(state):
            emit(weights=weights.tolist())
            weights[:] += 1
            state.commit()
            weights[:] = -1
            assert "ROUNDEL_RESUME" in os.environ

        rd.init()
        train(Own())
    """
    assert run_elastic(2, source, cwd=tmp_path)[0].returncode != 0
    result, records = run_elastic(2, source, "--resume", ".", cwd=tmp_path)
    assert_succeeded(result)
    assert [record["weights"] for record in records] == [[1, 1, 1]] * 2


def test_a_state_that_saves_a_copy_of_a_module_resumes(tmp_path):
    source = """
        import copy, torch
        model = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
        model.weight.zero_()

        class Own(elastic.State):
            def save(self):
                self.saved = copy.deepcopy(model)

            def restore(self):
                model.load_state_dict(self.saved.state_dict())

            def sync(self):
                model.weight[:] = torch.tensor(rd.broadcast(model.weight.numpy(), 0))

        @elastic.run
        def train(state):
            emit(weight=model.weight.item())
            model.weight += 1
            state.commit()
            assert "ROUNDEL_RESUME" in os.environ

        rd.init()
        train(Own())
    """
    assert run_elastic(2, source, cwd=tmp_path)[0].returncode != 0
    result, records = run_elastic(2, source, "--resume", ".", cwd=tmp_path)
    assert_succeeded(result)
    assert [record["weight"] for record in records] == [1, 1]


def test_a_commit_survives_losing_the_only_rank_that_had_not_joined():
    source = """
        rd.init()

        @elastic.run
        def train(state):
            if elastic.generation() > 0:
                return emit(resumed=state.step)
            for epoch, batches in enumerate([[2, 6, 2], [1, 1, 4], [5, 0, 0]]):
                start = state.step
                for _ in range(batches[rd.rank()]):
                    rd.allreduce(np.ones(1), name="gradient")
                    state.step += 1
                    state.commit()
                    die_if(0, state.step == 14)
                last = rd.join()
                assert (last, state.step) == (np.argmax(batches), start + batches[rd.rank()])
                state.step = rd.broadcast_object(state.step, last)

        train(elastic.ObjectState(step=0))
    """
    result, records = run_elastic(3, source)
    assert_succeeded(result)
    assert "Traceback" not in result.stderr
    assert {record["resumed"] for record in records} == {14}


def test_pytorch_trains_on_uneven_data_despite_a_lost_rank():
    source = """
        import torch
        import horovod.torch as hvd

        def build():
            torch.manual_seed(0)
            model = torch.nn.Linear(3, 1).double()
            return model, torch.optim.Adam(model.parameters(), 0.1)

        def take_step(model, optimizer, step, divisor):
            optimizer.zero_grad()
            (model(torch.arange(3.0).double() + step).square().sum() / divisor).backward()
            optimizer.step()

        hvd.init()
        model, optimizer = build()
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())

        @hvd.elastic.run
        def train(state):
            while hvd.elastic.generation() == 0 and state.step < [2, 2, 9][hvd.rank()]:
                take_step(model, optimizer, state.step, 1)
                die_if(2, state.step == 5)
                state.step += 1
                state.commit()
            hvd.join()

        train(state := hvd.elastic.TorchState(model, optimizer, step=0))
        alone, plain = build()
        for step in range(5):
            take_step(alone, plain, step, 1 if step < 2 else 3)
        torch.testing.assert_close(model.state_dict(), alone.state_dict())
        emit(step=state.step)
    """
    result, records = run_elastic(3, source, timeout=280)
    assert_succeeded(result)
    assert "Traceback" not in result.stderr
    assert {record["step"] for record in records} == {5}


@pytest.mark.parametrize("dies_in_init", [False, True])
def test_a_job_never_continues_without_the_checkpoint_of_a_lost_rank_0(dies_in_init):
    source = f"""
        if {dies_in_init} and WORKER == 0:
            import roundel._core
            roundel._core.add_process_set = lambda _: die_if(0)
        rd.init(process_sets=[[0, 1]])
        state = elastic.ObjectState(weights="checkpoint" if rd.rank() == 0 else "random")
        die_if(0)
        elastic.run(lambda state: emit(weights=state.weights))(state)
    """
    result, records = run_elastic(3, source)
    assert all(record["weights"] == "checkpoint" for record in records)
    if dies_in_init:  # The next rank 0 has yet to look for the checkpoint.
        assert_succeeded(result)
        assert records
    else:
        assert result.returncode != 0
        assert "rank 0 was lost before its state had reached the other ranks" in result.stderr


def sample_state(width=2, optimizer=torch.optim.SGD, **more):
    model = nn.Sequential(nn.Linear(2, width, bias=False))
    nn.init.zeros_(model[0].weight)
    sampler = hvd.elastic.ElasticSampler(range(20))
    return hvd.elastic.TorchState(
        model, optimizer(model.parameters(), 0.5), sampler=sampler, counts=np.zeros(2), **more
    )


def resume_from(path, state):
    os.environ["ROUNDEL_RESUME"], _loop._has_started = str(path), False
    hvd.elastic.run(lambda _: None)(state)
    return state


@shares_pools
def test_a_version_1_commit_opens():
    """The sample has three SGD steps on gradients of 1. A layer with lr=2 was added after two."""

    def body():
        state = resume_from(SAMPLE, sample_state())
        assert state.model[0].weight.tolist() == [[-1.5, -1.5]] * 2
        assert state.model[1].weight.tolist() == [[-2, -2]]
        first, second = state.optimizer.param_groups
        assert (first["lr"], second["lr"]) == (0.5, 2)
        assert second["params"][0] is state.model[1].weight
        assert state.sampler.state_dict() == {"epoch": 1, "processed_num": 12}
        assert (state.counts.tolist(), state.best) == ([3, 3], 0.25)

    run_on_ranks(2, body, settings={"ROUNDEL_TRANSPORT": "shm"})


@shares_pools
def test_a_damaged_or_mismatched_commit_is_refused_on_all_ranks(tmp_path):
    whole = SAMPLE.read_bytes()
    (tmp_path / "cut").write_bytes(whole[:-100])
    middle = len(whole) // 2
    (tmp_path / "flipped").write_bytes(
        whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :]
    )
    with zipfile.ZipFile(tmp_path / "newer", "w") as archive:
        archive.writestr("commit.json", json.dumps({"format": "roundel-commit", "version": 2}))
    torch.save({}, tmp_path / "checkpoint")
    shutil.copy(SAMPLE, tmp_path / "good")

    def body():
        for name, options, words in [
            ("cut", {}, "it is damaged"),
            ("flipped", {}, "the checksum of state.pickle is wrong"),
            ("newer", {}, "it has version 2, but this Roundel reads version 1"),
            ("checkpoint", {}, "is not a commit of Roundel's"),
            ("absent", {}, "none of the job's hosts has it"),
            (".", {}, "the folder holds no file"),
            ("good", {"width": 3}, "model is unlike the one that the job began with, at '0'"),
            ("good", {"optimizer": torch.optim.Adam}, "'SGD'.* but this program's has .*'Adam'"),
            ("good", {"epoch": 0}, "but this program's has .*'epoch'"),
        ]:
            with pytest.raises(ValueError, match=f"(?s)cannot resume from {tmp_path}.*{words}"):
                resume_from(tmp_path / name, sample_state(**options))
        # One host is enough.
        state = resume_from(tmp_path / ["absent", "good"][hvd.rank()], sample_state())
        assert state.counts.tolist() == [3, 3]

    run_on_ranks(2, body, settings={"ROUNDEL_TRANSPORT": "shm"})
