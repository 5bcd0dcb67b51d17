"""Ray on two hosts, each with 2 CPUs and 2 GPUs that exist only in Ray's books."""

import sys
from pathlib import Path

from cluster_driver import eventually, processes_with, start_on_node2

# With these and the file below, Ray asks no cloud for its metadata, and reports no usage.
VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
    "RAY_memory_monitor_refresh_ms": "0",
    # Idle workers cost a second each.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}
# With those variables `ray start` makes no second node, so this does what `ray.cluster_utils` does.
NODE2 = """
import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams

parameters = RayParams(
    gcs_address=sys.argv[1], node_ip_address="10.77.0.2", num_cpus=2, num_gpus=2,
    resources={"TPU": 0}, object_store_memory=200 << 20, no_monitor=True,
)
node = Node(parameters, head=False)
signal.pause()
"""
node2 = None


def start():
    import ray

    (Path.home() / "ray_bootstrap_config.yaml").write_text("{}")
    (project := Path.home() / "project").mkdir()
    (project / "shipped.py").write_text("ANSWER = 42\n")
    for is_last in False, False, True:
        try:
            ray.init(
                address="local",
                num_cpus=2,
                num_gpus=2,
                resources={"TPU": 0},
                include_dashboard=False,
                object_store_memory=200 << 20,
                _node_ip_address="10.77.0.1",
                runtime_env={"working_dir": str(project), "env_vars": {"FROM_RUNTIME_ENV": "yes"}},
            )
            break
        except Exception:  # Ray gives its own processes little time to start on a busy machine.
            if is_last:
                raise
            ray.shutdown()
    ensure_node2()


def live_nodes():
    import ray

    return [node for node in ray.nodes() if node["Alive"]]


def ensure_node2():
    import ray

    global node2
    if node2 is None or node2.poll() is not None:
        eventually(lambda: len(live_nodes()) == 1, 120)
        address = ray.get_runtime_context().gcs_address
        node2 = start_on_node2([sys.executable, "-c", NODE2, address])
        eventually(lambda: len(live_nodes()) == 2 or node2.poll() is not None, 120)
        assert node2.poll() is None, "Ray did not start on node2"


def kill_node2():
    node2.kill()
    node2.wait()


def assert_released():
    import ray

    def is_all_free():
        free, total = ray.available_resources(), ray.cluster_resources()
        return all(free.get(name) == total[name] for name in ("CPU", "GPU"))

    eventually(lambda: not processes_with("ray::RankActor"))
    groups = ray.util.placement_group_table
    eventually(lambda: all(group["state"] == "REMOVED" for group in groups().values()))
    eventually(is_all_free)
