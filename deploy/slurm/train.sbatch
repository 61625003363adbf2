#!/usr/bin/env bash
# sbatch train.sbatch MODEL SCRIPT. A requeued job keeps its id, so it gets the very same plan.
#SBATCH --job-name=train
#SBATCH --nodes=8
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
# All of each node's CPUs, and all of its memory.
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
set -euo pipefail
plan=plan-$SLURM_JOB_ID.json

shardplan plan "$1" --cluster "h100:${SLURM_JOB_NUM_NODES}x8" --batch 512 \
  --server "${SHARDPLAN_SERVER:?export the URL of the service}" --name "slurm-$SLURM_JOB_ID" -o "$plan"

exec srun torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node 8 --rdzv-backend c10d \
  --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$(hostname):29500" "$2" "$plan"
