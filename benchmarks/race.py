"""The time to a policy that loses at most 2%, on one thread, beside extra-trees fitted Q iteration.

python benchmarks/race.py FIRST_SEED [--alone] [FAMILY ...]

The default has n = 50,000, and is scored after each iteration. The trees get 2,500 samples and then
four times as many, up to 40,000; only the run that succeeds is charged to them.
"""

import math
import os
import sys
from multiprocessing import get_context

import numpy as np
import suite
from families import FAMILIES
from families.scoring import mean_return
from harness import table, timed

import distampi as da

LOSS, SIZES = 0.02, (2500, 10_000, 40_000)


def ours(stick, seed):
    reached = []

    def score(solution):
        if stick.loss(stick.earned(solution)) <= LOSS:
            reached.append(sum(solution.history["seconds"].to_pylist()))
        return bool(reached)

    da.solve(stick.problem, da.AMPI(n=50_000), seed=seed, cluster=suite.ONE, callback=score)
    return min(reached, default=math.inf)


def trees(stick, seed):
    problem = stick.problem
    for n in SIZES if isinstance(problem.domain.actions, da.Discrete) else ():
        seconds, fit = timed(da.baselines.extra_trees, problem, n, seed)
        if (
            stick.loss(mean_return(problem, lambda at, _, fit=fit: fit.q(at).argmax(axis=1)))
            <= LOSS
        ):
            return seconds
    return math.inf


def run(job):
    family, seed, alone = job
    suite.warm_up()
    stick = suite.yardstick(family, seed)
    return family, ours(stick, seed), math.inf if alone else trees(stick, seed)


if __name__ == "__main__":
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    seed, words, found = int(sys.argv[1]), sys.argv[2:], []
    jobs = [(name, seed, "--alone" in words) for name in set(words) & set(FAMILIES) or FAMILIES]
    row = table("family", "the default, s", "extra trees, s")
    with get_context("spawn").Pool(os.cpu_count()) as pool:
        for family, *seconds in pool.imap_unordered(run, jobs):
            row(family, *seconds)
            found.append(seconds)
    own, theirs = np.transpose(found)
    reached = theirs < math.inf
    print(f"\nMedian {np.median(own):.3g} s. Speed-ups: {theirs[reached] / own[reached]}")
