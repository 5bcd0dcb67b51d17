"""Jobs on a real Spark cluster with two executors."""

import contextlib
import datetime
import importlib
import io
import os
import signal
import socket
import subprocess
import sys
import time

import cloudpickle
import numpy as np
import pytest

import roundel.numpy as rd
import roundel.spark
import spark_cluster
from cluster_driver import (
    ClusterDriver,
    assert_no_job_is_left,
    eventually,
    examples_in,
    in_driver,
    new_marker,
    press_ctrl_c,
    processes_with,
    when_exists,
)
from cluster_programs import assert_descended, descending, summing_for_ever
from roundel.spark.task import get_partition
from testbed import needs_hosts

cloudpickle.register_pickle_by_value(sys.modules[__name__])
pytestmark = [needs_hosts, pytest.mark.timeout(600)]
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def shared_driver():
    with contextlib.closing(ClusterDriver(spark_cluster.start, spark_cluster.VARIABLES)) as driver:
        yield driver


@pytest.fixture
def driver(shared_driver):
    shared_driver.run(spark_cluster.wait_for_executors, 240)
    yield shared_driver
    shared_driver.run(spark_cluster.assert_no_spark_job_is_left, 100)


def executors():
    return processes_with("CoarseGrainedExecutorBackend")


def reading_rows(batch_size):
    def function():
        rd.init()
        partition, epochs = get_partition(), []
        for _ in range(2):
            batches = list(partition.batches(batch_size))
            counts = [int(rd.allreduce(np.array(len(batch)), op=rd.Sum)) for batch in batches]
            epochs.append([row for batch in batches for row in batch.to_pylist()])
        assert epochs[0] == epochs[1]
        unpadded = [len(batch) for batch in partition.batches(batch_size, pad=False)]
        facts = partition.total_rows, counts, str(batches[0].schema) if batches else ""
        return partition.index, epochs[0], unpadded, facts

    return function


@in_driver()
def test_ranks_get_their_tasks_resources_until_one_is_killed():
    import horovod.spark

    def describe(base, factor):
        import shipped

        rd.init()
        print("from rank", rd.rank())
        total = int(rd.allreduce(np.array(base + factor * rd.rank()), op=rd.Sum))
        names = "HOROVOD_LOCAL_RANK", "GIVEN", "ONLY_HERE", "OMP_NUM_THREADS"
        facts = [rd.rank(), total, shipped.ANSWER, *map(os.getenv, names)]
        return facts, horovod.spark.task.get_available_devices()

    os.environ["ONLY_HERE"], output = "the driver", io.StringIO()
    results = horovod.spark.run(describe, [1], {"factor": 10}, env={"GIVEN": "yes"}, stdout=output)
    facts, gpus = zip(*results, strict=True)
    assert list(facts) == [[rank, 64, 42, str(rank), "yes", None, "1"] for rank in range(4)]
    assert sorted(gpus) == [["0"], ["0"], ["1"], ["1"]]
    assert sorted(output.getvalue().splitlines()) == [
        f"[{rank}]<stdout>:from rank {rank}" for rank in range(4)
    ]

    with pytest.raises(RuntimeError, match=r"rank 2 \(node1, pid \d+\) was killed by signal 9"):
        roundel.spark.run(summing_for_ever(new_marker(), dies_on=2), num_proc=3)
    with pytest.raises(TimeoutError, match=r"needs 5 tasks at the same time.* after 1 s"):
        roundel.spark.run(rd.init, num_proc=5, start_timeout=1)


@in_driver()
def test_unequal_partitions_give_each_row_once():
    # Of its three partitions, the first keeps all its rows, the second none, and the third 7.
    frame = spark_cluster.session.range(0, 750, numPartitions=3).where("id < 250 OR id >= 743")
    frame = frame.selectExpr("id", "string(id) AS `as.text`", "timestamp_seconds(id) AS time")
    indices, rows, unpadded, facts = zip(
        *roundel.spark.run(reading_rows(120), data=frame), strict=True
    )
    assert indices == (0, 1, 2)
    assert [[row["id"] for row in own] for own in rows] == [[*range(250)], [], [*range(743, 750)]]
    moment = datetime.datetime.fromtimestamp(749, datetime.timezone.utc)
    assert rows[2][-1] == {"id": 749, "as.text": "749", "time": moment}
    assert unpadded == ([120, 120, 10], [], [7])
    assert facts[0][:2] == (257, [127, 120, 10]) and facts[0] == facts[1] == facts[2]


@pytest.mark.parametrize("name", ["run", pytest.param("run_elastic", marks=slow)])
@in_driver()
def test_shared_variables_work_as_in_sparks_own_tasks(name):
    from pyspark import AccumulatorParam

    class Union(AccumulatorParam):
        def zero(self, value):
            return set()

        def addInPlace(self, left, right):
            left |= right
            return left

    context = spark_cluster.session.sparkContext
    weights = context.broadcast([3, 40])

    def accumulators():
        return context.accumulator(500), context.accumulator({"driver"}, Union())

    def add(index, total, seen):
        total += weights.value[index]
        total.add(6000)
        seen.add({index})
        return index

    in_tasks, in_ranks = accumulators(), accumulators()
    context.parallelize([0, 1], 2).foreach(lambda index: add(index, *in_tasks))

    def function():
        rd.init()
        with pytest.raises(RuntimeError, match="only the driver can read"):
            print(in_ranks[0].value)
        return add(rd.rank(), *in_ranks)

    assert getattr(roundel.spark, name)(function, num_proc=2) == [0, 1]
    for total, seen in in_tasks, in_ranks:
        assert (total.value, seen.value) == (12543, {"driver", 0, 1})


@in_driver()
def test_an_elastic_job_replaces_a_killed_worker():
    def on_step(state):
        if state.step == 10 and os.environ["ROUNDEL_ELASTIC"] == "2":
            os.kill(os.getpid(), signal.SIGKILL)
        return state.step != 20 or rd.size() == 3

    results = roundel.spark.run_elastic(descending(on_step), num_proc=3, min_num_proc=2)
    assert_descended(results, 3)
    assert sorted(result["worker"] for result in results) == [0, 1, 3]


@pytest.mark.parametrize("name", ["keras", "torch", "lightning", "common.store"])
def test_an_estimator_says_what_to_use(name):
    with pytest.raises(ImportError, match=r"horovod\.spark\.run\(train, data=dataframe\) instead"):
        importlib.import_module(f"horovod.spark.{name}")


def test_bad_arguments_are_named(monkeypatch):
    with pytest.raises(RuntimeError, match="no active SparkContext"):
        roundel.spark.run(print)
    with pytest.raises(ValueError, match="num_proc is 0, but"):
        roundel.spark.run(print, num_proc=0)
    with pytest.raises(ValueError, match="num_proc is 2, but it must be a whole number from 3"):
        roundel.spark.run_elastic(print, num_proc=2, min_num_proc=3)
    with pytest.raises(ValueError, match="cannot be an environment variable"):
        roundel.spark.run(print, env={"A=B": "C"})
    with pytest.raises(RuntimeError, match=r"not a rank of roundel\.spark\.run"):
        roundel.spark.task.get_available_devices()
    with pytest.raises(TypeError, match="args must be a list or a tuple, not str"):
        roundel.spark.run(print, "path")
    for stream in "log.txt", io.BytesIO():
        with pytest.raises(TypeError, match="stdout must be a file that is open for text"):
            roundel.spark.run(print, stdout=stream)
    monkeypatch.setitem(sys.modules, "cryptography", None)
    with pytest.raises(ModuleNotFoundError, match="pip install cryptography"):
        roundel.spark.run_elastic(print)


@slow
@in_driver()
def test_rows_are_repartitioned_even_if_there_are_few_or_none():
    for count in 1000, 2, 0:
        frame = spark_cluster.session.range(1000).distinct().where(f"id < {count}")
        results = roundel.spark.run(reading_rows(64), data=frame, num_proc=3)
        assert len(results) == 3
        assert sorted(row["id"] for result in results for row in result[1]) == list(range(count))


@slow
@in_driver()
def test_a_task_that_fails_while_it_reads_loses_and_doubles_no_row():
    def failing(attempts):
        def pass_on(batches):
            from pyspark import TaskContext

            yield from batches
            if (
                TaskContext.get().partitionId() == 1
                and TaskContext.get().attemptNumber() < attempts
            ):
                raise OSError("the disk is gone")

        return spark_cluster.session.range(0, 5000, numPartitions=2).mapInArrow(pass_on, "id long")

    results = roundel.spark.run(reading_rows(500), data=failing(1))
    assert [row["id"] for result in results for row in result[1]] == list(range(5000))
    with pytest.raises(RuntimeError, match=r"(?s)the Spark job has failed.*the disk is gone"):
        roundel.spark.run(reading_rows(500), data=failing(4))


@slow
@in_driver()
def test_computing_the_dataframe_does_not_count_as_waiting_for_slots():
    def slowly(batches):
        time.sleep(15)
        yield from batches

    session = spark_cluster.session
    # With this on, Spark would run the shuffle before the job starts.
    session.conf.set("spark.sql.adaptive.enabled", "false")
    frame = session.range(0, 10, numPartitions=1).mapInArrow(slowly, "id long")
    results = roundel.spark.run(reading_rows(4), data=frame, num_proc=2, start_timeout=10)
    session.conf.unset("spark.sql.adaptive.enabled")
    assert sorted(row["id"] for result in results for row in result[1]) == list(range(10))


@slow
def test_a_local_master_whose_tasks_take_two_cores():
    def check():
        assert roundel.spark.run(lambda: os.environ["OMP_NUM_THREADS"]) == ["2", "2"]
        frame = spark_cluster.session.range(0, 100, numPartitions=8)
        with pytest.raises(ValueError, match=r"needs 8 tasks.*local\[4\] runs only 2; pass num_pr"):
            roundel.spark.run(print, data=frame)
        with pytest.raises(ValueError, match="needs 3 tasks"):
            roundel.spark.run_elastic(print, num_proc=3)

        def names():
            return get_partition().table.column_names

        assert roundel.spark.run(names, data=frame.select("id", "id"), num_proc=1) == [["id", "id"]]

    start = spark_cluster.start_locally
    with contextlib.closing(ClusterDriver(start, spark_cluster.VARIABLES)) as driver:
        driver.run(check, 200)


@slow
@in_driver()
def test_an_exception_names_its_rank_and_host():
    text = r"(?s)rank 1 raised KeyError: 'no such label'.*rank 1 \(node1, pid"
    with pytest.raises(RuntimeError, match=text) as caught:
        function = summing_for_ever(new_marker(), raises_on=1)
        roundel.spark.run(function, num_proc=2, env={"ROUNDEL_DUMP_DIR": "dumps"})
    assert isinstance(caught.value.__cause__, KeyError)
    assert f"flight recorder is in {os.path.abspath('dumps')};" in str(caught.value)
    assert "sending_errors" not in str(caught.value)
    with pytest.raises(RuntimeError, match="cannot pickle the function's result"):
        roundel.spark.run(lambda: (number for number in ()), num_proc=1)
    with pytest.raises(ValueError, match="ROUNDEL_PEER_TIMEOUT"):
        roundel.spark.run(print, num_proc=1, env={"ROUNDEL_PEER_TIMEOUT": "soon"})
    with pytest.raises(RuntimeError, match=r"node1: cannot run '/no/python'"):
        roundel.spark.run(print, num_proc=1, executable="/no/python")


@slow
@in_driver()
def test_large_arguments_and_results_arrive_whole():
    numbers = np.random.default_rng(0).integers(256, size=20 << 20, dtype=np.uint8)
    for result in roundel.spark.run(np.flip, [numbers], num_proc=2):
        np.testing.assert_array_equal(result, numbers[::-1])


@slow
@pytest.mark.parametrize("index", [0, 1])
@in_driver()
def test_a_killed_executor_ends_the_job(index):
    when_exists(marker := new_marker(), executors()[index].kill)
    with pytest.raises(RuntimeError, match=r"(?s)node1: the Spark task .*executor was lost.*ranks"):
        roundel.spark.run(summing_for_ever(marker))


@slow
@in_driver(timeout=300)
def test_an_elastic_job_outlives_an_executor():
    marker = new_marker()

    def on_step(state):
        if state.step == 10:
            marker.touch()
        return rd.size() == {10: 2, 20: 4}.get(state.step, rd.size())

    when_exists(marker, executors()[0].kill)
    results = roundel.spark.run_elastic(descending(on_step), min_num_proc=2)
    assert_descended(results, 4)
    assert [results[0]["sizes"][step] for step in (9, 10, 20)] == [4, 2, 4]


@slow
@pytest.mark.parametrize("name", ["run", "run_elastic"])
@in_driver()
def test_ctrl_c_and_cancelling_end_the_job(name):
    run, context = getattr(roundel.spark, name), spark_cluster.session.sparkContext
    when_exists(marker := new_marker(), press_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        run(summing_for_ever(marker), num_proc=2)
    assert_no_job_is_left()

    context.setJobGroup("the user's", "training")
    when_exists(marker := new_marker(), lambda: context.cancelJobGroup("the user's"))
    with pytest.raises(RuntimeError, match="cancelled"):
        run(summing_for_ever(marker), num_proc=2)


@slow
@in_driver(timeout=300)
def test_the_page():
    names = {"__name__": "__main__"}
    exec("\n".join(examples_in("docs/guides/spark.md")), names)
    assert names["results"] == [1.0, 1.0]
    np.testing.assert_allclose(names["weights"], [3, 3], rtol=1e-6)
    assert set(names["steps"]) == {100}


@slow
def test_two_hosts_of_which_one_is_lost_and_then_the_driver():
    def check():
        def place():
            rd.init()
            return socket.gethostname(), rd.local_rank(), os.environ["HOROVOD_LOCAL_RANK"]

        hosts, *local_ranks = zip(*roundel.spark.run(place), strict=True)
        assert sorted(hosts[::2]) == ["node1", "node2"] and hosts[::2] == hosts[1::2]
        assert local_ranks == [(0, 1, 0, 1), ("0", "1", "0", "1")]

        when_exists(marker := new_marker(), spark_cluster.node2.kill)
        with pytest.raises(RuntimeError, match=r"(?s)failed: node2: the Spark task.*out of reach"):
            roundel.spark.run(summing_for_ever(marker))
        assert_no_job_is_left()

        spark_cluster.session.stop()
        command = [sys.executable, "-c", OTHER_DRIVER, marker := new_marker()]
        with subprocess.Popen(command) as other:
            try:
                eventually(marker.exists, 200)
            finally:
                other.kill()
        assert_no_job_is_left()
        eventually(lambda: not executors())

    start = spark_cluster.start_on_two_hosts
    with contextlib.closing(ClusterDriver(start, spark_cluster.VARIABLES)) as driver:
        driver.run(check, 350)


OTHER_DRIVER = """
import pathlib, sys, time, pyspark, roundel.spark

settings = pyspark.SparkConf().setMaster("spark://10.77.0.1:7077").setAppName("other")
settings.setAll([("spark.driver.host", "10.77.0.1"), ("spark.driver.bindAddress", "10.77.0.1")])
pyspark.SparkContext(conf=settings.set("spark.ui.enabled", "false"))
marker = pathlib.Path(sys.argv[1])
roundel.spark.run(lambda: marker.touch() or time.sleep(1000), num_proc=2)
"""
