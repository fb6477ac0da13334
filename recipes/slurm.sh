#!/bin/bash
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append

# sbatch recipes/slurm.sh DATA RUN --config recipes/cosmoflow.yaml
# The job saves and requeues itself before its time limit, until the run has finished.
set -euo pipefail
data=$1 run=$2
shift 2

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
ranks=${SLURM_GPUS_ON_NODE:-1}
export OMP_NUM_THREADS=$((SLURM_CPUS_PER_TASK / ranks))
# Coarse levels that do not fit in memory go here. Choose a disk of the node's own.
export COARSEFINE_CACHE=${TMPDIR:-/tmp}/coarsefine

# --requeue covers preemption and failed nodes, but not the time limit. The signal goes through
# scancel, since srun would answer it by killing the ranks before they have saved.
is_out_of_time=false
trap 'is_out_of_time=true; scancel --signal=TERM "$SLURM_JOB_ID"' USR1

# Some versions of srun do not inherit --cpus-per-task. It runs in the background, because the shell
# handles no signal while it waits for a command in the foreground.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=1 torchrun \
  --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "$ranks" --rdzv-backend c10d \
  --rdzv-endpoint "$head:$((20000 + SLURM_JOB_ID % 10000))" --rdzv-id "$SLURM_JOB_ID" \
  -m coarsefine train "$data" --out "$run" --resume "$@" &
status=0
wait $! || status=$?

if $is_out_of_time; then
  wait
  [[ -e $run/summary.json ]] || scontrol requeue "$SLURM_JOB_ID"
  exit 0
fi
exit $status
