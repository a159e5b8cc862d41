"""Measure the constants of the cost model in docs/scaling.md, check it, and project it.

benchmarks/hosts.sh 7 python benchmarks/cost_model.py    (about 14 GiB of memory)
"""

import math
import time
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
from falkon_ratio import setting
from harness import table
from hosts import ADDRESS, Hosts, available
from ray import cloudpickle
from ray.actor import ActorMethod

import distampi as da
from distampi.core.batch import Batch
from distampi.data.simulated import SLOW, Simulated, block_size
from distampi.data.source import Fixed
from distampi.runtime.pool import Pooled
from distampi.runtime.ray import workers as ray_workers
from distampi.runtime.ray.connection import connected
from distampi.runtime.ray.pool import FAN_IN, HEAD_FAN_IN
from distampi.runtime.starting import open_pool

# Assumed, because one machine cannot measure them: 10 Gbit/s, and the size of a node.
BYTES_PER_SECOND, CORES = 1.25e9, 32
HOST_CPUS, SLOW_STEP, INLINED = 8, 150e-6, 100 * 1024


class Constants(NamedTuple):
    simulate: float
    sweep: float
    head: float
    call: float
    #: A round trip, for each core that an actor feeds.
    trip: float
    request_bytes: int
    total_bytes: int


def tree(actors):
    """Its levels, its calls, and the totals that reach the head."""
    levels, calls = 0, 0
    while actors > HEAD_FAN_IN:
        actors = math.ceil(actors / FAN_IN)
        levels, calls = levels + 1, calls + actors
    return levels, calls, actors


def head_bytes(nodes, actors, request, total):
    """In one pass. Totals that are too small for Ray's object store go up the tree by the head."""
    levels, _, last = tree(actors)
    relayed = 2 * actors if levels and total < INLINED else 0
    return nodes * request + (last + relayed) * total


def terms(c, n, passes, nodes, actors, cores):
    """The seconds of one iteration, by cause."""
    blocks = -(-n // block_size(n, c.simulate > SLOW))
    rows = math.ceil(blocks / cores) * n / blocks  # of the busiest core
    calls, (levels, combined, _) = passes + 1 + 2 * math.log(max(1, blocks / cores)), tree(actors)
    return {
        "workers": rows * (c.simulate + passes * c.sweep),
        "calls": c.call * (actors * calls + passes * combined) + passes * c.trip * cores / actors,
        "network": (passes + 1) * head_bytes(nodes, actors, *c[-2:]) / BYTES_PER_SECOND,
        "tree": passes * levels * (c.trip + FAN_IN * c.total_bytes / BYTES_PER_SECOND),
        "solver": passes * c.head,
    }


def steady(solution, column):
    """A column's mean without the first iteration, in which Q = 0 costs nothing to evaluate."""
    return float(np.mean(solution.history[column].to_pylist()[1:]))


def traffic(hosts, problem, q, workers, repeats=100):
    """The nodes and actors, and for an empty pass the head's calls, bytes, CPU and wall time."""

    def empty(batches, q):
        return np.zeros_like(q.weights)

    def counted(*args, **options):
        calls.append(1)
        return call(*args, **options)

    def clocks():
        return np.array([len(calls), hosts.bytes_at_head(), time.process_time(), time.time()])

    calls, call, rows = [], ActorMethod._remote, 4 * 256 * workers
    with open_pool(da.Ray(workers=workers), Simulated(problem)) as pool:
        draw = Fixed(Batch(np.zeros((rows, 1)), np.zeros(rows)), 4 * workers)
        (samples := Pooled(pool, draw, keep=True)).sum(empty, q)
        with patch.object(ActorMethod, "_remote", counted):
            before = clocks()
            for _ in range(repeats):
                samples.sum(empty, q)
            spent = (clocks() - before) / repeats
        members = pool.workers.members
        return len({member.info.node for member in members}), len(members), *spent


def measure(hosts, problem, method):
    """The costs of computing come from one thread without Ray, and Ray's from empty sums."""
    alone = da.solve(problem, method, cluster=da.Local(threads=1))
    passes, q = steady(alone, "passes"), alone.policy.q
    sizes, found = (len(cloudpickle.dumps(q)), q.weights.nbytes), {}
    row = table("workers", "hosts", "actors", "calls", "model's", "kB", "model's", "CPU, ms")
    for workers in 2, HOST_CPUS, 3 * HOST_CPUS, len(hosts.workers) * HOST_CPUS:
        nodes, actors, calls, moved, cpu, _ = found[workers] = traffic(hosts, problem, q, workers)
        combined, each = tree(actors)[1], (nodes, actors)
        modelled = head_bytes(*each, *sizes) / 1e3
        row(
            workers, *each, calls, actors + combined, round(moved / 1e3), round(modelled), 1e3 * cpu
        )
    constants = Constants(
        steady(alone, "simulate_seconds") / method.n,
        steady(alone, "pass_seconds") / (passes * method.n),
        steady(alone, "head_seconds") / passes,
        cpu / calls,
        found[HOST_CPUS][-1] / HOST_CPUS,
        *sizes,
    )
    return constants, passes


def check(c, problem, method):
    row = table("n", "actors", "passes", "predicted, s", "measured, s", "measured / predicted")
    for n, actors in ((50_000, 2), (200_000, 1), (200_000, 2), (1_000_000, 2)):
        solution = da.solve(problem, method.replace(n=n), cluster=da.Ray(workers=actors))
        passes, measured = steady(solution, "passes"), steady(solution, "seconds")
        predicted = sum(terms(c, n, passes, actors, actors, actors).values())
        row(f"{n:,}", actors, passes, predicted, measured, measured / predicted)


def project(c, passes):
    seconds = [f"{name}, s" for name in terms(c, 10**9, passes, 1, 1, 1)]
    row = table("s, µs", "n", "nodes", *seconds, "cores busy")
    for step, power in (c.simulate, 10), (SLOW_STEP, 9), (SLOW_STEP, 10):
        for nodes in 100, 1000:
            parts = terms(c._replace(simulate=step), 10**power, passes, nodes, nodes, nodes * CORES)
            busy = f"{parts['workers'] / sum(parts.values()):.0%}"
            row(1e6 * step, f"10^{power}", f"{nodes:,}", *parts.values(), busy)


def main():
    ray_workers.GRACE_SECONDS = 600.0  # on a few cores they start slowly, and all are needed
    problem, method = setting(4, iterations=5)
    da.solve(problem, method.replace(n=20_000, iterations=2), cluster=da.Local())
    (hosts := Hosts(available(), HOST_CPUS)).start()
    with connected(da.Ray(address=ADDRESS)):
        c, passes = measure(hosts, problem, method)
        names = "s, µs", "w, µs", "h, ms", "c, ms", "r, ms", "B, kB", "V, kB", "P"
        table(*names)(*np.multiply(c, (1e6, 1e6, 1e3, 1e3, 1e3, 1e-3, 1e-3)), passes)
        check(c, problem, method)
    print(f"\nProjected, not measured: nodes of {CORES} cores.")
    project(c, passes)


if __name__ == "__main__":
    main()
