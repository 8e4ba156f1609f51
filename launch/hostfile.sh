#!/usr/bin/env bash
# Run a script on several hosts:  launch/hostfile.sh HOSTFILE RANKS script.py [args]
# HOSTFILE has a host per line: "node1:4" or "node1 slots=4".
# Every host needs ssh without a password, and this Python and the script at the same paths.
set -euo pipefail
[ $# -ge 3 ] || { echo "usage: $0 HOSTFILE RANKS script.py [args]" >&2; exit 2; }
exec "${PYTHON:-python}" -m shardparam run --hostfile "$1" -n "${@:2}"
