#!/usr/bin/env bash
# Usage: slurm_test_single.sh PARTITION [arguments of test.py]
exec bash "$(dirname "$0")/slurm.sh" test "${1:-}" eval 1 "${@:2}"
