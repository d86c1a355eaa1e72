#!/usr/bin/env bash
# Usage: dist_test.sh GPUS [arguments of test.py]. All GPUs are in this machine.
set -euo pipefail
scripts="$(dirname "$0")"
exec "${PYTHON:-python3}" "$scripts/launch.py" --standalone --local-addr=127.0.0.1 --nproc-per-node="${1:?give the number of GPUs}" --max-restarts=0 \
    -- "$scripts/../test.py" "${@:2}"
