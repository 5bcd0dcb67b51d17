"""Times Roundel on GPUs: the fusion kernels, allreduce against NCCL, training against DDP."""

import argparse
import subprocess
import sys

import torch

from benchmarks.collectives.roundel_bench import BENCH, compare, table
from benchmarks.common.jobs import launch
from roundel_launcher.commands.info import prefix

# NCCL accepts two ranks on one GPU if their host ids differ, and then uses sockets.
AS_HOSTS = [
    *("sh", "-c", 'NCCL_HOSTID=$$ exec "$@"', "sh"),
    *("env", "NCCL_SOCKET_IFNAME=lo", "NCCL_IB_DISABLE=1"),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    gpus = torch.cuda.device_count()
    ranks, wrapper = (gpus, []) if gpus > 1 else (2, AS_HOSTS)
    subprocess.run([prefix() / "lib/roundel-bench-fusion"], check=True)

    sharing = "" if gpus > 1 else ", sharing one GPU and talking over sockets"
    print(f"\nAllreduce on {ranks} ranks{sharing}", flush=True)
    sizes = ["-b", "64M", "-e", "256M", "-f", "4", "-w", "2"]
    rows = compare(ranks, [*wrapper, *BENCH, "--device", "cuda", *sizes], "nccl", rounds)
    print(table(rows, "NCCL"))

    print(f"\nTraining on {ranks} ranks{sharing}", flush=True)
    print(launch(ranks, [*wrapper, sys.executable, "-m", "benchmarks.training.gpu_step"]))


if __name__ == "__main__":
    main()
