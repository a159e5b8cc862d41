"""The default against the literal algorithm with the best of a grid of length scales and ridges.

python benchmarks/defaults.py [default] [development] [held-out] [tuning] [PART OF A PROBLEM'S NAME]
"""

import itertools
import math
import sys

import numpy as np
from exact import DEVELOPMENT, HELD_OUT
from harness import table

import distampi as da
from distampi.assessment import truth

N, SEEDS = 30_000, 3
SCALES, RIDGES = (0.15, 0.4, 1.0), (1e-8, 1e-7, 1e-6, 1e-5, 1e-4)
#: Below it, float64 no longer solves the regression.
LEAST_RIDGE = 2e-14


def sup_error(problem, solution):
    return truth.error(problem, solution, n=2000).sup


def errors(problem, method, every):
    """The sup error after every so many iterations."""
    seen = []

    def watch(solution):
        if solution.history.num_rows % every == 0:
            seen.append(sup_error(problem, solution))

    try:
        da.solve(problem, method, callback=watch)
    except da.DivergenceError:
        return np.full(2, np.inf)
    return np.array(seen)


def best_literal(problem):
    """The best setting, and its mean error once it has converged.

    To spare the long way there, each run starts at Q* itself, which can only flatter it. Every
    setting gets a short run, and the best two a long one.
    """
    horizon, root = 1 / (1 - problem.domain.gamma), math.sqrt(problem.domain.states.dim)
    base = da.AMPI(n=N, literal=True, initial_q=problem.optimal_q)

    def settled(method, iterations):
        seen = errors(problem, method.replace(iterations=iterations), max(1, iterations // 12))
        return seen[len(seen) // 2 :].mean()

    def short_runs(ridges):
        kernels = [da.Matern(nu=2.5, lengthscale=scale * root) for scale in SCALES]
        grid = [base.replace(kernel=k, ridge=r) for k, r in itertools.product(kernels, ridges)]
        return {method: settled(method, min(round(horizon) + 2, 30)) for method in grid}

    scores = short_runs(RIDGES)
    while True:  # the grid grows until the best ridge is inside it
        best, tried = min(scores, key=scores.get).ridge, [method.ridge for method in scores]
        if min(tried) < best < max(tried) or best < LEAST_RIDGE:
            break
        scores |= short_runs([10 * best if best == max(tried) else best / 10])
    finalists = sorted(scores, key=scores.get)[:2]
    return min(((settled(m, round(3 * horizon) + 8), m) for m in finalists), key=lambda p: p[0])


def steps_to_converge(problem, method, error):
    """From Q₀ = 0, the iterations until the error is first within a quarter of its final size."""

    class Reached(Exception):
        pass

    def watch(solution):
        if solution.history.num_rows % 4 == 0 and sup_error(problem, solution) < 1.25 * error:
            raise Reached(solution.history.num_rows)

    try:
        da.solve(problem, method.replace(initial_q=None, iterations=5000), callback=watch)
    except Reached as reached:
        return reached.args[0] * N
    return math.nan


def default(problem, n):
    """The mean error, and the mean of the simulator steps."""
    runs = [da.solve(problem, da.AMPI(n=n), seed=seed) for seed in range(SEEDS)]
    return np.mean([(sup_error(problem, run), run.simulator_steps) for run in runs], axis=0)


def main(problems):
    """Where the default is more accurate than it need be, n is halved until it is frugal enough."""
    row = table(
        "problem",
        "literal's error",
        "default's",
        "ratio",
        "times fewer steps",
        "with less n: n",
        "ratio",
        "times fewer",
    )
    for name, problem in problems.items():
        (ours, steps), (theirs, method) = default(problem, N), best_literal(problem)
        frugality = ["", "", "", ""]
        if wanted := {0.95: 5, 0.99: 15}.get(problem.domain.gamma):
            slow, n = steps_to_converge(problem, method, theirs), N
            frugality[0] = slow / steps
            while slow / steps < wanted:
                n //= 2
                error, steps = default(problem, n)
                frugality[1:] = n, error / theirs, slow / steps
        row(name, theirs, ours, ours / theirs, *frugality)


def default_alone():
    row = table("problem", "default's error", "simulator steps / n")
    for name, problem in (DEVELOPMENT | HELD_OUT).items():
        error, steps = default(problem, N)
        row(name, error, steps / N)


def tuning_share(n=10**6):
    """All of the history's set-up counts as tuning: the searches, and building each basis."""
    row = table("problem", "seconds", "of which tuning")
    for basis in da.Grid(), da.Nystrom():  # imports and compiled loops are loaded once in a process
        da.solve(da.problems.Manufactured(), da.AMPI(n=2000, basis=basis))
    for name, problem in (DEVELOPMENT | HELD_OUT).items():
        history = da.solve(problem, da.AMPI(n=n)).history.to_pydict()
        seconds = sum(history["seconds"])
        row(name, seconds, f"{sum(history['setup_seconds']) / seconds:.0%}")


if __name__ == "__main__":
    parts = {
        "default": default_alone,
        "development": lambda: main(DEVELOPMENT),
        "held-out": lambda: main(HELD_OUT),
        "tuning": tuning_share,
    }
    for name in sys.argv[1:] or parts:
        if name in parts:
            parts[name]()
        else:
            main({key: problem for key, problem in (DEVELOPMENT | HELD_OUT).items() if name in key})
