"""Long checks on several nodes or hosts on this machine. Each compares with a calm run.

    python benchmarks/soak.py actors     50 actors killed at random moments
    python benchmarks/soak.py drivers    50 drivers killed, some inside a checkpoint's write
    python benchmarks/soak.py wide       32 workers on 4 nodes (about 8 GiB of memory)
    benchmarks/hosts.sh 4 python benchmarks/soak.py hosts
                                         50 hosts cut off, frozen, throttled or killed

The seed fixes the victims and the delays. Where a kill lands also depends on the machine.
"""

import argparse
import itertools
import logging
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import threading
import time
import warnings
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from harness import table, test_states
from hosts import ADDRESS, Hosts, available

import distampi as da
from distampi.data.folder import Folder

PROBLEM = da.problems.Replacement(gamma=0.9)
_PLAIN = da.AMPI(
    n=65_536,
    iterations=20,
    evaluation=da.Rollout(steps=2),
    kernel=da.Matern(nu=2.5, lengthscale=0.3),
    basis=da.Nystrom(centers=32, tolerance=1e-7, precision="float64"),
    ridge=1e-5,
    literal=True,
)
METHODS = {
    "mirror descent": _PLAIN.replace(backup=da.MirrorDescent(temperature=50.0)),
    "LSTD": _PLAIN.replace(evaluation=da.LSTD(), iterations=8),
    "rollouts": _PLAIN,
}
#: One block left out or counted twice moves Q by about a thousand times this.
TOLERANCE = 1e-5
TIMEOUT = 20.0


@contextmanager
def nodes(count, cpus):
    """A head that runs no workers, and so many nodes that do. Gives the head's address."""
    import ray
    from ray.cluster_utils import Cluster

    from distampi.runtime.ray.connection import loopback

    with tempfile.TemporaryDirectory() as home, loopback(Path(home)):
        cluster = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False})
        try:
            for _ in range(count):
                cluster.add_node(num_cpus=cpus)
            ray.init(cluster.address, logging_level=logging.ERROR, log_to_driver=False)
            yield cluster.address
        finally:
            ray.shutdown()
            cluster.shutdown()


def gap(solution, method, seed):
    """The distance from the calm run, at the end and on the way: iterating would hide a slip."""
    calm, states = da.solve(PROBLEM, method, seed=seed, cluster=da.Local()), test_states(PROBLEM)
    ours, theirs = solution.history.to_pydict(), calm.history.to_pydict()
    gaps = [solution.q(states) - calm.q(states)]
    gaps += [np.subtract(ours[c], theirs[c]) for c in ("q_min", "q_max", "simulator_steps")]
    if not (largest := max(float(np.abs(g).max()) for g in gaps)) < TOLERANCE:
        sys.exit(f"FAILED: a run with seed {seed} is {largest:.3g} from the calm one")
    return largest


def runs():
    return enumerate(itertools.cycle(METHODS))


def actors(kills, rng):
    """During one sum in ten a worker is killed, and one such time in ten they all are."""
    from distampi.runtime.ray.pool import RayPool

    original = RayPool.sum

    def kill(members):
        for member in members:
            with suppress(ProcessLookupError):
                os.kill(member.info.pid, signal.SIGKILL)

    def perilous(pool, *arguments):
        if (members := list(pool.workers.members)) and rng.random() < 0.1:
            victims = members if rng.random() < 0.1 else [rng.choice(members)]
            threading.Timer(rng.uniform(0.0, 0.02), kill, [victims]).start()
        return original(pool, *arguments)

    RayPool.sum = perilous
    row, lost = table("method", "workers lost", "gap"), 0
    with nodes(2, 1):
        for seed, name in runs():
            solution = da.solve(PROBLEM, METHODS[name], seed=seed, cluster=da.Ray(wait=600))
            losses = sum(solution.history["recoveries"].to_pylist())
            row(name, losses, gap(solution, METHODS[name], seed))
            if (lost := lost + losses) >= kills:
                break
    print(f"\nsurvived the loss of {lost} workers")


def doomed(address, out, name, seed, workers, writes, delay):
    """A driver that kills itself at its nth write of a checkpoint's file, or a while after it."""
    write, countdown = Folder.write, itertools.count(writes, -1)

    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    def fatal_write(folder, file, data):
        if "checkpoints" in folder.path and next(countdown) == 0:
            if delay:
                threading.Timer(delay, die).start()
            else:  # leave half a file under its real name, as a careless file system would
                write(folder, file, bytes(data)[: len(data) // 2])
                die()
        write(folder, file, data)

    Folder.write = fatal_write
    warnings.simplefilter("ignore")
    cluster = da.Ray(workers=workers, address=address) if workers else da.Local()
    da.solve(PROBLEM, METHODS[name], seed=seed, cluster=cluster, out=out)


def drivers(kills, rng):
    """Each new driver has its own number of workers; 0 means threads."""
    row = table("method", "killed in a write", "killed elsewhere", "checkpoints left", "gap")
    killed, forks = 0, multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(["distampi.api", "distampi.runtime.ray.pool"])  # quick restarts
    with nodes(2, 1) as address:
        for seed, name in runs():
            with tempfile.TemporaryDirectory() as out:
                deaths = Counter()
                while True:
                    delay = rng.choice([0.0, rng.uniform(0.001, 0.3)])
                    workers, writes = rng.choice([0, 0, 1, 2]), rng.randrange(9)
                    plan = address, out, name, seed, workers, writes, delay
                    driver = forks.Process(target=doomed, args=plan)
                    driver.start()
                    driver.join()
                    status = driver.exitcode
                    if status == 0:
                        break
                    if status != -signal.SIGKILL:
                        sys.exit(f"FAILED: a driver ended with status {status}")
                    deaths[bool(delay)] += 1
                left = len(os.listdir(f"{out}/checkpoints"))
                row(name, deaths[False], deaths[True], left, gap(da.load(out), METHODS[name], seed))
            if (killed := killed + deaths.total()) >= kills:
                break
    print(f"\nsurvived the loss of {killed} drivers")


def wide(*_):
    from distampi.runtime.ray import workers as ray_workers

    ray_workers.GRACE_SECONDS = 600.0  # on a few cores they start slowly, and all are needed
    method = METHODS["mirror descent"].replace(n=2**21, iterations=3)
    with nodes(4, 8):
        solution = da.solve(PROBLEM, method, cluster=da.Ray(workers=32, wait=600))
    fewest = min(solution.history["threads"].to_pylist())
    table("nodes", "workers", "gap")(4, fewest, gap(solution, method, 0))


def hosts(kills, rng):
    """One host at a time fails, briefly or, one time in five, for longer than Ray waits."""
    from distampi.runtime.ray.connection import connected

    (cluster := Hosts(available(), 1)).start()
    faults, done = (cluster.cut_off, cluster.frozen, cluster.throttled, cluster.killed), Counter()

    def trouble():
        for fault in itertools.islice(itertools.cycle(faults), kills):
            solving.wait()
            time.sleep(rng.uniform(0, 1))
            with fault(rng.choice(cluster.workers)):
                time.sleep(40 if done.total() % 5 == 4 else rng.uniform(0.5, 6))
            cluster.start()
            done[fault.__name__] += 1

    def note(solution):
        solving.set()

    solving, lost, gaps, longest = threading.Event(), 0, [], 0.0
    (troubling := threading.Thread(target=trouble, daemon=True)).start()
    with connected(settings := da.Ray(address=ADDRESS, timeout=TIMEOUT)):
        for seed, name in itertools.takewhile(lambda _: troubling.is_alive(), runs()):
            method = METHODS[name].replace(iterations=6 * METHODS[name].iterations)
            solution = da.solve(PROBLEM, method, seed=seed, cluster=settings, callback=note)
            solving.clear()
            lost += sum(solution.history["recoveries"].to_pylist())
            longest = max(longest, *solution.history["seconds"].to_pylist())
            gaps.append(gap(solution, method, seed))
    if done.total() < kills:
        sys.exit(f"FAILED: only {done.total()} faults could be made")
    row = table(*done, "runs", "workers lost", "largest gap", "longest iteration, s")
    row(*done.values(), len(gaps), lost, max(gaps), longest)


def main():
    checks = {"actors": actors, "drivers": drivers, "wide": wide, "hosts": hosts}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("check", choices=checks)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.getLogger("distampi").setLevel(logging.ERROR)
    checks[options.check](options.kills, random.Random(options.seed))


if __name__ == "__main__":
    main()
