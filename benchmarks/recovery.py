"""What it costs to lose one of two actors, against one iteration's work plus a restart."""

import os
import signal
import time

import numpy as np
from falkon_ratio import setting
from harness import table, test_states

import distampi as da
from distampi.data.simulated import Simulated
from distampi.runtime.ray.connection import connected
from distampi.runtime.ray.pool import RayPool
from distampi.runtime.starting import open_pool

CLUSTER = da.Ray(workers=2)
#: The iteration, counted from 0, in which the actor dies.
FATAL = 2


def restart_seconds(problem):
    """From an actor's death until its successor is ready, with nothing else to do."""
    with open_pool(CLUSTER, Simulated(problem)) as pool:
        started = time.perf_counter()
        pool.workers.dismiss(pool.workers.members[0], "to time a restart")
        while len(pool.workers.members) < 2:
            pool.workers.tend(0.01)
        return time.perf_counter() - started


def solve_with_loss(problem, method, passes):
    """Kill an actor once so many passes of one iteration are done."""
    original, done = RayPool.sum, []

    def hooked(pool, order, *rest):
        if getattr(order.draw, "iteration", None) == FATAL:
            if len(done) == passes:
                os.kill(pool.workers.members[0].info.pid, signal.SIGKILL)
            done.append(order)
        return original(pool, order, *rest)

    RayPool.sum = hooked
    try:
        return da.solve(problem, method, cluster=CLUSTER)
    finally:
        RayPool.sum = original


def main():
    problem, method = setting(4, n=500_000)
    method = method.replace(iterations=5)
    da.solve(problem, method.replace(n=20_000, iterations=2))
    with connected(CLUSTER):
        restart = restart_seconds(problem)
        calm = da.solve(problem, method, cluster=CLUSTER)
        seconds = np.array(calm.history["seconds"])
        passes = calm.history["passes"][FATAL].as_py()
        row = table(
            "lost after pass",
            "extra time, s",
            "one iteration, s",
            "restart, s",
            "ratio",
            "gap in Q",
        )
        for after in sorted({1, passes - 1}):
            hurt = solve_with_loss(problem, method, after)
            assert sum(hurt.history["recoveries"].to_pylist()) == 1
            extra = float((np.array(hurt.history["seconds"]) - seconds)[FATAL:].sum())
            states = test_states(problem)
            gap = float(np.abs(hurt.q(states) - calm.q(states)).max())
            allowed = seconds[FATAL] + restart
            row(f"{after} of {passes}", extra, seconds[FATAL], restart, extra / allowed, gap)


if __name__ == "__main__":
    main()
