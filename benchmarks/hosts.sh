#!/usr/bin/env bash
# Run a command on the first of COUNT hosts, which are network namespaces with no way out.
#
#   benchmarks/hosts.sh 4 python benchmarks/busy.py
#
# Host K has the address 10.77.0.K, and `on K COMMAND` runs there. Nothing outlives the command.
# It needs root and iproute2.
set -euo pipefail

if [[ -z ${HOSTS:-} ]]; then
  scratch=$(mktemp -d /tmp/hosts.XXXX)
  trap 'rm -rf "$scratch"' EXIT
  export XDG_CACHE_HOME=${XDG_CACHE_HOME:-$HOME/.cache}
  HOSTS=$1 HOME=$scratch unshare --net --pid --fork --kill-child --mount-proc "$0" "${@:2}"
  exit
fi

export AWS_EC2_METADATA_DISABLED=true RAY_AUTH_MODE=token
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN PATH=$HOME/bin:$PATH
echo '{}' >"$HOME/ray_bootstrap_config.yaml"  # or a head asks the clouds' metadata services

mkdir -p /run/netns "$HOME/bin"
mount -t tmpfs names /run/netns
ip link add bridge up type bridge
for ((k = 1; k <= HOSTS; k++)); do
  ip netns add "host$k"
  ip link add "link$k" up master bridge type veth peer name eth0 netns "host$k"
  ip -n "host$k" -batch - <<<"address add 10.77.0.$k/24 dev eth0
link set eth0 up
link set lo up"
  mkdir "$HOME/h$k" "$HOME/shm$k"
  mount -t tmpfs shm "$HOME/shm$k"
done

# Ray learns its own address from the route to a public one, and is told it here instead.
cat >"$HOME/bin/sitecustomize.py" <<'PYTHON'
import os
import sys
from importlib.machinery import PathFinder, SourceFileLoader


class Told(SourceFileLoader):
    @staticmethod
    def find_spec(name, path, target=None):
        if name == "ray._common.network_utils":
            spec = PathFinder.find_spec(name, path)
            spec.loader = Told(name, spec.origin)
            return spec

    def exec_module(self, module):
        super().exec_module(module)
        module.node_ip_address_from_perspective = lambda *_, **__: os.environ["HOST_ADDRESS"]


sys.meta_path.insert(0, Told)
PYTHON
cat >"$HOME/bin/on" <<'SHELL'
#!/bin/sh
export HOST_ADDRESS=10.77.0.$1 RAY_TMPDIR=$HOME/h$1 RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=1
export PYTHONPATH=$HOME/bin${PYTHONPATH:+:$PYTHONPATH}
exec ip netns exec "host$1" sh -c 'mount --bind "$HOME/shm$0" /dev/shm && exec "$@"' "$@"
SHELL
chmod +x "$HOME/bin/on"
on 1 "$@"
