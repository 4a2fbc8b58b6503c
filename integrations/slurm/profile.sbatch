#!/usr/bin/env bash
# Runs a training script on several nodes with torchrun, and records a window of every rank.
#
#   sbatch --nodes=2 --gpus-per-node=8 profile.sbatch [FLAGS OF stepsight run] -- train.py [ITS ARGUMENTS]
#
# Submit it from the job's Python environment, in a folder that all nodes share. NPROC_PER_NODE sets the ranks on a
# node, which by default has one for each of its GPUs.
#SBATCH --job-name=stepsight
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
set -euo pipefail

flags=(--ranks "${STEPSIGHT_RANKS:-all}")
while [ $# -gt 0 ] && [ "$1" != -- ]; do
  flags+=("$1")
  shift
done
if [ $# -lt 2 ]; then
  echo "usage: sbatch profile.sbatch [FLAGS OF stepsight run] -- SCRIPT [ARGUMENTS]" >&2
  exit 2
fi
shift

# A node's name in Slurm need not be one that the network knows.
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
address=$(scontrol show node "${nodes[0]}" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
echo "Ranks follow the order of the nodes: ${nodes[*]}"

# One launcher a node, since only one nsys can sample its GPUs' counters. torchrun takes PET_NODE_RANK for
# --node-rank. Since Slurm 22.05, srun does not inherit --cpus-per-task.
# shellcheck disable=SC2016
exec srun --ntasks-per-node=1 --kill-on-bad-exit ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
  bash -c 'PET_NODE_RANK=$SLURM_NODEID exec "$@"' bash \
  stepsight run "${flags[@]}" -- \
  torchrun --nnodes="${#nodes[@]}" --nproc-per-node="${NPROC_PER_NODE:-gpu}" \
  --master-addr="$address" --master-port="${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}" "$@"
