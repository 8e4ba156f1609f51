#!/usr/bin/env bash
# Run a script on this machine:  launch/local.sh RANKS script.py [args]
set -euo pipefail
[ $# -ge 2 ] || { echo "usage: $0 RANKS script.py [args]" >&2; exit 2; }
exec "${PYTHON:-python}" -m shardparam run -n "$@"
