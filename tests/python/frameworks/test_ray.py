"""Jobs on a real Ray cluster of two hosts."""

import contextlib
import gc
import io
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import numpy as np
import pytest

import ray_cluster
import roundel.numpy as rd
from cluster_driver import (
    ClusterDriver,
    eventually,
    examples_in,
    in_driver,
    new_marker,
    press_ctrl_c,
    when_exists,
)
from cluster_programs import assert_descended, descending, summing_for_ever
from harness import ROUNDEL
from ray_cluster import assert_released
from roundel.ray import ElasticRayExecutor, RayExecutor, ray_logger
from testbed import needs_hosts

cloudpickle.register_pickle_by_value(sys.modules[__name__])
pytestmark = [needs_hosts, pytest.mark.timeout(600)]
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def shared_driver():
    with contextlib.closing(ClusterDriver(ray_cluster.start, ray_cluster.VARIABLES)) as driver:
        yield driver


@pytest.fixture
def driver(shared_driver):
    shared_driver.run(ray_cluster.ensure_node2, 240)
    yield shared_driver
    shared_driver.run(assert_released, 200)


def started(**arguments):
    executor = RayExecutor(RayExecutor.create_settings(), **arguments)
    executor.start()
    return executor


def rank_on(hostname, executor):
    return executor.run(socket.gethostname).index(hostname)


@in_driver()
def test_workers_on_two_nodes_persist_until_one_is_killed():
    import horovod.ray
    import ray

    class Counter:
        def __init__(self, first, step):
            rd.init()
            self.total, self.step = first, step

        def add(self, amount):
            self.total = self.total * self.step + rd.allreduce(np.array(amount), op=rd.Sum)
            return int(self.total)

    def describe():
        import shipped

        names = "CUDA_VISIBLE_DEVICES", "HOROVOD_LOCAL_RANK", "FROM_RUNTIME_ENV", "EXTRA"
        place = rd.rank(), rd.local_rank(), rd.cross_size(), socket.gethostname()
        return place, [*map(os.getenv, names), os.getenv("ONLY_HERE"), shipped.ANSWER]

    os.environ["ONLY_HERE"] = "the driver"
    executor = horovod.ray.RayExecutor(num_hosts=2, num_workers_per_host=2, use_gpu=True)
    executor.start(Counter, [1], {"step": 2}, extra_env_vars={"EXTRA": 7})
    places, variables = zip(*executor.run(describe), strict=True)
    assert [place[:3] for place in places] == [(0, 0, 2), (1, 1, 2), (2, 0, 2), (3, 1, 2)]
    assert sorted(place[3] for place in places[::2]) == ["node1", "node2"]
    for rank, (gpus, *others) in enumerate(variables):
        assert sorted(gpus.split(",")) == ["0", "1"] and gpus == variables[rank ^ 1][0]
        assert others == [str(rank % 2), "yes", "7", None, 42]
    assert executor.execute(lambda counter: counter.add(rd.rank())) == [8] * 4
    assert executor.execute_single(lambda counter: (rd.rank(), counter.total)) == (0, 8)
    assert ray.get(executor.adapter.workers[3].execute.remote(lambda _: rd.rank())) == 3

    def gather(number):
        return rd.allgather(np.array([number])).tolist()

    with ThreadPoolExecutor(4) as threads:
        queued = list(threads.map(lambda number: executor.run_remote(gather, [number]), range(20)))
    assert [ray.get(each) for each in queued] == [[[number] * 4] * 4 for number in range(20)]

    large = np.arange(1 << 20)
    results = executor.run(
        lambda held: rd.rank() == 2 and ray.get(held["in"]) * 2, [{"in": ray.put(large)}]
    )
    np.testing.assert_array_equal(results[2], large * 2)

    status = subprocess.run([*ROUNDEL, "status", "--json", "--timeout", "30"], capture_output=True)
    (job,) = json.loads(status.stdout)["jobs"]
    assert [rank["host"] for rank in job["ranks"]] == [place[3] for place in places]

    with pytest.raises(RuntimeError) as caught:
        executor.run(summing_for_ever(new_marker(), dies_on=3))
    assert re.search(
        rf"rank 3 \({places[3][3]}, pid \d+\) was killed by signal 9", str(caught.value)
    )
    folder = re.search(r"flight recorder is in (\S+);", str(caught.value))[1]
    assert {name.split(".")[1] for name in os.listdir(folder)} >= {"rank-0", "rank-1", "rank-2"}
    with pytest.raises(RuntimeError, match=r"(?s)call start\(\) again.*rank 3"):
        executor.run(describe)


@in_driver()
def test_an_elastic_job_replaces_a_killed_worker():
    def on_step(state):
        if state.step == 10 and os.environ["ROUNDEL_ELASTIC"] == "2":
            os.kill(os.getpid(), signal.SIGKILL)
        if state.step == 25 and rd.rank() == 0:
            ray_logger.log({"step": 25, "padding": "x" * 10_000})
        return state.step not in (5, 20) or rd.size() == 3

    logs = []
    results = started(min_workers=2, max_workers=3).run(
        descending(on_step), callbacks=[logs.append]
    )
    assert_descended(results, 3)
    assert sorted(result["worker"] for result in results) == [0, 1, 3]
    assert logs == [{"step": 25, "padding": "x" * 10_000}]


@in_driver()
def test_a_cluster_that_is_too_small_is_named():
    settings = RayExecutor.create_settings(placement_group_timeout_s=1)
    with pytest.raises(
        TimeoutError, match=r"no room for 3 workers with 1 CPU .* on 3 nodes in 1 s"
    ):
        RayExecutor(settings, num_hosts=3).start()


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({}, "exactly one of"),
        ({"num_workers": 2, "min_workers": 1}, "exactly one of"),
        ({"num_workers": 2, "max_workers": 4}, "max_workers needs min_workers"),
        ({"min_workers": 3, "max_workers": 2}, "max_workers is 2, but"),
        ({"num_workers": 0}, "num_workers is 0, but"),
        ({"num_workers": 1, "gpus_per_worker": 1}, "needs use_gpu"),
        ({"num_workers": 1, "cpus_per_worker": -1}, "cpus_per_worker is -1, but"),
        ({"min_workers": 1, "cooldown_range": 10}, "cooldown_range is 10, but"),
        ({"min_workers": 1, "cooldown_range": (10, 5)}, r"cooldown_range\[1\] is 5, but"),
    ],
)
def test_bad_arguments_are_named(arguments, text):
    with pytest.raises(ValueError, match=text):
        RayExecutor(RayExecutor.create_settings(), **arguments)


def test_arguments_of_the_wrong_type_and_a_missing_package_are_named(monkeypatch):
    with pytest.raises(TypeError, match="give the number of ranks as num_workers"):
        RayExecutor(2)
    executor = started(min_workers=1)  # An elastic job first uses Ray in `run`.
    for args in 5, "path", {"rate": 1}:
        for call in executor.run, executor.run_remote:
            with pytest.raises(TypeError, match="args must be a list or a tuple"):
                call(print, args)
    monkeypatch.setitem(sys.modules, "cryptography", None)
    with pytest.raises(ModuleNotFoundError, match="pip install cryptography"):
        executor.start()


@slow
@in_driver()
def test_an_exception_names_its_rank_and_host_and_reaches_pending_calls():
    import ray

    executor = started(num_hosts=2)
    rank = rank_on("node2", executor)
    text = rf"(?s)rank {rank} raised KeyError: 'no such label'.*rank {rank} \(node2, pid"
    references = executor.run_remote(summing_for_ever(new_marker(), raises_on=rank))
    references += executor.run_remote(rd.rank)
    with pytest.raises(RuntimeError, match=text) as caught:
        executor.run(rd.rank)
    assert isinstance(caught.value.__cause__, KeyError)
    for reference in references:
        with pytest.raises(RuntimeError, match=text):
            ray.get(reference)

    executor.start()
    with pytest.raises(RuntimeError, match="exited with status 0 in the middle of a call"):
        executor.execute_single(lambda _: os._exit(0))
    with pytest.raises(RuntimeError, match="raised ZeroDivisionError"):
        executor.start(lambda: 1 / 0)


@slow
@pytest.mark.parametrize("rank", [0, 1], ids=["with the agent", "without"])
@in_driver()
def test_a_killed_actor_ends_the_job(rank):
    import ray

    executor = started(num_hosts=1, num_workers_per_host=2)
    host = executor.execute_single(lambda _: socket.gethostname())
    when_exists(marker := new_marker(), lambda: ray.kill(executor.workers[rank]))
    with pytest.raises(RuntimeError, match=rf"(?s){host}: a Ray actor .*ray\.kill.*ranks 0-1"):
        executor.run(summing_for_ever(marker))


@slow
@in_driver()
def test_a_lost_node_ends_the_job():
    executor = started(num_hosts=2)
    rank = rank_on("node2", executor)
    when_exists(marker := new_marker(), ray_cluster.kill_node2)
    with pytest.raises(RuntimeError, match=rf"(?s)the job failed: node2: .*rank {rank}: out of"):
        executor.run(summing_for_ever(marker))


@slow
@in_driver(timeout=300)
def test_an_elastic_job_follows_nodes_that_go_and_come():
    markers = {10: new_marker(), 20: new_marker()}

    def on_step(state):
        size = {5: 4, 10: 2, 20: 4}.get(state.step, rd.size())
        if state.step in markers:
            markers[state.step].touch()
        gpus = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        own = rd.allgather_object((socket.gethostname(), gpus[rd.local_rank()]))
        assert len(set(own)) == rd.size()
        return rd.size() == size

    when_exists(markers[10], ray_cluster.kill_node2)
    when_exists(markers[20], ray_cluster.ensure_node2)
    results = started(min_workers=2, use_gpu=True).run(descending(on_step))
    assert_descended(results, 4)
    assert results[0]["sizes"][5:] == [4] * 5 + [2] * 10 + [4] * 10


@slow
@in_driver()
def test_the_older_executor_follows_the_users_discovery():
    moved = new_marker()

    class Discovery:
        def find_available_hosts_and_slots(self):
            return {"10.77.0.2": 2} if moved.exists() else {"node1": 1}

    def on_step(state):
        if state.step == 10:
            moved.touch()
        return state.step != 10 or socket.gethostname() == os.environ["TARGET"]

    settings = ElasticRayExecutor.create_settings(min_np=1)
    settings.discovery = Discovery()
    executor = ElasticRayExecutor(settings, env_vars={"TARGET": "node2"}, override_discovery=False)
    executor.start()
    results = executor.run(descending(on_step))
    assert_descended(results, 2)
    assert results[0]["sizes"][:10] == [1] * 10


@slow
@in_driver()
def test_an_elastic_job_that_cannot_go_on_says_why():
    with pytest.raises(RuntimeError, match=r"it needs 5 ranks, but has had \d for 2 s"):
        started(min_workers=5, elastic_timeout=2).run(rd.init)
    with pytest.raises(RuntimeError, match=r"(?s)rank 1 \(node\d, pid \d+\).*no such label"):
        executor = started(min_workers=2, max_workers=2, reset_limit=0)
        executor.run(summing_for_ever(new_marker(), raises_on=1))


@slow
@pytest.mark.parametrize("size", [{"num_hosts": 2}, {"min_workers": 2, "max_workers": 2}], ids=str)
@in_driver()
def test_ctrl_c_ends_the_job(size):
    executor = started(**size)
    when_exists(marker := new_marker(), press_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        executor.run(summing_for_ever(marker))
    assert_released()


@slow
@in_driver()
def test_shutdown_ends_a_call_and_a_dropped_executor_finishes_its_calls():
    import ray

    executor = started(num_workers=1)
    (reference,) = executor.run_remote(time.sleep, [1000])
    executor.shutdown()
    with pytest.raises(RuntimeError, match="the executor was shut down"):
        ray.get(reference)
    executor.start()
    references = executor.run_remote(lambda: time.sleep(1) or "done")
    del executor
    gc.collect()
    assert ray.get(references) == ["done"]


@slow
@in_driver()
def test_a_call_that_ray_cannot_deliver_ends_the_job():
    from roundel_launcher.backends.ray.calls import PickledCall

    class Unloadable:
        def __reduce__(self):
            return int, ("no number",)

    executor = started(num_workers=1)
    job = executor._job
    with pytest.raises(RuntimeError, match=r"(?s)Ray could not deliver a call.*no number"):
        job.results(job.submit(PickledCall(b"", [Unloadable()])))
    assert job.has_ended()


def test_a_call_needs_no_package_of_ray_client():
    program = "import sys; sys.modules['grpc'] = None\n"
    program += "from roundel_launcher.backends.ray import calls; calls.pickle_call(print)"
    subprocess.run([sys.executable, "-c", program], check=True)


OTHER_DRIVER = """
import os, sys, time, ray, roundel.numpy as rd
from roundel.ray import RayExecutor

def size():
    rd.init()
    return rd.size()

ray.init(sys.argv[1])
executor = RayExecutor(num_hosts=2)
executor.start()
print(executor.run(size), executor.run(ray.get, [ray.put(5)]), flush=True)
exec(sys.argv[2])
"""


@slow
@pytest.mark.parametrize(
    "ending",
    [
        "executor.run_remote(time.sleep, [1000]); os.kill(os.getpid(), 9)",
        "ray.shutdown(); time.sleep(3); assert not ray.is_initialized()",
        "ray.shutdown(); time.sleep(3); ray.init(sys.argv[1]); del executor",
        "pass",
    ],
    ids=["killed", "ray.shutdown", "ray.init again", "exit"],
)
@in_driver()
def test_a_driver_that_never_calls_shutdown_leaves_nothing(ending):
    import ray

    command = [sys.executable, "-c", OTHER_DRIVER, ray.get_runtime_context().gcs_address, ending]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "[2, 2] [5, 5]" in result.stdout, result.stderr
    assert not re.search("Exception ignored|has crashed", result.stderr), result.stderr
    assert result.returncode == (-9 if "kill" in ending else 0)


ELASTIC_DRIVER = """
import pathlib, sys, time, ray, roundel.numpy as rd
from roundel import elastic
from roundel.ray import RayExecutor

@elastic.run
def loop(state, marker):
    state.commit()
    marker.touch()
    time.sleep(1000)

ray.init(sys.argv[1])
marker = pathlib.Path(sys.argv[2])
executor = RayExecutor(min_workers=1, max_workers=1)
executor.start(extra_env_vars={"ROUNDEL_COMMIT_DIR": marker.parent})
executor.run(lambda: rd.init() or loop(elastic.ObjectState(step=0), marker))
"""


@slow
@in_driver()
def test_an_elastic_job_writes_its_commit_when_the_driver_is_killed():
    import ray

    address, marker = ray.get_runtime_context().gcs_address, new_marker()
    with subprocess.Popen([sys.executable, "-c", ELASTIC_DRIVER, address, marker]) as other:
        try:
            eventually(marker.exists, 100)
        finally:
            other.kill()
    eventually(lambda: list(marker.parent.glob("*-commit-1.zip")))


@slow
@in_driver()
def test_ray_client():
    import ray

    server = [sys.executable, "-m", "ray.util.client.server", "--host=127.0.0.1", "--port=10001"]
    server += ["--mode=legacy", f"--address={ray.get_runtime_context().gcs_address}"]
    with subprocess.Popen(server) as process:
        try:
            command = [sys.executable, "-c", OTHER_DRIVER, "ray://127.0.0.1:10001"]
            output = subprocess.check_output([*command, "executor.shutdown()"], text=True)
            assert "[2, 2] [5, 5]" in output
            assert_released()
        finally:
            process.kill()


@slow
@in_driver()
def test_a_current_placement_group_is_used_and_kept():
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    @ray.remote(num_cpus=1)
    def trial():
        executor = RayExecutor(num_workers=3)  # No other group would fit.
        executor.start()
        sizes = executor.run(lambda: rd.init() or rd.size())
        executor.shutdown()
        return sizes

    group = ray.util.placement_group([{"CPU": 1}] * 4)
    strategy = PlacementGroupSchedulingStrategy(group, placement_group_capture_child_tasks=True)
    assert ray.get(trial.options(scheduling_strategy=strategy).remote()) == [3] * 3
    assert ray.util.placement_group_table(group)["state"] == "CREATED"
    ray.util.remove_placement_group(group)


@slow
@in_driver()
def test_a_rank_can_use_tasks_and_actors():
    import ray

    @ray.remote(num_cpus=0)
    class Store:
        def double(self, number):
            return 2 * number

    def without_references():
        return ray.get(ray.remote(lambda: __import__("shipped").ANSWER).remote())

    store, executor = Store.remote(), started(num_workers=1)
    assert executor.run(without_references) == [42]
    assert executor.run(lambda: ray.get(store.double.remote(4))) == [8]
    assert ray.get(executor.run(lambda: ray.put("from the rank"))) == ["from the rank"]
    executor.shutdown()


@slow
@in_driver(timeout=300)
def test_ray_train_restarts_after_a_killed_worker():
    import ray.train
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    from roundel.ray.train import RoundelConfig

    has_died, result = new_marker(), new_marker()

    def train():
        rd.init()
        assert rd.rank() == ray.train.get_context().get_world_rank()
        if rd.rank() == 1 and not has_died.exists():
            has_died.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        total = int(rd.allreduce(np.array(rd.rank() + 1), op=rd.Sum))
        hosts = sorted(set(rd.allgather_object(socket.gethostname())))
        if rd.rank() == 0:
            result.write_text(json.dumps([total, hosts]))

    DataParallelTrainer(
        train,
        backend_config=RoundelConfig(),
        scaling_config=ray.train.ScalingConfig(num_workers=3),
        run_config=ray.train.RunConfig(failure_config=ray.train.FailureConfig(max_failures=1)),
    ).fit()
    assert has_died.exists() and json.loads(result.read_text()) == [6, ["node1", "node2"]]


@slow
@in_driver(timeout=300)
def test_the_page():
    fixed, *others = examples_in("docs/guides/ray.md")
    names = {"__name__": "__main__"}
    exec(fixed.replace("ray.init()", ""), names)
    assert names["results"] == [6.0] * 4
    with contextlib.redirect_stdout(output := io.StringIO()):
        exec("\n".join(others), names)
    assert "{'step': 99}" in output.getvalue()
    assert set(names["steps"]) == {100}
    assert names["result"].error is None
