"""The manifest in deploy/kubernetes, against Kubernetes' schema and on the test hosts."""

import re
import shlex
import sys
from pathlib import Path

import pytest
import yaml

from harness import ROOT
from reports import SOURCE, check_job
from testbed import needs_hosts, run_on_hosts

MANIFEST = ROOT / "deploy/kubernetes/job.yaml"
INDEX_FIELD = "metadata.annotations['batch.kubernetes.io/job-completion-index']"
pytestmark = pytest.mark.skipif(
    not MANIFEST.exists(), reason="the tests were copied without the repository"
)


@pytest.fixture
def objects():
    return {item["kind"]: item for item in yaml.safe_load_all(MANIFEST.read_text())}


@pytest.mark.parametrize("release", ["1.28", "1.37"])
def test_the_schema_accepts_the_manifest_but_not_a_misspelled_field(objects, release):
    import kubernetes_validate

    for item in objects.values():
        assert kubernetes_validate.validate(item, release, strict=True).startswith(release)
    objects["Job"]["spec"]["template"]["spec"]["subDomain"] = "train"
    with pytest.raises(kubernetes_validate.ValidationError, match="subDomain"):
        kubernetes_validate.validate(objects["Job"], release, strict=True)


def test_the_objects_agree(objects):
    job, service = objects["Job"]["spec"], objects["Service"]
    labels, pod = job["template"]["metadata"]["labels"], job["template"]["spec"]
    (container,) = pod["containers"]
    policy = objects["NetworkPolicy"]["spec"]
    assert service["spec"]["clusterIP"] == "None"
    assert service["metadata"]["name"] == pod["subdomain"]
    assert service["spec"]["selector"] == policy["podSelector"]["matchLabels"] == labels
    assert policy["ingress"] == [{"from": [{"podSelector": {"matchLabels": labels}}]}]
    assert job["completions"] == job["parallelism"]
    gpus = container["resources"]["limits"]["nvidia.com/gpu"]
    assert f"--nproc-per-node={gpus}" in container["command"]


def pod_command(container, index):
    """The container's command, with its variables set and expanded as the kubelet would."""
    variables = {}
    for variable in container["env"]:
        match variable:
            case {"value": value}:
                pass
            case {"valueFrom": {"fieldRef": {"fieldPath": path}}} if path == INDEX_FIELD:
                value = str(index)
            case {"valueFrom": {"secretKeyRef": {"name": "train", "key": "secret"}}}:
                value = "5f3a9c1e" * 8 + "\n"  # The manifest's command keeps openssl's newline.
            case _:
                pytest.fail(f"this test cannot fill in {variable}")
        variables[variable["name"]] = value
    words = [re.sub(r"\$\((\w+)\)", lambda m: variables[m[1]], w) for w in container["command"]]
    return [f"{name}={value}" for name, value in variables.items()] + words


@needs_hosts
def test_its_pods_form_one_job(objects, tmp_path):
    name, job = objects["Job"]["metadata"]["name"], objects["Job"]["spec"]
    pod = job["template"]["spec"]
    (tmp_path / "train.py").write_text(SOURCE)
    names = [f"{name}-{index}" for index in range(job["completions"])]
    dns = "".join(f"10.77.0.{k} {host}.{pod['subdomain']}\n" for k, host in enumerate(names, 1))
    lines = []
    for index, host in enumerate(names):
        home, hosts = tmp_path / f"home-{index}", tmp_path / f"hosts-{index}"
        home.mkdir()
        # A pod's bare name resolves only in that pod.
        hosts.write_text(f"127.0.0.1 localhost\n10.77.0.{index + 1} {host}\n{dns}")
        enter = f"nsenter --target $(</run/node{index + 1}.pid) --net --uts --mount"
        command = ["env", "-i", "-C", str(tmp_path), f"PATH={Path(sys.executable).parent}"]
        command += [f"HOME={home}", *pod_command(pod["containers"][0], index)]
        lines += [
            f"{enter} mount --bind {hosts} /etc/hosts",
            f"{enter} hostname {host}",
            f"{enter} {shlex.join(command)} & pods+=($!)",
        ]
    lines.append('for pod in "${pods[@]}"; do wait $pod || exit; done')
    result = run_on_hosts(job["completions"], ["bash", "-c", "\n".join(lines)])
    check_job(result, ["train-0", "train-0", "train-1", "train-1"])
