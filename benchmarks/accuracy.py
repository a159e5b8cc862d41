"""The default's sup error on noisy smooth problems, beside another release's at as many steps.

python benchmarks/accuracy.py FOLDER [FIRST_SEED]

FOLDER holds the other release's package. It gets n = 30,000. This release gets the largest n with
which it takes no more steps, checks included.
"""

import json
import os
import subprocess
import sys
import time
from importlib import import_module

import numpy as np
from harness import table
from scipy.stats import gmean

import distampi as da

#: Release 0.3.0 has this module at the top of its package.
truth = getattr(da, "truth", None) or import_module("distampi.assessment.truth")

N, INSTANCES, DIMS = 30_000, 18, (1, 2, 4)


def instance(dim, seed):
    """Half have a Q with only two or three derivatives."""
    rng = np.random.default_rng([seed, dim])
    return da.problems.Manufactured(
        dim=dim,
        smoothness=(None, 2, None, 3)[seed % 4],
        gamma=float(rng.choice([0.8, 0.9, 0.95, 0.99])),
        noise=float(rng.uniform(0.2, 1)),
        actions=int(rng.integers(2, 5)),
        seed=seed,
    )


def measured(dim, seed, n):
    """The sup error, the mean regret of the policy's actions, the steps and the CPU's seconds."""
    problem, started = instance(dim, seed), time.process_time()
    solution = da.solve(problem, da.AMPI(n=n), seed=seed, cluster=da.Local(threads=1))
    seconds = time.process_time() - started
    states = problem.domain.states.sample(200_000, np.random.default_rng(0))
    exact = problem.optimal_q(states)
    regret = np.mean(exact.max(axis=1) - exact[np.arange(len(exact)), solution.act(states)])
    return truth.error(problem, solution, n=4000).sup, regret, solution.simulator_steps, seconds


def within(dim, seed, steps):
    n = N
    while (found := measured(dim, seed, n))[2] > steps:
        n = int(0.97 * n * steps / found[2])
    return found


if __name__ == "__main__":
    first = int(sys.argv[2]) if len(sys.argv) > 2 else 0
    seeds = range(first, first + INSTANCES)
    for dim in DIMS:  # imports and compiled loops are loaded once in a process
        measured(dim, 0, 2000)
    if sys.argv[1] == "-":
        sys.exit(print(json.dumps([[measured(dim, seed, N) for seed in seeds] for dim in DIMS])))
    command, path = [sys.executable, __file__, "-", str(first)], {"PYTHONPATH": sys.argv[1]}
    theirs = np.array(json.loads(subprocess.check_output(command, env=os.environ | path)))
    row = table("d", "times less error", "least", "times less regret", "steps", "CPU time")
    for dim, old in zip(DIMS, theirs, strict=True):
        new = np.array([within(dim, seed, each[2]) for seed, each in zip(seeds, old, strict=True)])
        gains, regrets = old[:, 0] / new[:, 0], old[:, 1].sum() / new[:, 1].sum()
        row(dim, gmean(gains), gains.min(), regrets, *gmean(new[:, 2:] / old[:, 2:]))
