"""The work that no solver could avoid, timed on all cores on a sample and scaled up."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import numpy as np
from scipy import linalg

from distampi.problems.protocol import Simulator
from distampi.rkhs.features import KernelFeatures
from distampi.system import machine
from timings.inputs import SEED, states
from timings.measuring import seconds

BLOCK = 8192


def _each(work, blocks):
    """The seconds per item, when every core calls work(rng) for so many blocks."""

    def one_core(core):
        rng = np.random.default_rng([SEED, core])
        for _ in range(blocks):
            work(rng)

    cores = machine.cores()
    with ThreadPoolExecutor(cores) as threads, machine.blas_threads(1):
        took = seconds(lambda: list(threads.map(one_core, range(cores))))
    return took / (cores * blocks * BLOCK)


def step(problem):
    """The seconds for one step of the simulator, from pairs that are already drawn."""
    at = states(problem, BLOCK)
    actions = Simulator(problem).actions(at, np.random.default_rng(SEED))
    return _each(lambda rng: problem.step(at, actions, rng), 4)


def values(solution, precision="float64", functions=None):
    """The seconds for Q at one state in the fused loop: at all actions, or at so many."""
    q, at = solution.policy.q, states(solution, BLOCK)
    kernels = isinstance(q.features, KernelFeatures)
    features = replace(q.features, precision=precision) if kernels else q.features
    evaluate = features.evaluator(q.weights[:functions])
    return _each(lambda _: evaluate(at), max(1, 2000 // features.size) if kernels else 16)


@cache
def cholesky(size):
    """On one thread or on all, whichever is faster. A small matrix gains nothing from more."""
    matrix, times = np.eye(size, order="F"), []  # it is its own factor, so it can be overwritten
    for threads in {1, machine.cores()} if size <= 2000 else {machine.cores()}:
        with machine.blas_threads(threads):
            times.append(
                seconds(lambda: linalg.cholesky(matrix, overwrite_a=True, check_finite=False))
            )
    return min(times)


def fitting(solution):
    """The basis once at each sample, Q once after each step, and for Nyström one factorisation.

    Q₀ is a constant, which costs nothing. An iteration with fewer centres counts in proportion.
    """
    rows, features = solution.history.to_pylist(), solution.policy.q.features
    kernels, precision = isinstance(features, KernelFeatures), rows[-1]["precision"]
    one, every = values(solution, precision, 1), values(solution, precision)
    total = cholesky(features.size) if kernels else 0.0
    for k, row in enumerate(rows):
        share = min(1, row["basis_size"] / rows[-1]["basis_size"]) if kernels else 1
        reached = max(row["simulator_steps"], row["samples"]) if k else 0
        total += share * (row["samples"] * one + reached * every)
    return total


def solving(problem, solution):
    return solution.simulator_steps * step(problem) + fitting(solution)


def following(problem, solution, steps):
    """So many steps of the simulator, with Q after each."""
    return steps * (step(problem) + values(solution))
