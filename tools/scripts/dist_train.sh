#!/usr/bin/env bash
# Usage: dist_train.sh GPUS [arguments of train.py]. All GPUs are in this machine.
set -euo pipefail
scripts="$(dirname "$0")"
exec "${PYTHON:-python3}" "$scripts/launch.py" --standalone --local-addr=127.0.0.1 --nproc-per-node="${1:?give the number of GPUs}" \
    -- "$scripts/../train.py" "${@:2}"
