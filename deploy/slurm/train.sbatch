#!/bin/bash
# Runs a program as one Roundel job, with a rank for each Slurm task. Activate the environment that
# has Roundel, and then:
#
#   sbatch --gpus-per-node=4 deploy/slurm/train.sbatch python train.py --epochs 3
#
# Flags before the script's name override the lines below. Ask for as many tasks as GPUs.
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=2
#SBATCH --time=24:00:00
#SBATCH --output=%x-%j.out
# Two minutes before the time limit, should_stop() turns true on all ranks, so that they can save.
# A program that never calls it ends at that time.
#SBATCH --signal=TERM@120
set -euo pipefail

(($#)) || { echo "usage: sbatch [FLAGS] train.sbatch PROGRAM [ARGS]" >&2; exit 2; }

# Without this, each rank would start a thread for every core of its node.
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$SLURM_CPUS_PER_TASK}
export PYTHONUNBUFFERED=1

# The ranks share a secret through ~/.roundel-secret. Without a shared home, set ROUNDEL_SECRET_FILE.
#
# --mpi=none works however the cluster's MPI was built. The ranks still use shared memory, RDMA and NCCL.
# --kill-on-bad-exit=0 lets the other ranks report a failure, and save, before they exit.
# --cpus-per-task is repeated because srun does not inherit it in Slurm 22.05.
exec srun --label --mpi=none --kill-on-bad-exit=0 --cpus-per-task="$SLURM_CPUS_PER_TASK" "$@"
