#!/usr/bin/env bash
# Usage: slurm.sh train|test PARTITION JOB_NAME GPUS [arguments]
# Starts one torchrun on each node, so that a rank's death restarts the ranks and does not end the job.
set -euo pipefail
scripts="$(cd "$(dirname "$0")" && pwd)"
command="$1" partition="${2:?give the partition}" job="${3:?give a job name}" gpus="${4:?give the number of GPUs}"
per_node="${GPUS_PER_NODE:-$((gpus < 8 ? gpus : 8))}"
nodes=$((gpus / per_node))
if ((gpus % per_node)); then
    echo "error: $gpus GPUs do not fill nodes of $per_node; set GPUS_PER_NODE" >&2
    exit 1
fi

if [[ -z "${PCDET_ON_NODE:-}" ]]; then
    # shellcheck disable=SC2086  # SRUN_ARGS holds several words
    PCDET_ON_NODE=1 exec srun --partition="$partition" --job-name="$job" --nodes="$nodes" --ntasks-per-node=1 \
        --gres="gpu:$per_node" --cpus-per-task=$((per_node * ${CPUS_PER_TASK:-5})) --kill-on-bad-exit=1 ${SRUN_ARGS:-} \
        bash "$scripts/slurm.sh" "$@"
fi

first_node="$(scontrol show hostnames "$SLURM_STEP_NODELIST" | sed -n 1p)"
restarts=$([[ "$command" == train ]] && echo 20 || echo 0)
exec "${PYTHON:-python3}" "$scripts/launch.py" --nnodes="$nodes" --nproc-per-node="$per_node" --max-restarts="$restarts" \
    --rdzv-backend=c10d --rdzv-id="$SLURM_JOB_ID" --rdzv-endpoint="$first_node:${PORT:-$((20000 + SLURM_JOB_ID % 10000))}" \
    -- "$scripts/../$command.py" "${@:5}"
