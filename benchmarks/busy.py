"""How busy a slow simulator keeps workers on separate hosts, from their first step to the end.

    benchmarks/hosts.sh 4 python benchmarks/busy.py [WORKERS_PER_HOST [N]]

The simulator sleeps for 150 µs a step, so that more workers fit here than there are cores.
"""

import os
import sys
import tempfile
import time
import warnings

import numpy as np
from harness import table
from hosts import ADDRESS, Hosts, available

import distampi as da
from distampi.runtime.ray import workers as ray_workers
from distampi.runtime.ray.connection import connected

STEP = 150e-6


class Sleepy:
    """Each call notes in a file when it began, and for how long it slept."""

    def __init__(self, problem, record):
        self._problem, self._record, self._head = problem, record, os.getpid()
        self.domain = problem.domain

    def step(self, states, actions, rng):
        began = time.time()
        time.sleep(STEP * len(states))
        with open(self._record, "a") as file:
            file.write(f"{began} {STEP * len(states)} {int(os.getpid() == self._head)}\n")
        return self._problem.step(states, actions, rng)


def measure(method, workers):
    with tempfile.NamedTemporaryFile() as record:
        solution = da.solve(
            Sleepy(da.problems.Manufactured(dim=2), record.name), method, cluster=da.Ray()
        )
        ended, (began, slept, head) = time.time(), np.loadtxt(record.name).T
    # Each process tries the simulator as it starts, and then waits for the others.
    work = ended - sum(solution.history["seconds"].to_pylist())
    counted = (began >= work) & (head == 0)
    seconds = ended - work
    return seconds, f"{slept[counted].sum() / workers / seconds:.0%}", slept[head == 1].sum()


def main(cpus=8, n=1_000_000):
    warnings.simplefilter("ignore")
    ray_workers.GRACE_SECONDS = 600.0  # on a few cores they start slowly, and all are needed
    (hosts := Hosts(available(), cpus)).start()
    workers = cpus * len(hosts.workers)
    literal = da.AMPI(
        n=n,
        iterations=10,
        evaluation=da.Rollout(steps=1),
        kernel=da.Matern(nu=2.5, lengthscale=0.3),
        basis=da.Nystrom(centers=200),
        ridge=1e-5,
        literal=True,
    )
    row = table("method", "workers", "seconds", "busy", "seconds of steps on the head")
    with connected(da.Ray(address=ADDRESS)):
        for name, method in ("default", da.AMPI(n=n)), ("literal", literal):
            row(name, workers, *measure(method, workers))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
