#!/usr/bin/env bash
# A Ray cluster on this machine, reachable only from it. It runs until Ctrl-C.
#
#   cluster/local.sh [options of `ray start`, such as --num-cpus=4]
#   distampi submit configs/replacement.toml --address http://127.0.0.1:8265 --out "$PWD/run"
set -euo pipefail

export RAY_AUTH_MODE=token
ray get-auth-token --generate >/dev/null  # keeps a token that is already there

# Despite its name, this is the switch that binds every listener to 127.0.0.1.
export RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/

# Unless this file exists, a head asks the clouds' metadata services where it runs.
launcher=$HOME/ray_bootstrap_config.yaml borrowed=
if [[ ! -e $launcher ]]; then
  echo '{}' >"$launcher"
  borrowed=$launcher
fi

# With --block, Ray stops its own processes on a signal. `ray stop` would end other clusters too.
trap 'kill $(jobs -p) 2>/dev/null || true; wait; rm -f -- "$borrowed"' EXIT
ray start --head --block --dashboard-host=127.0.0.1 "$@" &
wait $!
