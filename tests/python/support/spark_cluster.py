"""Spark with two executors, each with 2 slots and 2 GPUs that exist only in Spark's books."""

import os
import subprocess
import sys
from pathlib import Path

from cluster_driver import eventually, start_on_node2

VARIABLES = {
    "SPARK_LOCAL_IP": "127.0.0.1",
    "SPARK_LOCAL_HOSTNAME": "localhost",
    "SPARK_SCALA_VERSION": "2.13",
    "PYSPARK_PYTHON": sys.executable,
    # These take much less CPU time to start.
    "JAVA_TOOL_OPTIONS": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:-UsePerfData",
}
session = node2 = None


def start():
    """Both executors are on node1, and use only its loopback."""
    _start_session("local-cluster[2,2,1024]", "127.0.0.1")


def start_locally():
    """Four threads in the driver's JVM, of which each task takes two."""
    _start_session("local[4]", "127.0.0.1", has_gpus=False, task_cpus=2)


def start_on_two_hosts():
    """A standalone cluster with a worker on each host, which uses the link between them."""
    global node2
    home, master = _set_home(), "spark://10.77.0.1:7077"

    def command(kind, *arguments):
        name = f"org.apache.spark.deploy.{kind.lower()}.{kind}"
        return [f"{home}/bin/spark-class", name, *arguments]

    def variables(ip):
        return os.environ | {"SPARK_LOCAL_IP": ip, "SPARK_LOCAL_HOSTNAME": ip}

    def worker(folder):
        return command("Worker", master, "-c", "2", "-m", "1g", "-d", str(Path.home() / folder))

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    for words in command("Master", "-h", "10.77.0.1"), worker("work1"):
        subprocess.Popen(words, env=variables("10.77.0.1"), **quiet)
    node2 = start_on_node2(worker("work2"), env=variables("10.77.0.2"), **quiet)
    _start_session(master, "10.77.0.1", has_gpus=False)


def _set_home():
    import pyspark

    # Spark's workers write below their home, which is therefore not the installed folder.
    if not (home := Path.home() / "spark").exists():
        home.mkdir()
        for name in "bin", "jars", "python":
            (home / name).symlink_to(Path(pyspark.__file__).parent / name)
    os.environ["SPARK_HOME"] = str(home)
    os.environ["JAVA_TOOL_OPTIONS"] += f" -Djava.io.tmpdir={Path.home()}"
    return home


def _start_session(master, ip, has_gpus=True, task_cpus=1):
    from pyspark.sql import SparkSession

    global session
    _set_home()
    settings = {
        "spark.driver.host": ip,
        "spark.driver.bindAddress": ip,
        "spark.task.cpus": str(task_cpus),
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.execution.arrow.maxRecordsPerBatch": "100",
    }
    if has_gpus:
        script = Path.home() / "gpus"
        script.write_text('#!/bin/sh\necho \'{"name": "gpu", "addresses": ["0", "1"]}\'\n')
        script.chmod(0o755)
        settings |= {
            "spark.worker.resource.gpu.discoveryScript": str(script),
            "spark.worker.resource.gpu.amount": "2",
            "spark.executor.resource.gpu.amount": "2",
            "spark.task.resource.gpu.amount": "1",
        }
    session = SparkSession.builder.master(master).config(map=settings).getOrCreate()
    (shipped := Path.home() / "shipped.py").write_text("ANSWER = 42\n")
    session.sparkContext.addPyFile(str(shipped))
    wait_for_executors()


def wait_for_executors():
    eventually(lambda: session.sparkContext.defaultParallelism == 4, 200)


def assert_no_spark_job_is_left():
    eventually(lambda: not session.sparkContext.statusTracker().getActiveJobsIds())
