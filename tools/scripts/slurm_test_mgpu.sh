#!/usr/bin/env bash
# Usage: slurm_test_mgpu.sh PARTITION GPUS [arguments of test.py]
exec bash "$(dirname "$0")/slurm.sh" test "${1:-}" eval "${@:2}"
