"""Judges each host's RDMA ports and GPUs. A host need not have any."""

import os
import re
from collections.abc import Iterator, Mapping

from roundel_launcher.agent.facts import Facts
from roundel_launcher.commands.doctor.findings import (
    Check,
    Finding,
    differences,
    error,
    named,
    note,
    skipped,
    split_advice,
    usual,
    warning,
)
from roundel_launcher.commands.doctor.setup import RAISE_LIMIT, size_text

# MPI and NCCL register whole tensors. Systems that were never set up for RDMA allow far less.
MIN_MEMLOCK = 1 << 30
OLDEST_NCCL = (2, 14)


def check_rdma(facts: Mapping[str, Facts]) -> Check:
    equipped = {host: found for host, found in facts.items() if found.rdma_devices}
    if not equipped:
        return skipped("rdma", "no RDMA device")
    findings = [f for host, found in equipped.items() for f in _rdma_findings(host, found)]
    problem = f"it has no RDMA device, unlike {named(equipped)}, so all hosts will use TCP"
    fix = "load its adapter's driver, or leave it out of the job"
    findings += [warning(host, problem, fix) for host in facts if host not in equipped]
    working = {host: found for host, found in equipped.items() if not found.rdma_problem}
    ports = {host: _active_ports(found) for host, found in working.items()}
    fix = "compare `ibv_devinfo` on both, and check the cables and the switch's ports"
    findings += differences("the set of active ports", ports, fix)
    summary = next((found.rdma_choice for found in working.values()), "")
    return Check("rdma", summary, findings)


def check_gpus(facts: Mapping[str, Facts]) -> Check:
    if not any(found.gpus or found.gpus_on_bus for found in facts.values()):
        return skipped("gpu", "no NVIDIA GPU")
    findings = [f for host, found in facts.items() for f in _gpu_findings(host, found)]
    judged = {host: found for host, found in facts.items() if found.gpus or not found.gpus_on_bus}
    counts = {host: str(found.gpus) for host, found in judged.items()}
    findings += differences("the number of GPUs", counts, "look for a lost one with `nvidia-smi`")
    drivers = {host: found.driver for host, found in facts.items() if found.gpus}
    findings += differences("the driver", drivers, "install the same driver on every host")
    nccls = {host: found.nccl for host, found in facts.items() if found.nccl}
    fix = "install the same NCCL on every host, or tensors go through host memory"
    findings += differences("NCCL", nccls, fix)
    parts = [f"driver {usual(drivers.values())}", f"NCCL {usual(nccls.values())}"]
    if all(found.has_peer_memory and found.rdma_devices for found in facts.values()):
        parts.append("GPUDirect RDMA")
    cuda = usual(found.cuda for found in facts.values() if found.cuda)
    return Check("gpu", f"{', '.join(parts)}; {cuda}", findings)


def _rdma_findings(host: str, facts: Facts) -> Iterator[Finding]:
    if facts.rdma_problem:
        is_required = os.environ.get("ROUNDEL_TRANSPORT", "").strip().lower() == "verbs"
        rejections = re.findall(r"\S+: rejected.*?(?=\. \S+: rejected|$)", facts.rdma_problem)
        for text in rejections or [facts.rdma_problem]:
            problem, fix = split_advice(text, "check the device with `ibv_devinfo -v`")
            yield (error if is_required else warning)(host, f"RDMA fails: {problem}", fix)
    elif down := re.findall(r"(\S+) \(\w+, down\)", facts.rdma_ports):
        fix = "if that is not meant, check the cable, and the subnet manager or the interface"
        yield note(host, f"down: {', '.join(down)}", fix)
    limit = facts.memlock_limit
    if limit is not None and limit < MIN_MEMLOCK and "memlock" not in facts.rdma_problem:
        problem = f"memlock is {size_text(limit)}, too little for MPI and NCCL on RDMA"
        yield warning(host, problem, f"lift `ulimit -l`, {RAISE_LIMIT}")


def _active_ports(facts: Facts) -> str:
    """Without their names, which may differ between equal hosts."""
    ports = sorted(re.findall(r"\((\w+), active, (.*?)\)", facts.rdma_ports))
    return " + ".join(f"{ports.count(port)} x ({', '.join(port)})" for port in dict.fromkeys(ports))


def _gpu_findings(host: str, facts: Facts) -> Iterator[Finding]:
    if not facts.gpus:
        if facts.gpus_on_bus:
            fix = "install or load the NVIDIA driver; start a container with --gpus all"
            yield warning(host, "it has an NVIDIA GPU, but no /dev/nvidia0", fix)
        return
    if facts.cuda_problem:
        fix = "check `nvidia-smi` and CUDA_VISIBLE_DEVICES there"
        # A build without CUDA, or hidden GPUs, may be meant for a job on CPUs.
        is_meant = not facts.has_cuda_module or "no GPU is visible" in facts.cuda_problem
        yield (warning if is_meant else error)(host, *split_advice(facts.cuda_problem, fix))
    if not facts.nccl or tuple(map(int, facts.nccl.split("."))) < OLDEST_NCCL:
        state = f"{facts.nccl} is too old" if facts.nccl else "is missing"
        fix = "install NCCL 2.14 or newer, or a PyTorch wheel for CUDA, which brings it"
        yield warning(host, f"NCCL {state}, so tensors go through host memory", fix)
    if facts.rdma_devices and not facts.has_peer_memory:
        problem = "nvidia-peermem is not loaded, so GPUDirect RDMA works only through DMA-BUF"
        fix = "run `modprobe nvidia-peermem`, unless you use NVIDIA's open kernel modules"
        yield note(host, problem, fix)
