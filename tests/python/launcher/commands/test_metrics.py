"""The metrics, the alerts and the dashboard, with a real Prometheus."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import urllib.parse
import urllib.request

import psutil
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

import roundel.numpy as rd
from harness import (
    ROOT,
    ROUNDEL,
    assert_gone,
    assert_succeeded,
    requires,
    run_command,
    run_on_ranks,
    run_script,
    time_limit,
)
from live_jobs import counters_of, endless_job, eventually
from roundel import _core
from roundel_launcher import cli

PROGRAMS = ROOT / "build/prometheus/root/usr/bin"
SHIPPED = ROOT / "deploy/prometheus"
needs_prometheus = requires(PROGRAMS.is_dir(), "Prometheus, which ./dev test unpacks")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def get(port, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}{path}", timeout=30) as response:
        return response.read().decode()


def scrape(port, name):
    """One metric's values, by job and rank."""
    samples = (s for f in text_string_to_metric_families(get(port, "/metrics")) for s in f.samples)
    return {(s.labels["job_id"], s.labels.get("rank")): s.value for s in samples if s.name == name}


def listening_addresses(processes):
    connections = (each for process in processes for each in process.net_connections("tcp"))
    return [tuple(each.laddr) for each in connections if each.status == psutil.CONN_LISTEN]


@contextlib.contextmanager
def prometheus_for(target, folder):
    """Yield a function that runs a query."""
    scraping = {"job_name": "roundel", "static_configs": [{"targets": [f"127.0.0.1:{target}"]}]}
    config = {
        "global": {"scrape_interval": "3s", "evaluation_interval": "1s"},
        "rule_files": [str(SHIPPED / "alerts.yml")],
        "scrape_configs": [scraping],
    }
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    port = free_port()
    command = [PROGRAMS / "prometheus", f"--web.listen-address=127.0.0.1:{port}"]
    command += ["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--log.level=error"]

    def query(expression):
        reply = get(port, "/api/v1/query?" + urllib.parse.urlencode({"query": expression}))
        return json.loads(reply)["data"]["result"]

    with subprocess.Popen(command, cwd=folder) as server, time_limit(server, 150):
        yield query


@needs_prometheus
def test_prometheus_scrapes_a_job_fills_the_dashboard_and_names_the_straggler(tmp_path):
    def fills_the_dashboard():
        dashboard = json.loads((SHIPPED / "grafana-dashboard.json").read_text())
        for target in (target for panel in dashboard["panels"] for target in panel["targets"]):
            expression = target["expr"].replace("$job_id", job).replace("$__rate_interval", "1m")
            assert query(expression), expression

    def alerts():
        (alert,) = query('ALERTS{alertname="RoundelStraggler"}')
        assert (alert["metric"]["job_id"], alert["metric"]["rank"]) == (job, "2")

    port = free_port()
    with (
        prometheus_for(port, tmp_path) as query,
        endless_job(3, "2", "--metrics-port", str(port)) as job,
    ):
        eventually(fills_the_dashboard)
        eventually(alerts)
        (per_operation,) = query("avg(roundel_input_bytes_total / roundel_operations_total)")
        assert per_operation["value"][1] == "8000"
        check = [PROGRAMS / "promtool", "check", "metrics"]
        subprocess.run(check, input=get(port, "/metrics"), text=True, timeout=60, check=True)


@needs_prometheus
def test_each_alert_fires_for_its_fault_and_not_for_a_healthy_job(tmp_path):
    """A sample a minute. Each job is named after the one alert that it should raise."""
    healthy = {
        "rank_up": "1x130",
        "operations_total": "0+600x130",
        "steps_total": "0+60x130",
        "straggler": "0x120 1 0x9",
        "failed_operations_total": "0x130",
        "generation": "0x110 1x20",
        "ranks": "2x130",
    }
    faults = {
        "Healthy": {},
        "Ended": {name: values.replace("x130", "x90") for name, values in healthy.items()},
        "RoundelRankSilent": {"rank_up": "1x125 0x5"},
        "RoundelJobStalled": {"operations_total": "0+600x115 69000x15"},
        "RoundelStraggler": {"straggler": "0x110 1x20"},
        "RoundelJobSlower": {"steps_total": "0+60x95 5700+20x35"},
        "RoundelOperationsFailing": {"failed_operations_total": "0x125 1x5"},
        "RoundelJobUnstable": {"generation": "0x120 1+1x10"},
    }
    series = [
        {"series": f'roundel_{name}{{job_id="{job}"}}', "values": values}
        for job, fault in faults.items()
        for name, values in (healthy | fault).items()
    ]
    (group,) = yaml.safe_load((SHIPPED / "alerts.yml").read_text())["groups"]
    names = [rule["alert"] for rule in group["rules"]]
    firing = {
        "expr": 'sum by (alertname, job_id) (ALERTS{alertstate="firing"})',
        "eval_time": "130m",
        "exp_samples": [{"labels": f'{{alertname="{n}",job_id="{n}"}}', "value": 1} for n in names],
    }
    case = {"interval": "1m", "input_series": series, "promql_expr_test": [firing]}
    file = tmp_path / "test.yml"
    file.write_text(yaml.safe_dump({"rule_files": [str(SHIPPED / "alerts.yml")], "tests": [case]}))
    assert_succeeded(run_command([PROGRAMS / "promtool", "test", "rules", file]))


def test_it_is_off_unless_asked_for():
    def body():
        assert psutil.Process().children() == []

    run_on_ranks(1, body)


def test_the_setting_serves_on_the_loopback_through_every_init():
    port = free_port()

    def body():
        for _ in range(2):
            if rd.rank() == 0:
                job = _core.job_id().partition("-")[0]
                up = eventually(lambda: scrape(port, "roundel_rank_up"))
                assert up.keys() == {(job, "0"), (job, "1")}
                assert listening_addresses(psutil.Process().children()) == [("127.0.0.1", port)]
            rd.barrier()
            rd.shutdown()
            assert psutil.Process().children() == []
            rd.init()

    run_on_ranks(2, body, settings={"ROUNDEL_METRICS_PORT": str(port)})


def test_the_endpoint_outlasts_a_frozen_rank_0_but_not_a_killed_one():
    def shows_rank_0_down():
        assert scrape(port, "roundel_rank_up") == {(job, "0"): 0, (job, "1"): 1}

    port = free_port()
    with endless_job(2, "1", ROUNDEL_METRICS_PORT=str(port)) as job:
        rank_0 = psutil.Process(counters_of(job)[0]["pid"])
        (exporter,) = rank_0.children()
        rank_0.suspend()
        eventually(shows_rank_0_down)
        rank_0.kill()
        assert_gone([exporter])


def test_the_command_serves_a_job_that_starts_later_and_ends_with_a_process():
    def shows_the_job():
        assert scrape(port, "roundel_ranks")[job, None] == 2

    with subprocess.Popen(["sleep", "100"]) as other, time_limit(other, 100):
        command = [*ROUNDEL, "metrics", "--port=0", f"--pid={other.pid}"]
        exporter = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        with exporter, time_limit(exporter, 100):
            port = urllib.parse.urlsplit(exporter.stderr.readline().split()[-1]).port
            with endless_job(2, "1") as job:
                eventually(shows_the_job)
            os.kill(other.pid, signal.SIGTERM)
            other.wait()
            assert exporter.wait() == 0


def test_a_port_that_is_taken_is_reported_and_the_job_goes_on():
    source = """
    import psutil, roundel.numpy as rd
    rd.init()
    psutil.wait_procs(psutil.Process().children())
    """
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = run_script(1, source, "--no-mpi", "--metrics-port", port)
    assert_succeeded(result)
    assert f"cannot serve metrics at port {port} of '127.0.0.1'" in result.stderr


@pytest.mark.parametrize("flag", ["--port=65536", "--port=http", "--pid=-1", "--pid=99999999"])
def test_a_bad_flag_is_refused(capsys, flag):
    with pytest.raises(SystemExit):
        cli.main(["metrics", flag])
    assert flag.partition("=")[0] in capsys.readouterr().err
