"""How long the quick study takes, and how well 200 small runs pack on Ray.

    python benchmarks/study.py [RUNS]

The ideal is the runs' summed time on one thread each, divided by the cores. Both sides measure
and store every run. Starting Ray and its workers is timed apart.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import table, timed

import distampi as da
from distampi.runtime.ray.connection import connected
from distampi.system import machine

QUICK = Path(__file__).parents[1] / "configs" / "studies" / "quick.toml"
PROBLEM = da.problems.Manufactured(dim=1, smoothness=2.0, gamma=0.5, actions=2)
METHOD = da.AMPI(n=100_000, iterations=8, literal=True, basis=da.Grid())


def sweep(seeds, cluster):
    with tempfile.TemporaryDirectory() as out:
        seconds, runs = timed(da.sweep, PROBLEM, METHOD, seeds=seeds, cluster=cluster, out=out)
    assert runs["sup_error"].null_count == 0, runs["reason"]
    return seconds


def main(count=200):
    cores = machine.cores()
    sweep(1, da.Local(threads=1))  # compile, or load what was compiled
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "distampi", "study", QUICK, "--out", out]
        quick, _ = timed(subprocess.run, command, check=True, capture_output=True)
    table("study", "seconds")("configs/studies/quick.toml", quick)

    solo, started = sweep(count, da.Local(threads=1)), time.perf_counter()
    with connected(da.Ray()):
        sweep(2 * cores, da.Ray())
        start_up = time.perf_counter() - started
        packed = sweep(count, da.Ray())
    row = table("runs", "cores", "solo, s", "on Ray, s", "ratio", "start-up, s", "ratio with it")
    ideal = solo / cores
    row(count, cores, solo, packed, packed / ideal, start_up, (packed + start_up) / ideal)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
