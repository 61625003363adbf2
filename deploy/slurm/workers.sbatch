#!/usr/bin/env bash
# Lends GPU nodes to a shardplan service for an hour, to validate plans.
#SBATCH --job-name=shardplan-workers
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=16
#SBATCH --mem=0
#SBATCH --time=01:00:00
#SBATCH --signal=TERM@60
set -euo pipefail
: "${SHARDPLAN_REDIS_URL:?export it before sbatch}"
export SHARDPLAN_MAX_JOB_BYTES=${SHARDPLAN_MAX_JOB_BYTES:-64GiB}

exec srun shardplan worker --jobs 0
