"""Elastic jobs whose workers kill themselves at chosen moments."""

import pytest

from elastic_scripts import run_elastic, with_key
from harness import assert_succeeded


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_losing_ranks_at_every_stage_costs_no_committed_step(transport, tmp_path):
    source = """
        class Counting(elastic.ObjectState):
            # It is saved but never synchronized, so it shows each survivor's own decision.
            own = saved_own = 0

            def save(self):
                die_if(4, self.step == 12)  # All ranks have prepared this commit.
                super().save()
                self.saved_own = self.own

            def restore(self):
                super().restore()
                self.own = self.saved_own

            def sync(self):
                die_if(2, self.step == 4)  # A third loss in one recovery.
                super().sync()

        rd.init()
        state = Counting(step=0, total=np.zeros(50_000))
        state.register_reset_callbacks([lambda: die_if(1)])

        @elastic.run
        def train(state):
            emit(resumed=state.step, own=state.own, generation=elastic.generation())
            assert os.environ["WORLD_SIZE"] == str(rd.size())
            while state.step < 16:
                die_if(0, state.step == 7)
                state.total += rd.allreduce(np.full(50_000, 2.0**state.step), op=rd.Max)
                state.step += 1
                state.own += 1
                if state.step % 4 == 0:
                    state.commit()
                    die_if(3, state.step == 8)
            return state.total

        emit(total=np.unique(train(state)).tolist())
    """
    settings = {"ROUNDEL_TRANSPORT": transport, "TMPDIR": str(tmp_path)}
    result, records = run_elastic(7, source, env=settings)
    assert_succeeded(result)
    for worker in (5, 6):
        own = [record for record in records if record["worker"] == worker]
        resumptions = with_key("resumed", own)
        assert {0, 4, 8, 12} <= {record["resumed"] for record in resumptions} <= {0, 4, 8, 12, 16}
        assert all(record["own"] == record["resumed"] for record in resumptions)
        assert own[-1]["total"] == [2**16 - 1]
    assert "Traceback" not in result.stderr
    assert not list(tmp_path.rglob("*.json")), "the flight recorder was dumped"


def test_a_new_worker_gets_the_state_and_the_process_sets(tmp_path):
    source = """
        while WORKER == 3 and not os.path.exists("has shrunk"):
            time.sleep(0.02)
        low, high, last = rd.ProcessSet([0, 1]), rd.ProcessSet([1, 2]), rd.ProcessSet([2])
        rd.init(process_sets=[low, last])
        rd.add_process_set(high)
        state = elastic.ObjectState(origin=WORKER)

        @elastic.run
        def train(state):
            sums = [
                rd.allreduce(np.ones(1), op=rd.Sum, process_set=one)[0] if one.included() else 0
                for one in (low, high, last)
            ]
            sums = rd.allgather_object(sums)
            emit(sums=sums, origin=state.origin)
            if elastic.generation() == 0:
                state.origin += 100
                state.commit()
                die_if(0)
                state.stale = rd.allreduce_async(np.ones(1), name="never finished")
                rd.barrier()
            fresh = rd.allreduce_async(np.ones(1))
            assert rd.synchronize(getattr(state, "stale", 0)) is None
            assert rd.synchronize(fresh) == 1
            open("has shrunk", "w").close()
            wait_for_size(state, 3)

        train(state)
    """
    result, records = run_elastic(3, source, cwd=tmp_path)
    assert_succeeded(result)
    full, short = [[2, 0, 0], [2, 2, 0], [0, 2, 1]], [[2, 0, 0], [2, 1, 0]]
    assert [record["sums"] for record in records if record["worker"] == 1] == [full, short, full]
    assert [record for record in records if record["worker"] == 3] == [
        {"sums": full, "origin": 100, "worker": 3}
    ]


def test_planned_membership_changes_lose_nothing_and_leak_nothing():
    source = """
        rd.init()

        @elastic.run
        def train(state):
            rd.allreduce(np.ones(1000))
            held = [len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task")]
            emit(step=state.step, own=state.own, held=held)
            state.step, state.own = state.step + 1, WORKER
            if state.step < 12:
                state.on_hosts_updated(0, 2 if state.step == 6 else 1)
                state.check_host_updates()

        train(elastic.ObjectState(step=0, own=0))
    """
    result, records = run_elastic(2, source, env={"ROUNDEL_TRANSPORT": "tcp"})
    assert_succeeded(result)
    records = [record for record in records if record["worker"] == 1]
    assert [record["step"] for record in records] == list(range(12))
    # The state is synchronized only at the start, and when hosts are reported as added.
    assert [record["step"] for record in records if record["own"] == 0] == [0, 6]
    for kind in range(2):
        assert records[-1]["held"][kind] <= records[1]["held"][kind] + 4  # Some are short-lived.


def test_the_next_rank_takes_over_the_final_task_of_a_lost_rank_0():
    source = """
        rd.init()

        @elastic.run
        def train(state):
            state.commit()
            if rd.rank() == 0:
                die_if(0)
                emit(saved=True)

        train(elastic.ObjectState())
    """
    result, records = run_elastic(3, source)
    assert_succeeded(result)
    assert records == [{"saved": True, "worker": 1}]


def test_a_worker_keeps_its_local_rank_and_its_replacement_inherits_it():
    source = """
        rd.init()
        gpu = rd.local_rank()

        @elastic.run
        def train(state):
            assert {rd.local_rank(), int(os.environ["LOCAL_RANK"])} == {gpu}
            die_if(0)
            rd.barrier()
            wait_for_size(state, 3)

        train(elastic.ObjectState())
        emit(gpu=gpu)
    """
    result, records = run_elastic(3, source)
    assert_succeeded(result)
    assert {record["worker"]: record["gpu"] for record in records} == {1: 1, 2: 2, 3: 0}


def test_a_frozen_worker_is_removed_from_the_job():
    source = """
        rd.init()

        @elastic.run
        def train(state):
            if WORKER == 0:
                os.kill(os.getpid(), signal.SIGSTOP)
            state.commit()

        train(elastic.ObjectState())
        emit(rank=rd.rank())
    """
    result, records = run_elastic(2, source, env={"ROUNDEL_PEER_TIMEOUT": "2"})
    assert_succeeded(result)
    assert {"rank": 0, "worker": 1} in records
    assert all(record["worker"] != 0 for record in records)


@pytest.mark.parametrize(
    ("mistake", "message", "calls"),
    [
        ("rd.allreduce(np.ones(1 + rd.rank()))", "ranks disagree on", 1),
        ("{}['label']", "KeyError: 'label'", 1),
        ("raise rd.RoundelInternalError('of unknown cause')", "of unknown cause", 3),
    ],
)
def test_an_error_without_a_lost_rank_is_not_retried_forever(mistake, message, calls):
    source = f"""
        rd.init()

        @elastic.run
        def train(state):
            emit(called=True)
            try:
                {mistake}
            finally:
                rd.barrier()

        train(elastic.ObjectState())
    """
    result, records = run_elastic(2, source, fewest=2)
    assert result.returncode != 0
    assert message in result.stderr
    assert (
        calls <= max(sum(record["worker"] == w for record in records) for w in (0, 1)) <= calls + 1
    )


def test_errors_caused_by_lost_ranks_do_not_count_as_retries():
    """NCCL reports lost ranks as errors, and a job that commits once an epoch may see many."""
    source = """
        rd.init()

        @elastic.run
        def train(state):
            if WORKER < 3 and rd.rank() == 0:
                die_if(WORKER)
            try:
                rd.barrier()
            except rd.RoundelInternalError:
                raise rd.RoundelInternalError("of unknown cause") from None

        train(elastic.ObjectState())
        emit(done=True)
    """
    result, records = run_elastic(4, source)
    assert_succeeded(result)
    assert {"done": True, "worker": 3} in records


def test_a_new_worker_with_a_mismatched_state_fails_alone():
    source = """
        class Weights(elastic.ObjectState):
            def sync(self):
                rd.broadcast(np.zeros(1 + (WORKER == 2)), 0)

        rd.init()

        @elastic.run
        def train(state):
            die_if(1)
            rd.barrier()
            wait_for_size(state, 2)

        train(Weights())
        emit(done=True)
    """
    result, records = run_elastic(2, source)
    assert_succeeded(result)
    assert "ranks disagree" in result.stderr
    assert {record["worker"] for record in records} == {0, 3}


def test_pytorch_training_is_unchanged_by_a_lost_rank():
    """The reference is one process that takes the committed batches whole."""
    source = """
        import torch
        from torch import nn
        import horovod.torch as hvd
        import roundel.torch

        torch.set_default_dtype(torch.float64)
        data = torch.randn(60, 4, generator=torch.Generator().manual_seed(0))

        def assemble(norm, seed):
            torch.manual_seed(seed)
            model = nn.Sequential(nn.Linear(4, 3, bias=False), norm(3), nn.Linear(3, 1))
            optimizer = torch.optim.Adam(model.parameters(), 0.1)
            return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

        def backward(model, rows):
            (model(data[rows]) - data[rows, :1]).square().mean().backward()

        hvd.init()
        model, optimizer, scheduler = assemble(hvd.SyncBatchNorm, WORKER)
        optimizer = hvd.DistributedOptimizer(optimizer, backward_passes_per_step=2)
        hvd.broadcast_parameters(model.state_dict(), 0)  # The new worker calls these alone.
        roundel.torch.broadcast_optimizer_state(optimizer, 0)
        sampler = hvd.elastic.ElasticSampler(data)
        state = hvd.elastic.TorchState(
            model, optimizer, scheduler=scheduler, sampler=sampler, steps=[]
        )

        @hvd.elastic.run
        def train(state):
            sampler.set_epoch(0)
            rows = torch.tensor(list(sampler))
            for index, own in enumerate(rows.split(12 // hvd.size())):
                if len(state.steps) == 3:
                    wait_for_size(state, 3)
                for half in own.chunk(2):
                    backward(model, half)
                    die_if(0, len(state.steps) == 2)
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
                state.steps.append([hvd.allgather(half) for half in own.chunk(2)])
                sampler.record_batch(index, len(own))
                state.commit()

        train(state)
        hvd.check_replicas(model, buffers=True)
        alone, plain, schedule = assemble(nn.BatchNorm1d, 0)
        for halves in state.steps:
            for half in halves:
                backward(alone, half)
            plain.step()
            plain.zero_grad()
            schedule.step()
        torch.testing.assert_close(model.state_dict(), alone.state_dict())
        emit(seen=sorted(torch.cat(sum(state.steps, [])).tolist()))
    """
    result, records = run_elastic(3, source, timeout=300)
    assert_succeeded(result)
    assert "Traceback" not in result.stderr
    assert "going back to the last commit" not in result.stderr
    assert result.stderr.count("is skipped, since the job is under way") == 2
    assert {record["worker"]: record["seen"] for record in records} == {
        w: list(range(60)) for w in (1, 2, 3)
    }
