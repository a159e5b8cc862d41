#!/usr/bin/env bash
# A run on Slurm, from an environment with distampi that every node can see:
#
#   sbatch --nodes=8 cluster/slurm.sh CONFIG OUT [options of `distampi solve`]
#
# OUT is on a shared file system, or a URI. A job that is requeued resumes from it.
#SBATCH --job-name=distampi
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=10:00:00
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --open-mode=append
set -euo pipefail

if (($# < 2)); then
  echo "usage: sbatch cluster/slurm.sh CONFIG OUT [options of distampi solve]" >&2
  exit 2
fi
config=$1 out=$2
shift 2

# A token for this job alone. It travels in the environment, so it is in no file and no command.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0

# This script runs on the first node, which becomes the head.
port=${DISTAMPI_PORT:-6379}
address=$SLURMD_NODENAME:$port

trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT
# Each node offers the CPUs that the job holds there. Ray would count the machine's.
ray start --head --block --port="$port" --num-cpus="$SLURM_CPUS_ON_NODE" --include-dashboard=false &
head=$!

deadline=$((SECONDS + 300))
until ray health-check --address="$address" &>/dev/null; do
  if ! kill -0 "$head" 2>/dev/null || ((SECONDS > deadline)); then
    echo "Ray's head did not start at $address. If the port is taken, set DISTAMPI_PORT." >&2
    exit 1
  fi
  sleep 1
done

# The run starts at once, and takes the other nodes on as they join. It outlives any of them.
if ((others = SLURM_JOB_NUM_NODES - 1)); then
  srun --nodes="$others" --ntasks="$others" --exclude="$SLURMD_NODENAME" --cpu-bind=none \
    --export=ALL --no-kill --kill-on-bad-exit=0 --wait=0 \
    sh -c 'exec ray start --block --address="$0" --num-cpus="$SLURM_CPUS_ON_NODE"' "$address" &
fi

distampi solve --address="$address" --out="$out" "$@" -- "$config"
