#!/usr/bin/env bash
# OpenPCDet's other name for dist_test.sh.
exec bash "$(dirname "$0")/dist_test.sh" "$@"
