"""Measure the constants of the cost model in docs/scaling.md, check it, and project it."""

import math
import time
from typing import NamedTuple

import numpy as np
from falkon_ratio import setting
from harness import table

import distampi as da
from distampi.batch import Batch
from distampi.data.simulated import Simulated, block_size
from distampi.data.source import Fixed
from distampi.runtime.pool import Pooled, open_pool
from distampi.runtime.ray.connection import connected
from distampi.runtime.ray.pool import FAN_IN, HEAD_FAN_IN

# Assumed, because one machine cannot measure them: 10 Gbit/s, and the size of a node.
BYTES_PER_SECOND, CORES = 1.25e9, 32
PROJECTED_N = 10**9


class Constants(NamedTuple):
    simulate: float
    sweep: float
    head: float
    call: float
    trip: float
    request_bytes: int
    total_bytes: int


def terms(c, n, passes, nodes, actors, cores):
    """The seconds of one iteration, by cause."""
    blocks = -(-n // block_size(n))
    rows = math.ceil(blocks / cores) * n / blocks  # of the busiest core
    calls = passes + 1 + 2 * math.log(max(1, blocks / cores))
    levels, totals, combined = 0, actors, 0
    while totals > HEAD_FAN_IN:
        above = math.ceil(totals / FAN_IN)
        totals = max(above, nodes) if totals > nodes else above
        levels, combined = levels + 1, combined + totals
    broadcast = (passes + 1) * c.request_bytes * (nodes if nodes > 1 else 0)
    return {
        "workers": rows * (c.simulate + passes * c.sweep),
        "calls": c.call * (actors * calls + passes * combined) + passes * c.trip,
        "broadcast": broadcast / BYTES_PER_SECOND,
        "tree": passes * levels * (c.trip + FAN_IN * c.total_bytes / BYTES_PER_SECOND),
        "solver": passes * c.head,
    }


def steady(solution, column):
    """A column's mean without the first iteration, in which Q = 0 costs nothing to evaluate."""
    return float(np.mean(solution.history[column].to_pylist()[1:]))


def measure(problem, method):
    """The costs of computing come from one thread without Ray, and Ray's from empty sums."""
    from ray import cloudpickle

    alone = da.solve(problem, method, cluster=da.Local(threads=1))
    passes, q = steady(alone, "passes"), alone.policy.q

    def empty(batches, q):
        return np.zeros_like(q.weights)

    with open_pool(da.Ray(workers=2), Simulated(problem)) as pool:
        samples, repeats = Pooled(pool, Fixed(Batch(np.zeros((512, 1)), np.zeros(512)))), 200
        samples.sum(empty, q)
        wall, busy = time.perf_counter(), time.process_time()
        for _ in range(repeats):
            samples.sum(empty, q)
        wall, busy = time.perf_counter() - wall, time.process_time() - busy
    constants = Constants(
        simulate=steady(alone, "simulate_seconds") / method.n,
        sweep=steady(alone, "pass_seconds") / (passes * method.n),
        head=steady(alone, "head_seconds") / passes,
        call=busy / (2 * repeats),
        trip=wall / repeats,
        request_bytes=len(cloudpickle.dumps(q)),
        total_bytes=q.weights.nbytes,
    )
    return constants, passes


def check(c, problem, method):
    row = table("n", "actors", "passes", "predicted, s", "measured, s", "measured / predicted")
    for n, actors in ((50_000, 2), (200_000, 1), (200_000, 2), (1_000_000, 2)):
        solution = da.solve(problem, method.replace(n=n), cluster=da.Ray(workers=actors))
        passes, measured = steady(solution, "passes"), steady(solution, "seconds")
        predicted = sum(terms(c, n, passes, 1, actors, actors).values())
        row(f"{n:,}", actors, passes, predicted, measured, measured / predicted)


def project(c, passes):
    names = list(terms(c, PROJECTED_N, passes, 1, 1, 1))
    seconds = [f"{name}, s" for name in (*names, "iteration")]
    row = table("nodes", "`cpus`", *seconds, "cores busy", "largest term")
    for cpus in (1, CORES):
        for nodes in (10, 100, 1000):
            parts = terms(c, PROJECTED_N, passes, nodes, nodes * CORES // cpus, nodes * CORES)
            total = sum(parts.values())
            busy = f"{parts['workers'] / total:.0%}"
            row(f"{nodes:,}", cpus, *parts.values(), total, busy, max(parts, key=parts.get))


def main():
    problem, method = setting(4)
    method = method.replace(iterations=5)
    da.solve(problem, method.replace(n=20_000, iterations=2))
    with connected(da.Ray(workers=2)):
        c, passes = measure(problem, method)
        print("Constants, measured:")
        names = "s, µs", "w, µs", "h, ms", "c, ms", "r, ms", "B, kB", "V, kB", "P"
        scales = 1e6, 1e6, 1e3, 1e3, 1e3, 1e-3, 1e-3
        table(*names)(*np.multiply(c, scales), passes)
        print("\nThe model against measured iterations:")
        check(c, problem, method)
    print(f"\nProjected, not measured: n = {PROJECTED_N:,} on nodes of {CORES} cores.")
    project(c, passes)


if __name__ == "__main__":
    main()
