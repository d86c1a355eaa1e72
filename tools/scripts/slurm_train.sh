#!/usr/bin/env bash
# Usage: slurm_train.sh PARTITION JOB_NAME GPUS [arguments of train.py]
exec bash "$(dirname "$0")/slurm.sh" train "$@"
